"""The studies' figures as tables of plain text, for Markdown and for the HTML page to escape."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cegrpo.analysis.event_counts import CHANGES
from cegrpo.report import markdown
from cegrpo.report.markdown import interval, percent

Figures = Mapping[str, Any]
_UNITS = "In per cent, with 95% intervals"
_LINE = ["points per event", "r", "p"]


@dataclasses.dataclass(frozen=True)
class Table:
    """The first column names the row."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


def as_markdown(tables: Sequence[Table], warnings: Sequence[str] = ()) -> str:
    parts = [
        [f"## {markdown.escape(t.title)}", markdown.table(t.header, t.rows), markdown.escape(t.note)] for t in tables
    ]
    parts += [["## Warnings", "\n".join(f"- {markdown.escape(warning)}" for warning in warnings)]] if warnings else []
    return "\n\n".join(text for part in parts for text in part if text)


def of_runs(comparison: Figures) -> list[Table]:
    return [_accuracy(comparison), _cost(comparison), *_parts(comparison), *_settings(comparison["groups"])]


def of_benchmarks(study: Figures) -> list[Table]:
    rows = [
        [name, f"{point['events']:.2f}", *(interval(point[change], "+") for change in CHANGES)]
        for name, point in study["benchmarks"].items()
    ]
    note = "Events are the mean of the SFT model's valid responses."
    note += f" Left out, for want of any: {', '.join(study['left_out'])}." if study["left_out"] else ""
    lines = [[words, *_line(study["trends"][change])] for change, words in CHANGES.items()]
    paper = "In the paper, CE-GRPO less GRPO rises by 3.77 points per event (r 0.866), and GRPO less SFT falls by 5.55."
    return [
        _table("By benchmark", ["", "events", *CHANGES.values()], rows, note),
        _table("Against event count", ["", *_LINE], lines, paper),
    ]


def of_selectors(study: Figures) -> Iterator[Table]:
    selectors = study["selectors"]
    rows = [
        [
            *(name, interval(own["crit_at_2"]), interval(own["over_random"], "+")),
            *(_ratio(own["reward_change"], ".3f"), _ratio(own["tokens_per_critical"], ",.0f")),
        ]
        for name, own in selectors.items()
    ]
    note = (
        f"{study['traces']} valid traces from {study['problems']} problems, {percent(study['accuracy'])}% of them "
        f"right, and {study['branches']} branches from each of {study['forks']} forks. Crit@2 is in per cent, and "
        "intervals are at 95%. The paper's own Crit@2 is 22.2 for random, 28.9 for structure and 28.7 for its selector."
    )
    header = ["selector", "Crit@2", "less random's", "reward change", "tokens per critical event"]
    yield _table(f"Forks of the {study['stage']} weights, step {study['step']}", header, rows, note)
    if faults := study["faults"]:
        rows = [[name, *map(interval, own["first_wrong_event"].values())] for name, own in selectors.items()]
        header = ["selector", "first candidate at it", "at or just before it", "either candidate at or just before it"]
        note = (
            f"{_UNITS}, of the {faults['event']} traces that have one. Of the others, {faults['none']} have no fault, "
            f"{faults['perception']} misread the diagram, and {faults['answer']} go wrong only in their answer."
        )
        yield _table("The first wrong event", header, rows, note)


def _accuracy(comparison: Figures) -> Table:
    rows: list[list[Any]] = [["SFT", None, interval(comparison["sft"]), None, None, None]] if comparison["sft"] else []
    rows += [
        [
            *(group["label"], len(group["runs"]), interval(group["accuracy"]), interval(group["difference"], "+")),
            *(interval(group["gain"], "+"), " ".join(f"{100 * run['accuracy']:.1f}" for run in group["runs"])),
        ]
        for group in comparison["groups"]
    ]
    header = ["", "seeds", "accuracy", f"less {comparison['baseline']}", "less SFT", "each seed"]
    note = f"{_UNITS} over the {comparison['problems']} problems and the seeds, uncorrected for multiple tests."
    return _table("Test accuracy", header, rows, note)


def _cost(comparison: Figures) -> Table:
    header, note = (
        ["", "tokens", "of them before RL", "optimizer steps", "seconds"],
        "Means of a run, from its harvest on.",
    )
    rows = [
        [group["label"], *(f"{group['spent'][key]:,.0f}" for key in ("tokens", "harvest_tokens", "steps", "seconds"))]
        for group in comparison["groups"]
    ]
    if comparison["target"] is not None:
        header += ["tokens to target", "of the baseline's", "seeds that reach it"]
        note += f" The target is the baseline's last validation accuracy, {percent(comparison['target'])}%."
        for row, group in zip(rows, comparison["groups"], strict=True):
            tokens, ratio = group["to_target"]["tokens"], group["to_target"]["ratio"]
            reached = sum(run["tokens_to_target"] is not None for run in group["runs"])
            row += ["not reached" if tokens is None else f"{tokens:,.0f}", "" if ratio is None else f"{ratio:.2f}"]
            row += [f"{reached} of {len(group['runs'])}"]
    return _table("Cost", header, rows, note)


def _parts(comparison: Figures) -> Iterator[Table]:
    tag, parts, groups, base = (comparison[key] for key in ("by", "parts", "groups", "baseline"))
    if not parts:
        return
    rows = [
        [
            *(part["value"], part["problems"], part["events"] and f"{part['events']:.2f}"),
            percent(part["sft"] and part["sft"]["value"]),
            *(percent(group["parts"][index]["accuracy"]["value"]) for group in groups),
        ]
        for index, part in enumerate(parts)
    ]
    header = [tag, "problems", "events", "SFT", *(group["label"] for group in groups)]
    yield _table(f"Accuracy by {tag}", header, rows, "Events are the mean of the SFT model's valid responses.")
    if others := groups[1:]:
        rows = [
            [part["value"], *(interval(group["parts"][index]["difference"], "+") for group in others)]
            for index, part in enumerate(parts)
        ]
        yield _table(f"Less {base}, by {tag}", [tag, *(group["label"] for group in others)], rows, f"{_UNITS}.")
    rows = [
        [f"{group['label']} less {other}", *_line(trend)]
        for name, other in (("difference", base), ("gain", "SFT"))
        for group in groups
        if (trend := group["trends"][name])
    ]
    if rows:
        yield _table("Against event count", ["", *_LINE], rows, f"Least squares over the values of {tag}, unweighted.")


def _settings(groups: Sequence[Figures]) -> Iterator[Table]:
    rows = [
        [
            *(group["label"], ", ".join(f"{key}={value}" for key, value in trial["settings"].items())),
            *(percent(trial["validation"]), "kept" if trial["kept"] else ""),
        ]
        for group in groups
        for trial in group["tuning"]
    ]
    if rows:
        yield _table("Tuning", ["", "setting", "validation accuracy", ""], rows)
    if keys := groups[0]["settings"]:
        rows = [[key, *(str(group["settings"][key]) for group in groups)] for key in keys]
        yield _table("Settings that differ", ["", *(group["label"] for group in groups)], rows)


def _line(trend: Figures | None) -> list[str | None]:
    if trend is None:
        return [None] * len(_LINE)
    return [percent(trend["slope"], "+"), None if trend["r"] is None else f"{trend['r']:+.3f}", f"{trend['p']:.2g}"]


def _ratio(estimate: Figures | None, style: str) -> str | None:
    return None if estimate is None else "{value:{0}} ({low:{0}} to {high:{0}})".format(style, **estimate)


def _table(title: str, header: list[str], rows: Iterable[Iterable[Any]], note: str = "") -> Table:
    return Table(title, header, [["" if cell is None else str(cell) for cell in row] for row in rows], note)
