"""Two evaluations, problem by problem."""

import statistics
from collections.abc import Sequence
from typing import Any

from cegrpo.evaluation import stats
from cegrpo.evaluation.store import BenchmarkRow, EvaluationStore
from cegrpo.runtime.errors import UserError

Pairs = list[tuple[BenchmarkRow, BenchmarkRow]]


def compare_evaluations(first: EvaluationStore, second: EvaluationStore) -> dict[str, Any]:
    """The second's accuracy less the first's, on the problems that both have.

    Raises:
        UserError: They were graded differently, share no problem, or have different problems under one id.
    """
    grader, first_rows = first.grades()
    other_grader, second_rows = second.grades()
    if grader != other_grader:
        raise UserError(
            f"{first.path} was graded with {grader} and {second.path} with {other_grader}: `cegrpo regrade` them alike"
        )

    results: dict[str, dict[str, Any]] = {}
    differences = []
    for name in first_rows:
        if name not in second_rows:
            continue
        pairs = _pairs(_shared_ids(name, first, second), first_rows[name], second_rows[name])
        if pairs:
            unpaired = len(first_rows[name]) + len(second_rows[name]) - 2 * len(pairs)
            results[name] = _figures(pairs) | {"unpaired": unpaired}
            differences.append(_differences(pairs))
    if not results:
        raise UserError(
            f"{first.path} ({', '.join(first_rows)}) and {second.path} ({', '.join(second_rows)}) share no problem"
        )

    return {
        "first": first.path,
        "second": second.path,
        "benchmarks": results,
        "mean": {
            "first": statistics.fmean(result["first"] for result in results.values()),
            "second": statistics.fmean(result["second"] for result in results.values()),
            "difference": stats.unweighted_mean([result["difference"] for result in results.values()]),
            "p": stats.p_value(*differences),
        },
        "left_out": [name for name in first_rows | second_rows if name not in results],
        "settings": _differing_settings(first.manifest(), second.manifest()),
    }


def _shared_ids(name: str, first: EvaluationStore, second: EvaluationStore) -> list[str]:
    """A row that was not read has no known problem, and so is not shared."""
    others = {row.id: row for row in second.problems(name) if not row.unusable}
    shared = []
    for row in first.problems(name):
        if row.unusable or row.id not in others:
            continue
        other = others[row.id]
        if (row.question, row.choices, row.answer) != (other.question, other.choices, other.answer):
            raise UserError(f"problem {row.id!r} of {name} is not the same in {first.path} and {second.path}")
        shared.append(row.id)
    return shared


def _pairs(ids: Sequence[str], first: Sequence[BenchmarkRow], second: Sequence[BenchmarkRow]) -> Pairs:
    # Reversed, since unread rows come last and must yield to a problem with the same id.
    left = {row.id: row for row in reversed(first)}
    right = {row.id: row for row in reversed(second)}
    return [(left[id], right[id]) for id in ids if id in left and id in right]


def _differences(pairs: Pairs) -> list[stats.Tally]:
    return [(first.cluster, second.accuracy - first.accuracy, 1) for first, second in pairs]


def _figures(pairs: Pairs) -> dict[str, Any]:
    return {
        "problems": len(pairs),
        "first": statistics.fmean(first.accuracy for first, _ in pairs),
        "second": statistics.fmean(second.accuracy for _, second in pairs),
        "difference": stats.difference(_differences(pairs)),
        "p": stats.p_value(_differences(pairs)),
        "better": [first.id for first, second in pairs if second.accuracy > first.accuracy],
        "worse": [first.id for first, second in pairs if second.accuracy < first.accuracy],
    }


def _differing_settings(first: dict[str, Any], second: dict[str, Any]) -> dict[str, list[Any]]:
    ours = first["settings"] | {"task": first["task"] or "geometry"}
    theirs = second["settings"] | {"task": second["task"] or "geometry"}
    return {key: [value, theirs.get(key)] for key, value in ours.items() if value != theirs.get(key)}
