"""An evaluation, a comparison and a study of fidelity in Markdown, beside the paper's figures."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cegrpo.data.benchmarks import BENCHMARKS
from cegrpo.evaluation.judges import MAX_ROUNDS
from cegrpo.evaluation.summary import GAP
from cegrpo.report.markdown import escape, interval, percent, table

# Guo et al., arXiv 2608.30457: Qwen3-VL-8B, in per cent.
PAPER_MODELS = ("Base", "Code-CoT prompt", "SFT", "GRPO", "CE-GRPO")
PAPER = {
    "mathverse": (56.85, 47.49, 55.08, 61.85, 62.44),
    "visonlyqa_syn": (51.13, 40.21, 62.89, 64.19, 63.47),
    "visonlyqa_real": (63.73, 49.83, 70.85, 71.86, 74.24),
    "mathvista_gps": (83.19, 62.96, 81.48, 86.11, 86.57),
    "geometry3k": (64.52, 44.65, 53.31, 70.29, 67.40),
    "pgps9k": (59.60, 44.50, 52.10, 66.30, 66.90),
    "geoqa": (83.16, 63.26, 87.53, 86.60, 92.44),
    "geolaux": (77.27, 47.88, 84.24, 75.45, 90.61),
    "mm_math": (72.10, 42.57, 78.51, 70.88, 80.32),
}
_UNITS = "In per cent, with 95% intervals."
Figures = Mapping[str, Any]


def evaluation(report: Figures, most_listed: int | None = None) -> str:
    """`most_listed` cuts the list of unusable rows short, for a terminal."""
    results = {_title(name): result for name, result in report["benchmarks"].items()}
    return _page(
        [f"# {escape(report['folder'])}", _accuracies(results, report["mean"]), _UNITS],
        _notes(report),
        _samples(results),
        _versions(results),
        _judges(results),
        _beside_the_paper(report["benchmarks"]),
        _unusable(results, most_listed),
        ["## Settings", _settings(report)],
    )


def comparison(report: Figures) -> str:
    def row(name: str, result: Figures, *counts: int | None) -> list[Any]:
        sides = percent(result["first"]), percent(result["second"])
        return [name, *sides, interval(result["difference"], "+"), f"{result['p']:.2g}", *counts]

    rows = [
        row(_title(name), r, r["problems"], len(r["better"]), len(r["worse"]), r["unpaired"])
        for name, r in report["benchmarks"].items()
    ]
    rows += [row(f"Mean of {len(rows)}", report["mean"], *[None] * 4)] if len(rows) > 1 else []
    header = ["", "first", "second", "second - first", "p", "problems", "better", "worse", "unpaired"]
    settings = [["folder", report["first"], report["second"]]]
    settings += [[key, *map(_short, values)] for key, values in report["settings"].items()]
    left_out = escape(", ".join(map(_title, report["left_out"])))
    return _page(
        [table(["", "first", "second"], settings, left=3), table(header, rows)],
        [f"{_UNITS} They cover the choice of problems, and not the luck of a training run."],
        [f"Not in both, so left out: {left_out}."] if left_out else [],
    )


def fidelity(report: Figures, most_listed: int | None = None) -> str:
    results = {_title(name): result for name, result in report["benchmarks"].items()}
    rows = [
        [name, r["scored_by"], r["responses"], interval(r["rendered"]), interval(r["recall"]), r["unscored"]]
        for name, r in results.items()
    ]
    failures = [[name, reason, count] for name, r in results.items() for reason, count in r["failures"].items()]
    return _page(
        [f"# Code fidelity of {escape(report['folder'])}"],
        [table(["", "facts scored", "responses", "rendered", "fact recall", "unscored"], rows, left=2), _UNITS],
        _unfinished(report),
        ["The paper's recall, by its own judge and facts: Code-CoT prompt 55.21, SFT 70.16, CE-GRPO 80.43."],
        _listing("Failed renders", ["", "reason", "responses"], failures, most_listed, "fidelity.md"),
    )


def _accuracies(results: Mapping[str, Figures], mean: Figures | None) -> str:
    rows = [
        [
            *(name, r["graded"], interval(r["accuracy"]), interval(r["closed_only"])),
            *(percent(r["unclosed"]), percent(r["truncated"]), len(r["unusable"])),
        ]
        for name, r in results.items()
    ]
    if (count := sum(bool(r["accuracy"]) for r in results.values())) > 1:
        rows.append([f"Mean of {count}", None, interval(mean), None, None, None, None])
    return table(["", "rows", "accuracy", "closed only", "unclosed", "truncated", "unusable"], rows)


def _notes(report: Figures) -> Iterator[str]:
    for name, result in report["benchmarks"].items():
        if apart := result["proofs_apart"]:
            yield f"{escape(_title(name))} has {apart} more rows, which are proofs. Only judges can grade those."
    yield from _unfinished(report)


def _unfinished(report: Figures) -> Iterator[str]:
    if report["unfinished"]:
        yield f"Unfinished, so left out: {escape(', '.join(map(_title, report['unfinished'])))}."


def _samples(results: Mapping[str, Figures]) -> Iterator[str]:
    if ks := next(iter(results.values()))["pass_at"]:
        rows = [[name, *map(interval, result["pass_at"].values())] for name, result in results.items()]
        yield from ("## Samples", table(["", *(f"pass@{k}" for k in ks)], rows))


def _versions(results: Mapping[str, Figures]) -> Iterator[str]:
    for name, result in results.items():
        if rows := [[version, interval(accuracy)] for version, accuracy in result["versions"].items()]:
            rows += [[f"Gap: {GAP[0]} - {GAP[1]}", interval(result["gap"], "+")]] if result["gap"] else []
            yield from (f"## {escape(name)} by version", table(["", "accuracy"], rows))
            if result["gap"]:
                yield "The paper's gap falls from 30.07 to 14.09."


def _judges(results: Mapping[str, Figures]) -> Iterator[str]:
    rows = [
        [name, j["asked"], percent(j["agreed_at_once"]), j["undecided"], percent(j["agreed_with_rules"])]
        for name, result in results.items()
        if (j := result["judges"])
    ]
    if rows:
        yield from ("## Judges", table(["", "asked", "agreed at once", "undecided", "agreed with the rules"], rows))
        yield f"Where {MAX_ROUNDS} rounds left them undecided, the rules decide, and a proof is wrong."


def _beside_the_paper(results: Mapping[str, Figures]) -> Iterator[str]:
    ours = {name: 100 * r["accuracy"]["value"] for name, r in results.items() if name in PAPER and r["accuracy"]}
    if not ours:
        return
    figures = {_title(name): [value, *PAPER[name]] for name, value in ours.items()}
    if len(ours) > 1:
        figures[f"Mean of {len(ours)}"] = [sum(c) / len(ours) for c in zip(*figures.values(), strict=True)]
    rows = [[name, *(f"{value:.2f}" for value in values)] for name, values in figures.items()]
    yield from ("## Beside the paper", table(["", "this model", *(f"paper: {m}" for m in PAPER_MODELS)], rows))
    yield (
        "The paper's figures are for Qwen3-VL-8B, and were graded by two model judges whose prompts are not ours, so "
        "they are not directly comparable. Its SFT figures alone were sampled, and the others greedy."
    )
    notes = []
    for name in ours:
        benchmark, graded = BENCHMARKS[name], results[name]["graded"]
        count = (
            f"{graded:,} rows here, {benchmark.paper_rows:,} in the paper." if graded != benchmark.paper_rows else ""
        )
        if count or benchmark.caveat:
            notes.append(f"- {escape(f'{benchmark.title}: {count} {benchmark.caveat}')}")
    yield "\n".join(notes)


def _unusable(results: Mapping[str, Figures], most_listed: int | None) -> Iterator[str]:
    rows = [[name, row["id"], row["reason"]] for name, result in results.items() for row in result["unusable"]]
    return _listing("Unusable rows, which count as wrong", ["", "id", "reason"], rows, most_listed, "report.md")


def _listing(title: str, header: list[str], rows: list[list[Any]], most: int | None, file: str) -> Iterator[str]:
    if rows:
        yield from (f"## {title}", table(header, rows[:most], left=3))
        if len(rows[:most]) < len(rows):
            yield f"{file} lists all {len(rows)}."


def _settings(report: Figures) -> str:
    grader = report["grader"]
    rows = [[key, _short(value)] for key, value in report["settings"].items() if value is not None]
    rows += [["grader", " and ".join(grader["judges"]) or "rules"], ["tolerance", grader["tolerance"]]]
    rows += [[name, result["source"]] for name, result in report["benchmarks"].items()]
    return table(["", "value"], rows, left=2)


def _short(value: object) -> str:
    text = "none" if value in (None, "") else str(value)
    return text if len(text) <= 90 else f"{text[:50]} ... {text[-35:]}"


def _title(name: str) -> str:
    return BENCHMARKS[name].title if name in BENCHMARKS else name


def _page(*sections: Iterable[str]) -> str:
    return "\n\n".join(part for section in sections for part in section if part)
