"""What a finished run has left behind, as far as a comparison needs it."""

import contextlib
import dataclasses
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from cegrpo.config.checks import keys_affecting
from cegrpo.config.loading import from_dict
from cegrpo.credit.methods import load_method
from cegrpo.runtime import files
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.geometry.reward import GEOMETRY

AXES = ("tokens", "steps", "seconds")
Place = str | os.PathLike[str]
Points = Float[np.ndarray, "points 4"]  # What had been spent on each of the axes, and then a value.
_SHARED = "shared"  # Where a sweep keeps the stages that its runs have in common.


@dataclasses.dataclass(frozen=True)
class Answer:
    """To a test problem. `events` is 0 where the response is invalid."""

    correct: bool
    events: int
    tags: Mapping[str, str | float]

    def __post_init__(self) -> None:
        scalar = all(isinstance(value, str | int | float) for value in self.tags.values())
        if self.correct not in (True, False) or self.events not in range(2**16) or not scalar:
            raise TypeError(f"a test's row needs a truth value, a count and plain tags, and has {vars(self)!r:.200}")


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """A finished run.

    Attributes:
        settings: The config's values that bear on the outcome, but for the seeds.
        seeds: The one that SFT had, and the one that RL had.
        start: Equal for runs whose RL began with the same model.
        test: The answers of the best weights, which are those of `tested_step`, by problem.
        sft: Those of the weights that RL began with. Empty if they were not tested.
        validated: The validation accuracy of the best weights.
        harvest: What the harvest spent on each axis. `spent` includes it.
    """

    folder: str
    settings: dict[str, Any]
    seeds: tuple[int, int]
    start: str
    test: dict[str, Answer]
    sft: dict[str, Answer]
    tested_step: int
    validated: float | None
    harvest: dict[str, float]
    spent: dict[str, float]
    validation: Points
    reward: Points


def find(places: Iterable[Place]) -> list[Workdir]:
    """Each run that is one of `places`, or lies directly in one, once."""
    found: dict[str, Workdir] = {}
    for place in map(files.locate, places):
        if place.name == _SHARED and not _as_run(place):  # As SWEEP/* names it.
            continue
        if not (runs := _as_run(place) or [run for name in _names(place) for run in _as_run(place / name)]):
            raise UserError(f"{place} is no run's folder and no sweep's. Evaluations are compared two at a time")
        found |= {str(run.path): run for run in runs}
    return list(found.values())


def read(folder: Workdir) -> Result | None:
    """None if the run has steps or its last test still to do."""
    try:
        return _read(folder)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"The files of {folder.path} are damaged: {type(error).__name__}: {error}") from error


def _read(folder: Workdir) -> Result | None:
    try:
        config = from_dict(folder.read_json("config.json"))
    except ValueError as error:
        raise UserError(f"{folder.path / 'config.json'} cannot be used: {error}") from error
    summary, metrics = folder.summary(), folder.metrics()
    first = "sft" if config.sft.steps != 0 else "base"
    last = "rl" if config.rl.steps != 0 else first
    length = folder.read_json("finished.json", {}).get(last)
    trained = last == "base" or (length and all(config[last].get(key) == value for key, value in length.items()))
    if not trained or last not in summary or not (test := _answers(folder, last)):
        return None

    settings, sft = keys_affecting(config, "rl"), _answers(folder, first)
    seed, rl_seed = settings.pop("seed"), settings.pop("rl.seed")
    uses_pool = load_method(config.rl.method, config.rl.prefixes, config.rl.prefix_share).uses_pool
    account = summary.get("harvest", {}) if uses_pool and last == "rl" else {}
    harvest = {axis: float(account.get(axis, 0)) for axis in AXES}
    rows = [row for row in metrics if row["stage"] == "rl"]
    # What had been spent before each step, and after the last.
    spent = np.cumsum([[*harvest.values()], *map(_cost, rows)], axis=0)
    accuracies = {(row["stage"], row["step"]): row.get("validation/accuracy") for row in metrics}
    before = accuracies.get((first, summary.get(first, {}).get("step")))
    after = [row.get("validation/accuracy") for row in rows]
    return Result(
        folder=str(folder.path),
        settings=settings,
        seeds=(seed, seed if rl_seed is None else rl_seed),
        start=json.dumps([keys_affecting(config, first), summary.get(first)], sort_keys=True),
        test=test,
        sft=sft,
        tested_step=summary[last]["step"],
        validated=accuracies.get((last, summary[last]["step"])),
        harvest=harvest,
        spent=dict(zip(AXES, spent[-1].tolist(), strict=True)),
        validation=_points([np.zeros(len(AXES)), *spent], [before, before, *after]),
        # A step's reward is that of the weights before it.
        reward=_points(spent[:-1], [row.get("reward") for row in rows]),
    )


def _cost(row: Mapping[str, Any]) -> list[float]:
    phases = (value for key, value in row.items() if key.startswith("seconds/") and key != "seconds/validate")
    return [float(row.get("tokens/generated", 0)), float(row.get("updates", 0)), math.fsum(phases)]


def _points(spent: Iterable[np.ndarray], values: Sequence[float | None]) -> Points:
    known = [[*place, value] for place, value in zip(spent, values, strict=True) if value is not None]
    return np.array(known, float).reshape(-1, len(AXES) + 1)


def _answers(folder: Workdir, stage: str) -> dict[str, Answer]:
    """Rows that could not be read come last, and yield to a problem with the same id."""
    answers: dict[str, Answer] = {}
    for row in _rows(folder, f"eval/{stage}.jsonl"):
        events = row["events"] if "events" in row else len(GEOMETRY.events(row["response"] or ""))
        answers.setdefault(row["id"], Answer(row["correct"], events, dict(row.get("tags", {}))))
    return answers


def _rows(folder: Workdir, name: str) -> Iterator[Any]:
    for number, line in enumerate(io.StringIO(folder.read_text(name), newline=None), 1):
        try:
            yield from [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError) as error:
            raise UserError(f"{folder.path / name} is damaged at line {number}: {error}") from error


def _as_run(place: Place) -> list[Workdir]:
    return [Workdir(place)] if {"config.json", "format.json"} <= {*_names(place)} else []


def _names(place: Place) -> list[str]:
    with contextlib.suppress(NotADirectoryError):
        return files.names(files.locate(place))
    return []
