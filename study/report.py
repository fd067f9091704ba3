"""Prints the study's tables, and draws its plot: `python -m study.report --plot=docs/study.png`."""

import argparse
import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from study import design, estimates, records
from study.estimates import Estimate
from study.records import Run

Cells = dict[str, dict[str, list[Run]]]  # The runs that count, by task and arm, in the order of their seeds.
Panels = dict[str, dict[str, list[Run]]]  # The same, by title and arm.
TITLES = {"chains:2": "Chains of 2", "chains:8": "Chains of 8", "geometry": "Geometry"}
LABELS = {
    "grpo": "GRPO",
    "grpo_halved": "GRPO, preamble halved",
    "frozen": "CE-GRPO, frozen",
    "online": "CE-GRPO, online, by batch",
    "tree": "Tree",
    "tree_halved": "Tree, prefix halved",
}


def cells_of(runs: Sequence[Run], *, as_tuned: bool = False) -> Cells:
    """Each cell at its last rate, or with `as_tuned` at the first, where some of its runs may have collapsed."""
    cells: Cells = {}
    for task, arm in itertools.product(design.TASKS, design.ARMS):
        if own := [run for run in runs if (run.task, run.arm, run.split) == (task, arm, "test")]:
            rates = sorted({run.rate for run in own}, reverse=True)
            if not {*rates[:-1]} <= {run.rate for run in own if run.collapsed}:
                raise ValueError(f"{arm} has been run on {task} at a lower rate than one at which no run collapsed")
            counted = [run for run in own if run.rate == rates[0 if as_tuned else -1]]
            cells.setdefault(task, {})[arm] = sorted(counted, key=lambda run: run.seed)
    return cells


def panels_of(cells: Cells, runs: Sequence[Run]) -> Panels:
    """Each task, and then again at one rate if a collapse took the baseline below a rate that all arms were run at."""
    panels: Panels = {}
    for task, arms in cells.items():
        panels[TITLES[task]] = arms
        counted = [run for run in runs if (run.task, run.split) == (task, "test")]
        shared = set.intersection(*({run.rate for run in counted if run.arm == arm} for arm in arms))
        if higher := [rate for rate in shared if rate > arms[design.BASELINE][0].rate]:
            at_rate = [run for run in counted if run.rate == min(higher)]
            lost = {run.seed for run in at_rate if run.collapsed}
            panels[f"{TITLES[task]}, at one rate"] = cells_of([run for run in at_rate if run.seed not in lost])[task]
    return panels


def table(arms: dict[str, list[Run]]) -> str:
    baseline = arms[design.BASELINE]
    budget = statistics.fmean(run.tokens[-1] for run in baseline)
    lines = ["| Arm | Rate | Tokens | Accuracy | Less GRPO | Tokens to GRPO's accuracy |", "|---|---|---|---|---|---|"]
    for arm, runs in arms.items():
        collapsed = sum(run.collapsed for run in runs)
        cells = [
            LABELS[arm],
            f"{runs[0].rate:g}" + (f", where {collapsed} collapsed" if collapsed else ""),
            f"{statistics.fmean(run.tokens[-1] for run in runs) / budget:.2f}",
            _text(estimates.mean([run.accuracy for run in runs]), ".1f"),
            "" if runs is baseline else _text(estimates.mean(estimates.gains(runs, baseline)), "+.1f"),
            _text(estimates.share_of_tokens(runs, baseline), ".2f"),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def over_depths(cells: Cells) -> str:
    """The mean gain, by which the arm to confirm is chosen, and its change with depth."""
    lines = ["| Arm | Less GRPO, mean of the depths | At depth 8 less at depth 2 |", "|---|---|---|"]
    for arm in (arm for arm in design.ARMS if arm != design.BASELINE and all(arm in cells[t] for t in design.DEPTHS)):
        shallow, deep = (estimates.gains(cells[task][arm], cells[task][design.BASELINE]) for task in design.DEPTHS)
        mean, change = estimates.mean((shallow + deep) / 2), estimates.mean(deep - shallow)
        lines.append(f"| {LABELS[arm]} | {_text(mean, '+.1f')} | {_text(change, '+.1f')} |")
    return "\n".join(lines)


def plot(panels: Panels) -> Figure:
    """For each panel, the mean curves above and the gains below."""
    figure = Figure(figsize=(2.6 * len(panels) + 2, 5.2), layout="constrained")
    grid = figure.subplots(2, len(panels), sharey="row", squeeze=False, height_ratios=(3, 2))
    grid[1, 0].set_yticks(range(len(LABELS)), LABELS.values())
    grid[1, 0].set_ylim(len(LABELS) - 0.5, -0.5)
    grid[0, 0].set_ylabel("Sampled accuracy, %")
    for (title, arms), above, below in zip(panels.items(), *grid, strict=True):
        above.set(title=title, xlabel="Generated tokens, thousands")
        below.set_xlabel("Final accuracy less GRPO's")
        below.axvline(0, color="0.7", linewidth=1)
        for arm, runs in arms.items():
            place = list(LABELS).index(arm)
            colour = f"C{place - 1}" if place else "black"
            tokens, accuracies = estimates.curves(runs)
            above.plot(tokens.mean(0) / 1000, accuracies.mean(0), color=colour)
            gain = estimates.mean(estimates.gains(runs, arms[design.BASELINE]))
            below.errorbar(gain.value, place, xerr=gain.high - gain.value, fmt="o", color=colour, capsize=3)
    reach = max(np.abs(below.get_xlim()).max() for below in grid[1])
    for below in grid[1]:
        below.set_xlim(-reach, reach)
    return figure


def tables(cells: Cells, panels: Panels) -> str:
    parts = [f"**{title}**\n\n{table(arms)}" for title, arms in panels.items()]
    return "\n\n".join([*parts, over_depths(cells)] if design.DEPTHS.keys() <= cells.keys() else parts)


def _text(estimate: Estimate, form: str) -> str:
    value, low, high = ("never" if math.isinf(number) else format(number, form) for number in estimate)
    return value if low == "never" else f"{value} ({low} to {high})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=records.FILE, help="by default the study's own runs")
    parser.add_argument("--plot", type=Path, help="a .png or .pdf file to write")
    parser.add_argument("--as_tuned", action="store_true", help="keep each tuned rate, even where runs collapsed")
    args = parser.parse_args()
    runs = records.read(args.file)
    cells = cells_of(runs, as_tuned=args.as_tuned)
    if not cells or any(len(arms.get(design.BASELINE, ())) < 2 for arms in cells.values()):
        parser.error(f"each task needs two or more runs of {design.BASELINE}, which the other arms are set against")
    panels = panels_of(cells, runs)
    print(tables(cells, panels))
    if args.plot:
        plot(panels).savefig(args.plot, dpi=130)


if __name__ == "__main__":
    main()
