"""The tables of the paper's two studies: the margin against event count, and the selectors."""

from collections.abc import Mapping
from typing import Any

from cegrpo.analysis.event_counts import CHANGES
from cegrpo.report.tables import Table, interval, markdown, percent, plain_interval
from cegrpo.runtime.workdir import Workdir

Figures = Mapping[str, Any]
TREND_HEADER = ("points per event", "r", "p")


def of_event_counts(study: Figures) -> list[Table]:
    rows = [
        [name, f"{point['events']:.2f}", *(interval(point[change], "+") for change in CHANGES)]
        for name, point in study["benchmarks"].items()
    ]
    note = "Events are the mean of the SFT model's valid responses."
    if study["left_out"]:
        note += f" Left out, for want of any: {', '.join(study['left_out'])}."
    trends = [[words, *trend_cells(study["trends"][change])] for change, words in CHANGES.items()]
    paper = "In the paper, CE-GRPO less GRPO rises by 3.77 points per event (r 0.866), and GRPO less SFT falls by 5.55."
    return [
        Table("By benchmark", ["", "events", *CHANGES.values()], rows, note),
        Table("Against event count", ["", *TREND_HEADER], trends, paper),
    ]


def trend_cells(trend: Figures | None) -> list[str | None]:
    if trend is None:
        return [None] * len(TREND_HEADER)
    return [percent(trend["slope"], "+"), None if trend["r"] is None else f"{trend['r']:+.3f}", f"{trend['p']:.2g}"]


def of_selectors(study: Figures) -> list[Table]:
    return [_forks(study), _first_wrong_event(study)] if study["faults"] else [_forks(study)]


def save_selectors(workdir: Workdir, study: Figures) -> str:
    """Writes the study under studies/, as JSON and as Markdown, and returns the latter."""
    name, text = f"studies/selectors-{study['stage']}", markdown(of_selectors(study))
    workdir.write_json(f"{name}.json", study)
    workdir.write_text(f"{name}.md", text + "\n")
    return text


def _forks(study: Figures) -> Table:
    rows = [
        [
            name,
            interval(own["crit_at_2"]),
            interval(own["over_random"], "+"),
            plain_interval(own["reward_change"], ".3f"),
            plain_interval(own["tokens_per_critical"], ",.0f"),
        ]
        for name, own in study["selectors"].items()
    ]
    note = (
        f"{study['traces']} valid traces from {study['problems']} problems, {percent(study['accuracy'])}% of them "
        f"right, and {study['branches']} branches from each of {study['forks']} forks. Crit@2 is in per cent, and "
        "intervals are at 95%. The paper's own Crit@2 is 22.2 for random, 28.9 for structure and 28.7 for its selector."
    )
    header = ["selector", "Crit@2", "less random's", "reward change", "tokens per critical event"]
    return Table(f"Forks of the {study['stage']} weights, step {study['step']}", header, rows, note)


def _first_wrong_event(study: Figures) -> Table:
    faults = study["faults"]
    rows = [[name, *map(interval, own["first_wrong_event"].values())] for name, own in study["selectors"].items()]
    header = ["selector", "first candidate at it", "at or just before it", "either candidate at or just before it"]
    note = (
        f"In per cent, with 95% intervals, of the {faults['event']} traces that have one. Of the others, "
        f"{faults['none']} have no fault, {faults['perception']} misread the diagram, and {faults['answer']} go wrong "
        "only in their answer."
    )
    return Table("The first wrong event", header, rows, note)
