"""What `cegrpo report` writes: a run's table, plot and page, or a sweep's page."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cegrpo.analysis import compare
from cegrpo.analysis.runs import find
from cegrpo.report import page
from cegrpo.report.studies import as_markdown, of_runs
from cegrpo.report.tables import NAMES, stages
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.sandbox import Sandbox

PAGE = "report.html"
Row = dict[str, Any]


def report(folder: Workdir, sandbox: Sandbox | None = None) -> tuple[dict[str, Any], str]:
    """Writes the files of a run or of a sweep. Returns its figures, and what to print."""
    if not _is_sweep(folder):
        text = write(folder, sandbox)
        return (
            folder.summary(),
            f"{text}\n\nThe plot is {folder.path / 'results.png'}\nThe page is {folder.path / PAGE}",
        )
    figures = compare.compare([folder.path])
    folder.write_text(PAGE, page.comparison(figures))
    return figures, f"{as_markdown(of_runs(figures), figures['warnings'])}\n\nThe page is {folder.path / PAGE}"


def write(folder: Workdir, sandbox: Sandbox | None = None) -> str:
    """Writes a run's results.md, results.png and report.html, and returns the table.

    The trees' figures are drawn in `sandbox`, if the run has one open, and else in one of its config.
    """
    summary, metrics = folder.summary(), folder.metrics()
    if not summary and not metrics:
        raise UserError(f"{folder.path} has no results yet")
    text = table(summary, metrics)
    folder.write_text("results.md", text + "\n")
    image = io.BytesIO()
    plot(summary, metrics, image)
    folder.write_bytes("results.png", image.getvalue())
    if folder.writes:
        folder.write_text(PAGE, page.run(folder, sandbox))
    return text


def table(summary: dict[str, Row], metrics: Sequence[Row]) -> str:
    """In Markdown."""
    results = stages(summary, metrics)
    lines = [results.header, *results.rows]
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


def _is_sweep(folder: Workdir) -> bool:
    try:
        return folder.read_json("format.json") is None and bool(find([folder.path]))
    except FileNotFoundError:
        return False
