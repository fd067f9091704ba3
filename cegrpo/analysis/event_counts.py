"""The paper's study of margin against event count, over the benchmarks of three evaluations."""

import statistics
from typing import Any

from cegrpo.analysis import estimates
from cegrpo.evaluation.comparison import compare_evaluations
from cegrpo.evaluation.store import EvaluationStore
from cegrpo.runtime.errors import UserError
from cegrpo.tasks.scorer import load_task
from cegrpo.tasks.task import Task

CHANGES = {"margin": "second - first", "first_gain": "first - SFT", "second_gain": "second - SFT"}


def against_events(sft: EvaluationStore, first: EvaluationStore, second: EvaluationStore) -> dict[str, Any]:
    """Each benchmark's events per valid response of the SFT model, its three changes, and a line for each change.

    The events are those of the task that `sft` was evaluated on, which is loaded for this.
    """
    changes = {
        "margin": compare_evaluations(first, second)["benchmarks"],
        "first_gain": compare_evaluations(sft, first)["benchmarks"],
        "second_gain": compare_evaluations(sft, second)["benchmarks"],
    }
    task = load_task(sft.manifest()["task"])
    points: dict[str, dict[str, Any]] = {}
    for name in changes["margin"]:
        if all(name in own for own in changes.values()) and (counts := _event_counts(sft, name, task)):
            differences = {change: own[name]["difference"] for change, own in changes.items()}
            points[name] = {"events": statistics.fmean(counts), **differences}
    if len(points) < 3:
        raise UserError(
            f"A line needs three benchmarks that all three evaluations have, with valid responses in {sft.path}, "
            f"and there are {len(points)}"
        )
    events = [point["events"] for point in points.values()]
    trends = {change: estimates.line(events, [p[change]["value"] for p in points.values()]) for change in CHANGES}
    left_out = [name for name in changes["margin"] if name not in points]
    return {"sft": sft.path, "benchmarks": points, "trends": trends, "left_out": left_out}


def _event_counts(store: EvaluationStore, benchmark: str, task: Task) -> list[int]:
    """Of the valid responses."""
    responses = [outcome.response or "" for row in store.rows(benchmark) or () for outcome in row.outcomes]
    return [len(events) for events in map(task.events, responses) if events]
