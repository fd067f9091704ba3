"""A run from Python. JAX is imported once an experiment is made, after the settings that must precede it."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict
from PIL import Image

from cegrpo.api import session
from cegrpo.api.results import Report, Response, Tree
from cegrpo.config.checks import check
from cegrpo.config.loading import from_dict, load_config, presets
from cegrpo.runtime import files
from cegrpo.runtime.errors import ConfigError, UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.types import Problem

if TYPE_CHECKING:
    from cegrpo.api.session import Opened

Place = str | os.PathLike[str]
Picture = Place | bytes | Image.Image


class Experiment:
    """A config at work in a folder: what the `cegrpo` command does, and responses and forks to look at.

    Each stage resumes, and does nothing if it is done. The folder is held only while one runs, so there is nothing to
    close. A `stage` is "base", "sft" or "rl", and stands for its best weights. None is the latest that has any.

    Args:
        config: A preset's name, a config file, a ConfigDict or nested dicts. None is the folder's own.
        workdir: The run's folder, local or gs://.

    Attributes:
        config: A copy, which may be changed between calls as far as a resumed run's may.
    """

    def __init__(self, config: Place | ConfigDict | Mapping[str, Any] | None = None, workdir: Place = "") -> None:
        if not workdir:
            raise TypeError('An Experiment needs a folder, as in Experiment("quickstart", workdir="runs/first")')
        folder = Workdir(workdir)
        if config is None and not (config := folder.read_json("config.json")):
            raise ConfigError(f"{workdir} holds no run yet, so give a config: a file or one of {', '.join(presets())}")
        self.config = load_config(os.fspath(config)) if isinstance(config, str | os.PathLike) else from_dict(config)
        self.workdir = folder.path
        check(self.config, with_data=False)
        session.set_up()

    def __repr__(self) -> str:
        return f"<Experiment with {self.config.model.source} in {self.workdir}>"

    def run(self) -> Report:
        """Every stage in order, with a test after each, as `cegrpo run`."""
        from cegrpo.stages import pipeline

        with self._working() as (setup, workdir, env):
            pipeline.run(setup, workdir, env)
        return self.report()

    def sft(self) -> None:
        """Fine-tunes on the traces."""
        self._run_stage("sft")

    def harvest(self) -> None:
        """Cuts the SFT policy's responses into the prefixes that `rl` forks from, if its method starts from any."""
        from cegrpo.stages.settings import method_of

        if method_of(self.config).uses_pool:
            self._run_stage("harvest")

    def rl(self) -> None:
        """Trains by the config's method. To go on for longer, raise `config.rl.steps` and call it again."""
        self._run_stage("rl")

    def evaluate(self, stage: str | None = None) -> dict[str, Any]:
        """Tests greedily on `data.test`, and gives the stage's entry of summary.json: `accuracy`, `valid` and more."""
        from cegrpo.stages import pipeline

        with self._working() as (setup, workdir, env):
            stage = _stage_or_latest(workdir, stage)
            pipeline.run_test(setup, workdir, env, stage)
            return workdir.summary()[stage]

    def report(self) -> Report:
        """Writes the files of `cegrpo report`, and gives the table and the plot."""
        from cegrpo.report import results

        folder = Workdir(self.workdir)
        return Report(results.write(folder), (folder.path / "results.png").read_bytes())

    def export(self, folder: Place | None = None, stage: str | None = None) -> str:
        """Writes a Hugging Face folder, by default `workdir`/export, and gives its path. It must be new or empty."""
        from cegrpo.stages.export import export
        from cegrpo.stages.opening import load_weights

        folder = folder or self.workdir / "export"
        with session.explained(), session.alone(self.config, self.workdir, read_only=True) as (setup, workdir):
            export(setup, load_weights(setup, workdir, _stage_or_latest(workdir, stage)).policy, files.locate(folder))
        return os.fspath(folder)

    def problems(self, split: str = "test") -> Sequence[Problem]:
        """The usable problems of "sft", "rl", "validation" or "test"."""
        _choose("split", split, ("sft", "rl", "validation", "test"))
        if split == "validation" and not self.config.data.validation:
            return []
        with session.explained():
            check(self.config)
        from cegrpo.stages import pipeline

        with session.reading(self.config, self.workdir, self) as (setup, workdir, env):
            problems = pipeline.prepare(setup, workdir, env, [split])[split].problems
        return [*problems] if isinstance(problems, list) else problems  # Prepared data stays on the disk.

    def respond(
        self,
        problem: Problem | str,
        image: Picture | None = None,
        *,
        stage: str | None = None,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> Response:
        """One response, which is greedy at temperature 0.

        `problem` may be a question of your own, and its `image` a file, the bytes of one, or a Pillow image.
        """
        from cegrpo.api import sampling

        if isinstance(problem, str):
            problem, picture = Problem("given", None, problem, answer=""), image
        elif isinstance(problem, Problem) and image is None:
            picture = problem.image
        else:
            raise TypeError("respond takes one Problem, or a question and its image")
        problem = dataclasses.replace(problem, image=None if picture is None else _as_bytes(picture))
        with session.reading(self.config, self.workdir, self) as (setup, workdir, env):
            weights = session.weights(setup, workdir, _stage_or_latest(workdir, stage))
            return sampling.respond(self.config, env, weights, problem, temperature, seed)

    def fork(
        self,
        response: Response,
        event: int | str,
        *,
        branches: int | None = None,
        stage: str | None = None,
        temperature: float | None = None,
        seed: int = 0,
    ) -> Tree:
        """Cuts a response just before an event, and samples and scores other ways to go on, as CE-GRPO does.

        `event` is an index into `response.events`, or a kind such as "think" for the first of it. By default the
        branches are `rl.group_size`, at `rl.temperature`, from the weights of the response's own stage.
        """
        from cegrpo.api import sampling

        if not isinstance(response, Response):
            raise TypeError(f"fork takes a Response, which `respond` gives, and not a {type(response).__name__}")
        index, rl = _event_index(response, event), self.config.rl
        if response.score is None:
            raise UserError("Branches are scored against an answer: respond to a cegrpo.Problem that has one")
        branches = rl.group_size if branches is None else branches
        temperature = rl.temperature if temperature is None else temperature
        with session.reading(self.config, self.workdir, self) as (setup, workdir, env):
            weights = session.weights(setup, workdir, _stage_or_latest(workdir, stage or response.stage))
            return sampling.fork(self.config, env, weights, response, index, branches, temperature, seed)

    def _run_stage(self, stage: str) -> None:
        from cegrpo.stages import pipeline

        with self._working() as (setup, workdir, env):
            pipeline.run_stage(setup, workdir, env, stage)

    def _working(self) -> contextlib.AbstractContextManager[Opened]:
        with session.explained():
            check(self.config)
        return session.working(self.config, self.workdir)


def _stage_or_latest(workdir: Workdir, stage: str | None) -> str:
    from cegrpo.stages.progress import latest_stage

    return latest_stage(workdir) if stage is None else _choose("stage", stage, ("base", "sft", "rl"))


def _choose(what: str, given: str, allowed: Sequence[str]) -> str:
    if given not in allowed:
        raise UserError(f"{what} must be one of {', '.join(allowed)}, not {given!r}")
    return given


def _event_index(response: Response, event: int | str) -> int:
    kinds = [each.kind for each in response.events]
    if not kinds:
        rule = f" ({response.score.error})" if response.score else ""
        raise UserError(f"The response breaks the protocol{rule}, so it has no events: try another, or more SFT")
    if event in kinds:
        return kinds.index(str(event))
    if event in range(-len(kinds), len(kinds)):
        return int(event)
    raise UserError(f"The response has no event {event!r}: give an index or a kind from {dict(enumerate(kinds))}")


def _as_bytes(image: Picture) -> bytes:
    """A file is read now: its features are cached, and a notebook often writes a new picture under the old name."""
    if isinstance(image, Image.Image):
        file = io.BytesIO()
        (image.convert("RGB") if image.mode == "CMYK" else image).save(file, "PNG", exif=image.getexif())
        return file.getvalue()
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().read_bytes()
    if not isinstance(image, bytes):
        raise TypeError(f"An image is a file's path, its bytes or a Pillow image, not a {type(image).__name__}")
    return image
