"""A run's table and plot."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cegrpo.run_folder import RunFolder

NAMES = {"base": "base", "sft": "SFT", "rl": "RL", "rl_blank": "RL, blank images"}
Row = dict[str, Any]


def write(folder: RunFolder) -> str:
    """Writes results.md and results.png, and returns the table."""
    summary, metrics = folder.summary(), folder.metrics()
    if not summary and not metrics:
        raise FileNotFoundError(f"{folder.path} has no results yet")
    text = table(summary, metrics)
    folder.write_text("results.md", text + "\n")
    image = io.BytesIO()
    plot(summary, metrics, image)
    folder.write_bytes("results.png", image.getvalue())
    return text


def table(summary: dict[str, Row], metrics: Sequence[Row]) -> str:
    """Markdown. Test rows are greedy; the last two describe sampled groups on the RL pool."""
    rows: list[list[Any]] = [
        [NAMES[name], entry["problems"], entry["accuracy"], entry["valid"], entry["reward"], None]
        for name in NAMES
        if (entry := summary.get(name))
    ]
    if entry := summary.get("harvest"):
        rows.append(["harvest samples", *(entry[key] for key in ("responses", "accuracy", "valid", "reward", "tied"))])
    if steps := [row for row in metrics if row["stage"] == "rl" and "reward" in row]:
        keys = ("responses", "reward/correct", "reward/valid", "reward", "tied")
        responses, *means = (np.array([row[key] for row in steps]) for key in keys)
        rows.append(["RL samples", responses.sum(), *(np.average(mean, weights=responses) for mean in means)])
    lines = [["", "responses", "accuracy", "valid", "reward", "tied groups"]]
    lines += [
        [name, f"{count}", f"{accuracy:.1%}", f"{valid:.1%}", f"{reward:.3f}", "" if tied is None else f"{tied:.1%}"]
        for name, count, accuracy, valid, reward, tied in rows
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(
        f"| {' | '.join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])} |" for line in lines
    )


def plot(summary: dict[str, Row], metrics: Sequence[Row], file: Path | BinaryIO) -> None:
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    test, loss, accuracy, tied = figure.subplots(1, 4)
    names = [name for name in NAMES if name in summary]
    bars = test.bar([NAMES[name].replace(", ", ",\n") for name in names], [summary[name]["accuracy"] for name in names])
    test.bar_label(bars, fmt="{:.1%}")
    test.set(title="Test accuracy", ylim=(0, 1.1))
    _curves(loss, metrics, "sft", "SFT loss", {"loss": "training"})
    _curves(accuracy, metrics, "rl", "RL accuracy", {"reward/correct": "sampled", "validation/accuracy": "validation"})
    _curves(tied, metrics, "rl", "Tied groups", {"tied/ordinary": "ordinary", "tied/prefix": "prefix"})
    for axes in (accuracy, tied):
        axes.set_ylim(0, 1.02)
    figure.savefig(file, dpi=110)


def _curves(axes: Axes, metrics: Sequence[Row], stage: str, title: str, labels: dict[str, str]) -> None:
    axes.set(title=title, xlabel="step")
    for key, label in labels.items():
        if points := [(row["step"], row[key]) for row in metrics if row["stage"] == stage and row.get(key) is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker="o" if len(points) < 20 else None)
            axes.legend(frameon=False)
