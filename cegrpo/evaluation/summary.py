"""From an evaluation's responses to its figures."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cegrpo.data.benchmarks import BENCHMARKS
from cegrpo.evaluation import judges, statistics
from cegrpo.evaluation.grades import Graded, grade_rows
from cegrpo.evaluation.statistics import Estimate
from cegrpo.evaluation.store import Row, Store
from cegrpo.runtime.errors import UserError

GAP = ("Text Dominant", "Vision Only")


def finished(store: Store) -> tuple[dict[str, list[Row]], list[str]]:
    """The rows of each benchmark that has all its responses, in the paper's order, and the names of the others."""
    names = store.manifest()["benchmarks"]
    found = {name: store.rows(name) for name in dict.fromkeys([*BENCHMARKS, *names]) if name in names}
    if not any(found.values()):
        raise UserError(f"{store.path} has no finished benchmark: run its `cegrpo eval` again to resume")
    return {name: rows for name, rows in found.items() if rows}, [name for name, rows in found.items() if not rows]


def report(store: Store, panel: Sequence[judges.Ask] = (), names: Sequence[str] = ()) -> dict[str, Any]:
    """Grades every finished benchmark, saves the grades, and gives the figures. `names` are those of the `panel`."""
    manifest = store.manifest()
    settings, tolerance = manifest["settings"], manifest["tolerance"]
    benchmarks, unfinished = finished(store)
    graded = {name: grade_rows(rows, settings["plain"], tolerance, panel) for name, rows in benchmarks.items()}
    grader = {"judges": sorted(names), "tolerance": tolerance}
    saved = {name: [*map(dataclasses.asdict, rows)] for name, rows in graded.items()}
    store.write("grades.json", {"grader": grader, "benchmarks": saved})
    results = {
        name: {key: manifest["benchmarks"][name][key] for key in ("source", "chunk_size")}
        | summarize(rows, settings["samples"])
        for name, rows in graded.items()
    }
    return {
        "folder": store.path,
        "settings": settings,
        "grader": grader,
        "benchmarks": results,
        "mean": mean(result["accuracy"] for result in results.values()),
        "unfinished": unfinished,
    }


def summarize(rows: Sequence[Graded], samples: int) -> dict[str, Any]:
    """A benchmark's figures. Each estimate is a dict of value, low and high, or None where nothing was graded."""
    counted = [row for row in rows if row.counted]
    marks = [mark for row in counted for mark in row.marks]
    closed = [(row.cluster, row.right, sum(mark.answer is not None for mark in row.marks)) for row in counted]
    names = dict.fromkeys(row.version for row in counted if row.version)
    versions = {name: [row for row in counted if row.version == name] for name in names}
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))}) if samples > 1 else []
    return {
        "rows": len(rows),
        "graded": len(counted),
        "proofs_apart": len(rows) - len(counted),
        "accuracy": _accuracy(counted, samples),
        "closed_only": as_dict(statistics.rate(closed)),
        "unclosed": _share(mark.answer is None for mark in marks),
        "truncated": _share(mark.truncated for mark in marks),
        "tokens": _share(mark.tokens for mark in marks),
        "pass_at": {
            str(k): as_dict(statistics.rate((r.cluster, statistics.pass_at(k, r.right, samples), 1) for r in counted))
            for k in ks
        },
        "versions": {version: _accuracy(own, samples) for version, own in versions.items()},
        "gap": _gap(versions),
        "judges": _agreement(counted),
        "unusable": [{"id": row.id, "reason": row.unusable} for row in rows if row.unusable],
    }


def mean(estimates: Iterable[Mapping[str, float] | None]) -> dict[str, float] | None:
    known = [Estimate(**estimate) for estimate in estimates if estimate]
    return as_dict(statistics.unweighted_mean(known) if known else None)


def as_dict(estimate: Estimate | None) -> dict[str, float] | None:
    return dataclasses.asdict(estimate) if estimate else None


def _accuracy(rows: Sequence[Graded], samples: int) -> dict[str, float] | None:
    return as_dict(statistics.rate((row.cluster, row.right, samples) for row in rows))


def _gap(versions: Mapping[str, Sequence[Graded]]) -> dict[str, float] | None:
    """Over the problems that have both versions."""
    text, vision = ({row.cluster: row.score for row in versions.get(name, ())} for name in GAP)
    return as_dict(statistics.difference((name, text[name] - vision[name], 1) for name in text if name in vision))


def _agreement(rows: Sequence[Graded]) -> dict[str, Any] | None:
    asked = [(row, mark) for row in rows for mark in row.marks if mark.votes]
    decided = [(row, mark) for row, mark in asked if judges.agreed(mark.votes) is not None]
    figures = {
        "asked": len(asked),
        "agreed_at_once": _share(judges.agreed(mark.votes[:1]) is not None for _, mark in asked),
        "undecided": len(asked) - len(decided),
        "agreed_with_rules": _share(mark.correct == mark.by_rules for row, mark in decided if not row.proof),
    }
    return figures if asked else None


def _share(values: Iterable[float]) -> float | None:
    values = [*values]
    return sum(values) / len(values) if values else None
