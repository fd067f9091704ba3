"""Runs side by side: accuracy, paired differences, cost and curves. docs/studies.md defines each figure."""

import json
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cegrpo.analysis import arms, curves, estimates, fairness
from cegrpo.analysis.arms import Arm
from cegrpo.analysis.runs import AXES, Answer, Place, Result, find, read
from cegrpo.runtime.errors import UserError

FORMAT = 1
MOST_PARTS = 50
Figures = dict[str, Any]


def compare(
    folders: Iterable[Place], baseline: str | None = None, by: str | None = None, tune: Sequence[str] = ()
) -> Figures:
    """The comparison, as JSON values, with the baseline's group first.

    Args:
        folders: Of runs or of sweeps. Unfinished runs are left out, with a warning.
        baseline: A group's label, or the folder of one of its runs.
        by: A tag of the test problems, by which to split the results too.
        tune: Config keys of which each method keeps the values that are best on validation.
    """
    runs, warnings = _finished(folders)
    groups = arms.gather(runs, tune)
    base = arms.baseline(groups, baseline)
    groups = [base, *(arm for arm in groups if arm is not base)]
    runs = [run for arm in groups for run in arm.runs]
    ids = [id for id in runs[0].test if all(id in run.test for run in runs)]
    if not ids:
        raise UserError("The runs share no test problem")
    warnings += fairness.warnings(groups, len(ids))
    split = {} if by is None else _split(runs, ids, by)
    if split and (untagged := len(ids) - sum(map(len, split.values()))):
        warnings.append(f"{untagged} problems have no tag {by}, and are in no part.")

    starts = [*{run.start: run.sft for run in base.runs}.values()]
    parts = [
        {"value": json.loads(value), "problems": len(own), "events": _events(starts, own), "sft": _sft(starts, own)}
        for value, own in split.items()
    ]
    validated = all(run.validated is not None for run in base.runs)
    target = statistics.fmean(run.validation[-1, -1] for run in base.runs) if validated else None

    def group(arm: Arm) -> Figures:
        own = [_accuracies(arm, base, part) for part in split.values()]
        return {
            "label": arm.label,
            "settings": {key: arm.settings[key] for key in arms.differing(groups)},
            "runs": [_run(run, ids, target) for run in arm.runs],
            **_accuracies(arm, base, ids),
            **_costs(arm, base, target),
            "tuning": arm.tuning,
            "parts": own,
            "trends": {name: _trend(parts, [figures[name] for figures in own]) for name in ("difference", "gain")},
            "curves": {
                name: {axis: curves.mean_curve([getattr(run, name) for run in arm.runs], axis) for axis in AXES}
                for name in ("validation", "reward")
            },
        }

    return {
        "format": FORMAT,
        "baseline": base.label,
        "problems": len(ids),
        "warnings": warnings,
        "sft": _sft(starts, ids),
        "target": target,
        "by": by,
        "parts": parts,
        "groups": [*map(group, groups)],
    }


def _finished(folders: Iterable[Place]) -> tuple[list[Result], list[str]]:
    """The runs that count, and why the others do not. A seed that is run twice is no new evidence."""
    if len(places := find(folders)) < 2:
        raise UserError("A comparison takes two folders or more, or a sweep's with two runs or more")
    found = {str(folder.path): read(folder) for folder in places}
    warnings = [f"Unfinished, so left out: {folder}" for folder, run in found.items() if run is None]
    if len(warnings) == len(found):
        raise UserError(f"None of the {len(found)} runs has finished, with its last test: run it again to resume")
    twins = arms.alike(filter(None, found.values()), lambda run: (arms.identity(run.settings), run.seeds))
    warnings += [f"The config and seeds of {own[0].folder}, so left out: {r.folder}" for own in twins for r in own[1:]]
    return [own[0] for own in twins], warnings


def _split(runs: Sequence[Result], ids: Sequence[str], tag: str) -> dict[str, list[str]]:
    """The problems with each value of a tag, which is in JSON. One run that knows a problem's tags is enough."""
    tags = {id: next((run.test[id].tags for run in runs if run.test[id].tags), {}) for id in ids}
    if not (values := {id: own[tag] for id, own in tags.items() if tag in own}):
        known = ", ".join(sorted({name for own in tags.values() for name in own})) or "none, as in older runs"
        raise UserError(f"No test problem has the tag {tag!r}. Their tags are: {known}")
    ordered = sorted(values, key=lambda id: (isinstance(values[id], str), values[id]))
    parts = arms.alike(ordered, values.__getitem__)
    if len(parts) > MOST_PARTS:
        raise UserError(f"The tag {tag!r} has {len(parts)} values, and results can be split {MOST_PARTS} ways at most")
    return {json.dumps(values[own[0]]): own for own in parts}


def _accuracies(arm: Arm, base: Arm, ids: Sequence[str]) -> Figures:
    scores, starts = _scores([run.test for run in arm.runs], ids), [run.sft for run in arm.runs]
    # Runs belong together where each pair has an SFT seed of its own. Otherwise pairing would only cost freedom.
    paired = arm.seeds == base.seeds and len({seed for seed, _ in arm.seeds}) == len(arm.runs)
    others = _scores([run.test for run in base.runs], ids)
    return {
        "accuracy": estimates.accuracy(scores),
        "difference": None if arm is base else estimates.difference(scores, others, paired),
        "gain": estimates.difference(scores, _scores(starts, ids), paired=True) if _cover(starts, ids) else None,
    }


def _costs(arm: Arm, base: Arm, target: float | None) -> Figures:
    tokens, usual = (curves.tokens_to_reach([run.validation for run in own.runs], target) for own in (arm, base))
    spent = {axis: statistics.fmean(run.spent[axis] for run in arm.runs) for axis in AXES}
    return {
        "spent": spent | {"harvest_tokens": statistics.fmean(run.harvest["tokens"] for run in arm.runs)},
        "to_target": {"tokens": tokens, "ratio": tokens / usual if usual and tokens is not None else None},
    }


def _run(run: Result, ids: Sequence[str], target: float | None) -> Figures:
    return {
        "folder": run.folder,
        "seed": run.seeds[0],
        "rl_seed": run.seeds[1],
        "accuracy": float(_scores([run.test], ids).mean()),
        "tested_step": run.tested_step,
        "tokens_to_target": curves.tokens_to_reach([run.validation], target),
    }


def _trend(parts: Sequence[Figures], changes: Sequence[estimates.Interval | None]) -> Figures | None:
    known = [(part["events"], own["value"]) for part, own in zip(parts, changes, strict=True) if part["events"] and own]
    return estimates.line([events for events, _ in known], [change for _, change in known])


def _sft(starts: Sequence[Mapping[str, Answer]], ids: Sequence[str]) -> estimates.Interval | None:
    return estimates.accuracy(_scores(starts, ids)) if _cover(starts, ids) else None


def _events(starts: Sequence[Mapping[str, Answer]], ids: Sequence[str]) -> float | None:
    """In a valid response of the SFT model, on which no method has had an effect."""
    counts = [answers[id].events for answers in starts for id in ids if id in answers and answers[id].events]
    return statistics.fmean(counts) if counts else None


def _cover(tests: Sequence[Mapping[str, Answer]], ids: Sequence[str]) -> bool:
    return all(id in answers for answers in tests for id in ids)


def _scores(tests: Sequence[Mapping[str, Answer]], ids: Sequence[str]) -> estimates.Scores:
    return np.array([[answers[id].correct for id in ids] for answers in tests], float)
