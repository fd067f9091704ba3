"""Learning curves, averaged over seeds. A run's is straight between its points, and level after the last."""

from collections.abc import Sequence

import numpy as np

from cegrpo.analysis.runs import AXES, Points

MOST_POINTS = 200


def mean_curve(runs: Sequence[Points], axis: str) -> dict[str, list[float]] | None:
    """With the lowest and the highest run at each point. None unless every run has a point."""
    if not all(map(len, runs)):
        return None
    x, values = _on_one_grid(runs, axis)
    kept = np.unique(np.linspace(0, len(x) - 1, MOST_POINTS).round().astype(int))
    rows = {"x": x, "mean": values.mean(axis=0), "low": values.min(axis=0), "high": values.max(axis=0)}
    return {name: row[kept].tolist() for name, row in rows.items()}


def tokens_to_reach(runs: Sequence[Points], target: float | None) -> float | None:
    """Where the runs' mean curve first meets `target`, or None if it never does."""
    if target is None or not all(map(len, runs)):
        return None
    x, values = _on_one_grid(runs, "tokens")
    mean = values.mean(axis=0)
    if not (reached := mean >= target - 1e-9).any():
        return None
    first = int(reached.argmax())
    segment = slice(max(first - 1, 0), first + 1)
    return float(np.interp(target, mean[segment], x[segment]))


def _on_one_grid(runs: Sequence[Points], axis: str) -> tuple[np.ndarray, np.ndarray]:
    """Every run's value wherever any has a point, from where all have begun."""
    column = AXES.index(axis)
    x = np.unique(np.concatenate([run[:, column] for run in runs]))
    x = x[x >= max(run[0, column] for run in runs)]
    return x, np.array([np.interp(x, run[:, column], run[:, -1]) for run in runs])
