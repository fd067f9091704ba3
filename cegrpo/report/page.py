"""One HTML file for a run or a comparison. It loads nothing, and its policy lets only its own script and style run."""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from cegrpo.report import charts, tables, viewer
from cegrpo.report.fragments import TEMPLATES, asset
from cegrpo.report.studies import Table, of_runs
from cegrpo.runtime.workdir import Workdir
from cegrpo.tasks.sandbox import Sandbox


def run(folder: Workdir, sandbox: Sandbox | None = None) -> str:
    metrics = folder.metrics()
    figures = [tables.stages(folder.summary(), metrics), *tables.benchmarks(folder)]
    return _page(folder.path.name, figures, charts.of_a_run(metrics), {"": folder}, sandbox)


def comparison(figures: Mapping[str, Any]) -> str:
    """Of what `studies.comparison.compare` gives. The trees and benchmarks are read from its runs' folders."""
    groups = figures["groups"]
    runs = {
        f"{group['label']}, {_seeds(run)}": Workdir(run["folder"], writes=False)
        for group in groups
        for run in group["runs"]
    }
    benchmarks = [table for name, folder in runs.items() for table in tables.benchmarks(folder, f"Benchmarks: {name}")]
    return _page(
        f"{len(runs)} run{'s' * (len(runs) > 1)} compared",
        [*of_runs(figures), *benchmarks],
        charts.of_a_comparison(groups),
        runs,
        warnings=figures["warnings"],
        curves_note="A line is the mean of a method's seeds, and its band runs from the lowest seed to the highest.",
    )


def _seeds(run: Mapping[str, Any]) -> str:
    return f"seed {run['seed']}" + f", RL seed {run['rl_seed']}" * (run["rl_seed"] != run["seed"])


def _page(
    title: str,
    figures: Sequence[Table],
    curves: Iterable[Mapping[str, Any]],
    runs: Mapping[str, Workdir],
    sandbox: Sandbox | None = None,
    warnings: Sequence[str] = (),
    curves_note: str = "",
) -> str:
    trees, trees_note = viewer.shown(runs, sandbox)
    style, script = asset("tree.css") + asset("page.css"), asset("page.js")
    policy = f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}"
    return TEMPLATES.get_template("page.html").render(
        policy=f"{policy}; base-uri 'none'; form-action 'none'",
        style=Markup(style),
        script=Markup(script),
        title=title,
        warnings=warnings,
        tables=figures,
        charts=[*curves],
        curves_note=curves_note,
        trees=trees,
        trees_note=trees_note,
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
