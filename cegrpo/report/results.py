"""What `cegrpo report` writes: a run's table, plot and page, or a sweep's page."""

import dataclasses
from typing import Any

from cegrpo.analysis.compare import compare_runs
from cegrpo.analysis.runs import runs_in
from cegrpo.report import comparisons, page, plots, run_tables
from cegrpo.report.tables import markdown
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.sandbox import Sandbox

TABLE, PLOT, PAGE = "results.md", "results.png", "report.html"
_UNTESTED = "No stage has been tested yet: `cegrpo eval` tests the latest."


def report(folder: Workdir, sandbox: Sandbox | None = None) -> tuple[dict[str, Any], str]:
    """Writes the files of a run or of a sweep. Returns its figures, and what to print."""
    is_sweep = folder.read_json("format.json") is None and runs_in(folder.path)
    if is_sweep:
        figures = compare_runs([folder.path])
        folder.write_text(PAGE, page.comparison(figures))
        return figures, f"{comparisons.as_markdown(figures)}\n\nThe page is {folder.path / PAGE}"
    table = write(folder, sandbox)
    return folder.summary(), f"{table}\n\nThe plot is {folder.path / PLOT}\nThe page is {folder.path / PAGE}"


def write(folder: Workdir, sandbox: Sandbox | None = None) -> str:
    """Writes a run's results.md, results.png and report.html, and returns the table.

    The trees' figures are drawn in `sandbox`, if the run has one open, and else in one of its config.
    """
    summary = folder.summary()
    if not summary and not folder.metrics():
        raise UserError(f"{folder.path} has no results yet")
    data = [dataclasses.replace(table, title="") for table in run_tables.data(folder)]
    stages = dataclasses.replace(run_tables.stages(folder), title="", note="")
    table = markdown([stages if stages.rows else _UNTESTED, *data, *run_tables.benchmarks(folder)])
    if folder.writes:
        accuracies = {title: summary[name]["accuracy"] for name, title in run_tables.TESTS.items() if name in summary}
        folder.write_text(TABLE, table + "\n")
        folder.write_bytes(PLOT, plots.png(accuracies, page.charts_of(folder)))
        folder.write_text(PAGE, page.run(folder, sandbox))
    return table
