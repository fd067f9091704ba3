"""A run's figures as tables of plain text."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cegrpo.data.benchmarks import BENCHMARKS
from cegrpo.evaluation.store import INDEX, Store
from cegrpo.report.markdown import interval
from cegrpo.report.studies import Table
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir

NAMES = {"base": "base", "sft": "SFT", "rl": "RL", "rl_blank": "RL, blank images"}
Row = dict[str, Any]


def stages(summary: dict[str, Row], metrics: Sequence[Row]) -> Table:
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
    lines = [
        [name, f"{count}", f"{accuracy:.1%}", f"{valid:.1%}", f"{reward:.3f}", "" if tied is None else f"{tied:.1%}"]
        for name, count, accuracy, valid, reward, tied in rows
    ]
    note = "The stages are tested greedily on the test split. Samples are drawn from the RL pool."
    return Table("Results", ["", "responses", "accuracy", "valid", "reward", "tied groups"], lines, note)


def benchmarks(folder: Workdir, title: str = "Benchmarks") -> Iterator[Table]:
    """If the run has any: a row for each benchmark, and a column for each graded `cegrpo eval --benchmark`."""
    stores = {label: Store.labelled(folder, label) for label in folder.read_json(INDEX, [])}
    reports = {label: own for label, store in stores.items() if store.manifest() and (own := store.read("report.json"))}
    try:
        columns = [{name: r["accuracy"] for name, r in own["benchmarks"].items()} for own in reports.values()]
        names = dict.fromkeys(name for column in columns for name in column)
        rows = [
            [
                BENCHMARKS[name].title if name in BENCHMARKS else name,
                *(interval(own.get(name)) or "" for own in columns),
            ]
            for name in names
        ]
        if len(names) > 1:  # Means of different benchmarks would look comparable, and are not.
            means = (own["mean"] if own["benchmarks"].keys() == names.keys() else None for own in reports.values())
            rows.append([f"Mean of {len(names)}", *(interval(mean) or "" for mean in means)])
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"A report.json in {folder.path}/benchmarks is damaged: `cegrpo regrade` it") from error
    if rows:
        yield Table(title, ["", *reports], rows, "Accuracy in per cent, with 95% intervals.")
