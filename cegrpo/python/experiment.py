"""A run from Python. JAX is imported once an experiment is made, after the settings that must precede it."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict
from PIL import Image

from cegrpo.config.checks import check
from cegrpo.config.loading import ConfigError, from_dict, load_config, presets
from cegrpo.credit import methods
from cegrpo.data.problem import Problem
from cegrpo.python import session
from cegrpo.python.results import Report, Response, Tree
from cegrpo.run_folder import RunFolder

if TYPE_CHECKING:
    from cegrpo.evaluation.responder import Responder
    from cegrpo.pipeline import Run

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
        folder = RunFolder(workdir)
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
        with self._working() as run:
            run.all()
        return self.report()

    def sft(self) -> None:
        """Fine-tunes on the traces."""
        with self._working() as run:
            run.sft()

    def harvest(self) -> None:
        """Cuts the SFT policy's responses into the prefixes that `rl` forks from, if its method starts from any."""
        with self._working() as run:
            if methods.needs_pool(self.config.rl):
                run.harvest()

    def rl(self) -> None:
        """Trains by the config's method. To go on for longer, raise `config.rl.steps` and call it again."""
        with self._working() as run:
            run.rl()

    def evaluate(self, stage: str | None = None) -> dict[str, Any]:
        """Tests greedily on `data.test`, and gives the stage's entry of summary.json: `accuracy`, `valid` and more."""
        with self._working() as run:
            stage, _ = _weights(run, stage)
            run.evaluate(stage)
            return run.folder.summary()[stage]

    def report(self) -> Report:
        """Writes the files of `cegrpo report`, and gives the table and the plot."""
        from cegrpo.report import results

        folder = RunFolder(self.workdir)
        return Report(results.write(folder), (folder.path / "results.png").read_bytes())

    def export(self, folder: Place | None = None, stage: str | None = None) -> str:
        """Writes a Hugging Face folder, by default `workdir`/export, and gives its path. It must be new or empty."""
        folder = folder or self.workdir / "export"
        with session.working(self.config, self.workdir, read_only=True) as run:
            run.export(folder, _weights(run, stage)[0])
        return os.fspath(folder)

    def problems(self, split: str = "test") -> Sequence[Problem]:
        """The usable problems of "sft", "rl", "validation" or "test"."""
        _choose("split", split, ("sft", "rl", "validation", "test"))
        if split == "validation" and not self.config.data.validation:
            return []
        with session.explained():
            check(self.config)
        with session.reading(self.config, self.workdir, self) as run:
            problems = run.problems(split)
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
        from cegrpo.python import sampling

        if isinstance(problem, str):
            problem, picture = Problem("given", None, problem, answer=""), image
        elif isinstance(problem, Problem) and image is None:
            picture = problem.image
        else:
            raise TypeError("respond takes one Problem, or a question and its image")
        problem = dataclasses.replace(problem, image=None if picture is None else _as_bytes(picture))
        with self._responder(stage) as responder:
            return sampling.respond(self.config, responder, problem, temperature, seed)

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
        from cegrpo.python import sampling

        if not isinstance(response, Response):
            raise TypeError(f"fork takes a Response, which `respond` gives, and not a {type(response).__name__}")
        index, rl = _event_index(response, event), self.config.rl
        if response.score is None:
            raise ValueError("Branches are scored against an answer: respond to a cegrpo.Problem that has one")
        branches = rl.group_size if branches is None else branches
        temperature = rl.temperature if temperature is None else temperature
        with self._responder(stage or response.stage) as responder:
            return sampling.fork(self.config, responder, response, index, branches, temperature, seed)

    def _working(self) -> contextlib.AbstractContextManager[Run]:
        with session.explained():
            check(self.config)
        return session.working(self.config, self.workdir)

    @contextlib.contextmanager
    def _responder(self, stage: str | None) -> Iterator[Responder]:
        with session.reading(self.config, self.workdir, self) as run:
            yield session.responder(run, *_weights(run, stage))


def _weights(run: Run, stage: str | None) -> tuple[str, int]:
    """A stage, and the step of its best weights."""
    from cegrpo.progress import Progress

    progress = Progress(run.folder, run.config)
    stage = progress.latest_stage() if stage is None else _choose("stage", stage, ("base", "sft", "rl"))
    return stage, progress.best_step(stage)


def _choose(what: str, given: str, allowed: Sequence[str]) -> str:
    if given not in allowed:
        raise ValueError(f"{what} must be one of {', '.join(allowed)}, not {given!r}")
    return given


def _event_index(response: Response, event: int | str) -> int:
    kinds = [each.kind for each in response.events]
    if not kinds:
        rule = f" ({response.score.error})" if response.score else ""
        raise ValueError(f"The response breaks the protocol{rule}, so it has no events: try another, or more SFT")
    if event in kinds:
        return kinds.index(str(event))
    if event in range(-len(kinds), len(kinds)):
        return int(event)
    raise ValueError(f"The response has no event {event!r}: give an index or a kind from {dict(enumerate(kinds))}")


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
