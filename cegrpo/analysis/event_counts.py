"""The paper's study of margin against event count, over the benchmarks of three evaluations."""

import statistics
from typing import Any

from cegrpo.analysis import estimates
from cegrpo.evaluation.comparison import compare
from cegrpo.evaluation.store import Store
from cegrpo.runtime.errors import UserError
from cegrpo.tasks.geometry.reward import GEOMETRY

CHANGES = {"margin": "second - first", "first_gain": "first - SFT", "second_gain": "second - SFT"}


def against_events(sft: Store, first: Store, second: Store) -> dict[str, Any]:
    """Each benchmark's events per valid response of the SFT model, its three changes, and a line for each change."""
    pairs = zip(CHANGES, [(first, second), (sft, first), (sft, second)], strict=True)
    changes = {change: compare(*pair)["benchmarks"] for change, pair in pairs}
    points = {}
    for name in changes["margin"]:
        if not all(name in own for own in changes.values()):
            continue
        counts = [len(GEOMETRY.events(response.text)) for row in sft.rows(name) or () for response in row.responses]
        if any(counts):
            differences = {change: own[name]["difference"] for change, own in changes.items()}
            points[name] = {"events": statistics.fmean(filter(None, counts)), **differences}
    if len(points) < 3:
        raise UserError(
            f"A line needs three benchmarks that all three evaluations have, with valid Code-CoT responses in "
            f"{sft.path}, and there are {len(points)}"
        )
    events = [point["events"] for point in points.values()]
    trends = {change: estimates.line(events, [p[change]["value"] for p in points.values()]) for change in CHANGES}
    left_out = [name for name in changes["margin"] if name not in points]
    return {"sft": sft.path, "benchmarks": points, "trends": trends, "left_out": left_out}
