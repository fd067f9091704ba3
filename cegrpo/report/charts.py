"""Curves, laid out for page.html to draw as SVG, which takes the page's fonts and colours and fits any screen."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator

MOST_POINTS = 300
LEFT, RIGHT, TOP, BOTTOM = 46, 344, 10, 170  # Of the plot, in page.html's box of 360 by 208.

# Each chart's stage and title, whether it shows shares, and the metric of each of its lines.
_OF_A_RUN = (
    ("rl", "RL accuracy", True, {"sampled": "reward/correct", "validation": "validation/accuracy"}),
    ("rl", "RL reward", False, {"sampled": "reward", "validation": "validation/reward"}),
    ("rl", "Tied groups", True, {"ordinary": "tied/ordinary", "prefix": "tied/prefix"}),
    ("rl", "Responses", True, {"valid": "reward/valid", "truncated": "truncated"}),
    ("rl", "Entropy of a token", False, {"sampled": "entropy"}),
    ("sft", "SFT loss", False, {"training": "loss"}),
)
_AXES = {"tokens": "generated tokens", "steps": "optimizer steps", "seconds": "seconds"}


@dataclasses.dataclass(frozen=True)
class Line:
    """`low` and `high` bound a band around it."""

    label: str
    x: Sequence[float]
    mean: Sequence[float]
    low: Sequence[float] = ()
    high: Sequence[float] = ()


def of_a_run(metrics: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """A long curve is cut into `MOST_POINTS` stretches, and shows the mean of each."""
    for stage, title, shares, keys in _OF_A_RUN:
        lines = []
        for label, key in keys.items():
            points = np.array([(row["step"], row.get(key)) for row in metrics if row["stage"] == stage], float)
            points = points[np.isfinite(points).all(axis=-1)] if len(points) else points
            parts = np.array_split(points, min(len(points), MOST_POINTS)) if len(points) else []
            lines.append(Line(label, *np.reshape([part.mean(axis=0) for part in parts], (-1, 2)).T.tolist()))
        yield from _chart(title, "step", lines, shares)


def of_a_comparison(groups: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    for name, title in (("validation", "Validation accuracy"), ("reward", "Reward of the samples")):
        for axis, label in _AXES.items():
            lines = [Line(group["label"], **group["curves"][name][axis] or {"x": (), "mean": ()}) for group in groups]
            yield from _chart(title, label, lines, shares=name == "validation")


def _chart(title: str, x_label: str, lines: Sequence[Line], shares: bool) -> Iterator[dict[str, Any]]:
    """Nothing if no line has a point. A line's style is its place among all, so that it is the same in each chart."""
    if not (drawn := {style: line for style, line in enumerate(lines) if line.x}):
        return
    xs = _ticks([x for line in lines for x in line.x], whole=True)
    ys = _ticks([y for line in lines for y in (*line.mean, *line.low, *line.high)], shares=shares)

    def across(x: Any) -> Any:
        return np.interp(x, xs[[0, -1]], [LEFT, RIGHT]).round(1)

    def down(y: Any) -> Any:
        return np.interp(y, ys[[0, -1]], [BOTTOM, TOP]).round(1)

    def place(x: Sequence[float], y: Sequence[float]) -> list[tuple[float, float]]:
        return [*zip(across(x).tolist(), down(y).tolist(), strict=True)] if y else []

    def value(y: float, digits: int) -> str:
        return f"{100 * y:.{digits}g}%" if shares else f"{y:.{digits}g}"

    yield {
        "title": title,
        "x_label": x_label,
        "xs": [(across(x), EngFormatter(sep="")(x)) for x in xs],
        "ys": [(down(y), value(y, 4)) for y in ys],
        "lines": [
            {
                "label": line.label,
                "style": style,
                "last": value(line.mean[-1], 3),
                "points": place(line.x, line.mean),
                "band": place(line.x, line.low) + place(line.x, line.high)[::-1],
            }
            for style, line in drawn.items()
        ],
    }


def _ticks(values: Sequence[float], whole: bool = False, shares: bool = False) -> np.ndarray:
    """Round numbers from at most the least of the values to at least the greatest."""
    low, high = min(values), max(values)
    if high - low < 1e-9:
        low, high = (0, 1) if shares else (low, low + 1)
    return np.round(MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole).tick_values(low, high), 12) + 0.0
