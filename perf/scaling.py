"""Plots our time and memory against the group's size, the trunk's length and the batch."""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from matplotlib.figure import Figure

from perf import cases, processes, tables
from perf.cases import Case, Job

AXES = {"branches": "Branches in a group, G", "prompt": "Tokens in a trunk, P", "groups": "Groups in a batch"}
# By what a row of the plot shows, its lines.
LINES = {
    "Seconds": ("sampling", "update"),
    "Peak resident GB": ("after sampling", "after the update"),
    "Cache MB": ("measured", "P + GS", "G(P + S)"),
}


def point(case: Case, folder: str) -> dict[str, float]:
    """One run of each phase, less compilation, in a new process."""
    jobs = [Job(dataclasses.replace(case, work=work), folder, repeats=0) for work in ("sample", "update")]
    sample, update = both = list(processes.results(sys.executable, "ours", jobs))
    if faults := [fault for result in both for fault in tables.faults(case, {"ours": result})]:
        raise SystemExit(f"{case}: {faults[0]}")
    megabytes = case.groups * sample["token_bytes"] / 1e6
    return {
        "sampling": tables.median(sample),
        "update": tables.median(update),
        "after sampling": sample["peak_bytes"] / 1e9,
        "after the update": update["peak_bytes"] / 1e9,
        "measured": sample["cached_tokens"] * sample["token_bytes"] / 1e6,
        "P + GS": megabytes * (case.prompt + case.branches * case.new),
        "G(P + S)": megabytes * case.branches * (case.prompt + case.new),
    }


def plot(series: dict[str, list[Case]], points: dict[Case, dict[str, float]], path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    grid = figure.subplots(len(LINES), len(AXES), sharex="col", sharey="row")
    for row, (unit, lines) in zip(grid, LINES.items(), strict=True):
        for panel, (axis, members) in zip(row, series.items(), strict=True):
            sizes = [getattr(case, axis) for case in members]
            for line in lines:
                panel.plot(sizes, [points[case][line] for case in members], "--" if "G" in line else "o-", label=line)
            panel.set(xticks=sizes, xlabel=AXES[axis], ylabel=unit)
            panel.label_outer()
        row[0].set_ylim(0)
        row[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factors", type=int, nargs="+", default=[3, 10], help="times the reference (default: 3 10)")
    parser.add_argument("--plot", type=Path, default=Path("scaling.png"))
    parser.add_argument("--tiny", action="store_true", help="try the same code on a tiny model")
    args = parser.parse_args()
    if min(args.factors) < 1 or not args.plot.parent.is_dir():
        parser.error("--factors must be 1 or more, and --plot in a folder that exists")
    base, factors = cases.tiny(cases.BRANCH) if args.tiny else cases.BRANCH, sorted({1, *args.factors})
    series = {axis: [dataclasses.replace(base, **{axis: getattr(base, axis) * f}) for f in factors] for axis in AXES}
    points = {}
    print(tables.table([*AXES.values(), *(f"{unit}: {line}" for unit in LINES for line in LINES[unit])], []))
    with tempfile.TemporaryDirectory() as folder:
        for case in dict.fromkeys(case for members in series.values() for case in members):
            points[case] = point(case, folder)
            cells = [*(str(getattr(case, axis)) for axis in AXES), *(f"{v:.2f}" for v in points[case].values())]
            print(f"| {' | '.join(cells)} |", flush=True)
    plot(series, points, args.plot)


if __name__ == "__main__":
    main()
