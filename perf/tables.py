"""Compares the sides' results, and lays them out in Markdown."""

import dataclasses
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from perf.cases import Case
from perf.timing import Result

Sides = Mapping[str, Result]


def median(result: Result) -> float:
    return statistics.median(result["seconds"])


def last_line(error: str) -> str:
    return error.strip().splitlines()[-1]


def faults(case: Case, sides: Sides) -> Iterator[str]:
    """Whatever makes the case's ratio meaningless."""
    ours = sides["ours"]
    tokens = [case.responses * case.prompt, case.branches * sum(case.lengths)]
    for side, result in sides.items():
        if "error" in result:
            yield f"{side} failed: {last_line(result['error'])}"
        elif result.get("tokens", tokens) != tokens:
            yield f"{side} had {result['tokens']} tokens of prompts and responses, not {tokens}"
        elif "check" in result and "check" in ours and not np.allclose(result["check"], ours["check"], 1e-4, 1e-4):
            yield f"{side} computed {result['check'][:4]}, and we {ours['check'][:4]}"


def ratio(case: Case, sides: Sides) -> float | None:
    """The fastest peer's median over ours."""
    if not case.peers or any(faults(case, sides)):
        return None
    return round(min(median(sides[peer]) for peer in case.peers) / median(sides["ours"]), 2)


def shares(ours: Result, machine: Result) -> dict[str, dict[str, float]]:
    """Each phase's useful work a second, over each limit that applies to it."""
    limits = {
        "matmul": ("flops", machine.get("flops_per_second")),
        "datasheet": ("flops", machine.get("datasheet_flops_per_second")),
        "bandwidth": ("bytes", machine.get("bytes_per_second")),
    }
    return {
        name: {"seconds": phase["seconds"]}
        | {key: phase[work] / phase["seconds"] / rate for key, (work, rate) in limits.items() if rate and work in phase}
        for name, phase in ours.get("phases", {}).items()
    }


def report(results: Mapping[Case, Sides], machine: Result) -> dict[str, Any]:
    """The same as the tables, for JSON."""
    return {
        "ratios": {case.name: ratio(case, sides) for case, sides in results.items()},
        "targets": {case.name: case.target for case in results},
        "shares": {case.name: shares(sides["ours"], machine) for case, sides in results.items()},
        "machine": machine,
        "faults": [f"{case.name}: {fault}" for case, sides in results.items() for fault in faults(case, sides)],
        "cases": {
            case.name: {"shape": dataclasses.asdict(case)} | {side: summary(result) for side, result in sides.items()}
            for case, sides in results.items()
        },
    }


def summary(result: Result) -> Result:
    if "seconds" not in result:
        return result
    spread = {"median": median(result), "min": min(result["seconds"]), "max": max(result["seconds"])}
    return spread | {key: value for key, value in result.items() if key != "check"}


def seconds(result: Result) -> str:
    """The median, and the fastest and slowest run."""
    if "error" in result:
        return "failed"
    runs = result["seconds"]
    return f"{median(result):.3g} ({f'{min(runs):.3g}-{max(runs):.3g}' if len(runs) > 1 else 'one run'})"


def markdown(results: Mapping[Case, Sides], machine: Result) -> str:
    speeds, phases = [], []
    for case, sides in results.items():
        found = ratio(case, sides)
        head = [f"`{case.name}`", f"**{found:.1f}x**" if found else "none", f"{case.target:g}x" if case.target else ""]
        for side, result in sides.items():
            costs = "" if "error" in result else f"{result['compile_seconds']:.0f} {result['peak_bytes'] / 1e9:.1f}"
            speeds.append([*head, side, seconds(result), *(costs.split() or ["", ""])])
            head = [""] * 3
        for name, share in shares(sides["ours"], machine).items():
            cells = [f"{share[key]:.0%}" if key in share else "" for key in ("matmul", "datasheet", "bandwidth")]
            cells[:2] = [f"{cells[0]} ({cells[1]} of the datasheet's)" if cells[1] else cells[0]]
            phases.append([f"`{case.name}`", name, f"{share['seconds']:.3g}", *cells])
    parts = [table(["Case", "Ratio", "Target", "Side", "Seconds", "Compiling, s", "Peak, GB"], speeds)]
    if phases and "error" not in machine:
        matmul, bandwidth = machine["flops_per_second"] / 1e9, machine["bytes_per_second"] / 1e9
        limits = [f"Of the matmul rate, {matmul:,.0f} GFLOP/s", f"Of the bandwidth, {bandwidth:,.0f} GB/s"]
        parts.append(table(["Case", "Phase", "Seconds", *limits], phases))
    return "\n\n".join(parts)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *(f"| {' | '.join(r)} |" for r in rows)])
