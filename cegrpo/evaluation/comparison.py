"""Two evaluations, problem by problem."""

from collections.abc import Sequence
from typing import Any

from cegrpo.evaluation import statistics
from cegrpo.evaluation.grades import Graded
from cegrpo.evaluation.store import Store
from cegrpo.evaluation.summary import as_dict, mean
from cegrpo.runtime.errors import UserError

Pairs = list[tuple[Graded, Graded]]


def compare(first: Store, second: Store) -> dict[str, Any]:
    """The second's accuracy less the first's, on the problems that both have.

    Raises:
        ValueError: They were graded differently, share no problem, or have different problems under one id.
    """
    (grader, ours), (other_grader, theirs) = _grades(first), _grades(second)
    if grader != other_grader:
        raise UserError(
            f"{first.path} was graded with {grader} and {second.path} with {other_grader}: `cegrpo regrade` them alike"
        )
    pairs = {name: _pairs(name, first, second, ours[name], theirs[name]) for name in ours if name in theirs}
    pairs = {name: own for name, own in pairs.items() if own}
    if not pairs:
        raise UserError(f"{first.path} ({', '.join(ours)}) and {second.path} ({', '.join(theirs)}) share no problem")
    results: dict[str, dict[str, Any]] = {
        name: _figures(own) | {"unpaired": len(ours[name]) + len(theirs[name]) - 2 * len(own)}
        for name, own in pairs.items()
    }
    settings = first.manifest()["settings"], second.manifest()["settings"]
    return {
        "first": first.path,
        "second": second.path,
        "benchmarks": results,
        "mean": {
            **{side: sum(result[side] for result in results.values()) / len(results) for side in ("first", "second")},
            "difference": mean(result["difference"] for result in results.values()),
            "p": statistics.p_value(*map(_differences, pairs.values())),
        },
        "left_out": [name for name in ours | theirs if name not in pairs],
        "settings": {
            key: [old, settings[1].get(key)] for key, old in settings[0].items() if old != settings[1].get(key)
        },
    }


def _grades(store: Store) -> tuple[dict[str, Any], dict[str, list[Graded]]]:
    if not (saved := store.read("grades.json")):
        raise UserError(f"{store.path} has no grades yet: finish its `cegrpo eval`, or run `cegrpo regrade`")
    counted = {name: [Graded.load(r) for r in rows if r["counted"]] for name, rows in saved["benchmarks"].items()}
    return saved["grader"], counted


def _pairs(name: str, first: Store, second: Store, ours: Sequence[Graded], theirs: Sequence[Graded]) -> Pairs:
    """A row that was not read has no known problem, and so no pair."""
    asked, other_asked = (
        {row["id"]: [row[key] for key in ("question", "choices", "answer")] for row in rows if not row.get("unusable")}
        for rows in (store.read(f"problems/{name}.json", []) for store in (first, second))
    )
    shared = [id for id in asked if id in other_asked]
    if differing := next((id for id in shared if asked[id] != other_asked[id]), None):
        raise UserError(f"problem {differing!r} of {name} is not the same in {first.path} and {second.path}")
    left, right = ({row.id: row for row in reversed(rows)} for rows in (ours, theirs))  # Unread rows come last.
    return [(left[id], right[id]) for id in shared if id in left and id in right]


def _differences(pairs: Pairs) -> list[statistics.Tally]:
    return [(before.cluster, after.score - before.score, 1) for before, after in pairs]


def _figures(pairs: Pairs) -> dict[str, Any]:
    return {
        "problems": len(pairs),
        "first": sum(before.score for before, _ in pairs) / len(pairs),
        "second": sum(after.score for _, after in pairs) / len(pairs),
        "difference": as_dict(statistics.difference(_differences(pairs))),
        "p": statistics.p_value(_differences(pairs)),
        "better": [before.id for before, after in pairs if after.score > before.score],
        "worse": [before.id for before, after in pairs if after.score < before.score],
    }
