"""Prints the figures of docs/results.md for a finished run of the preset `smolvlm_rl`.

python tests/smolvlm_rl_result.py WORKDIR

It puts the test to the base model once more, to learn how sure it is of each answer.
"""

import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import cegrpo
from cegrpo.data.geometry3k_labels import QUESTIONS
from cegrpo.evaluation import stats
from cegrpo.types import Problem


def main(run: Path) -> None:
    experiment = cegrpo.Experiment(workdir=run)
    problems = experiment.problems("test")
    base, trained, blank = (outcomes(run, name) for name in ("base", "rl", "rl_blank"))
    responses = [tree.branches[0] for tree in experiment.sample(problems, 1, stage="base", temperature=0)]
    by_threshold = {}
    for kind in QUESTIONS:
        by_threshold |= at_the_best_threshold([own for own in responses if own.problem.metadata["kind"] == kind])
    rows = {
        "RL": {p.id: trained[p.id]["correct"] for p in problems},
        "Base": {p.id: base[p.id]["correct"] for p in problems},
        "Base, leniently": {p.id: lenient(base[p.id]["response"], p.answer) for p in problems},
        "Base, at its best threshold": by_threshold,
        "RL with blank images": {p.id: blank[p.id]["correct"] for p in problems},
    }
    print("| | Letters | Numbers | Accuracy | RL's gain |")
    for name, right in rows.items():
        by_kind = [[right[p.id] for p in problems if p.metadata["kind"] == kind] for kind in QUESTIONS]
        shares = " | ".join(f"{100 * sum(marks) / len(marks):.1f}" for marks in by_kind)
        gains = {id: rows["RL"][id] - right[id] for id in right}
        accuracy, gain = stats.rate(by_diagram(problems, right)), stats.difference(by_diagram(problems, gains))
        print(f"| {name} | {shares} | {interval(accuracy)} | {interval(gain)} |")
    print(f"The base model says yes or no to {sum(bool(verdicts(own.text)) for own in responses)} of {len(problems)}.")


def outcomes(run: Path, name: str) -> dict[str, dict]:
    return {row["id"]: row for row in map(json.loads, (run / "eval" / f"{name}.jsonl").read_text().splitlines())}


def verdicts(response: str) -> list[str]:
    return [word.title() for word in re.findall(r"\b(?:yes|no)\b", response, re.IGNORECASE)]


def lenient(response: str, answer: str) -> bool:
    """Wrong only if it says the wrong word and never the right one."""
    return answer in verdicts(response) or not verdicts(response)


def at_the_best_threshold(responses: Sequence[cegrpo.Response]) -> dict[str, bool]:
    """Which are right if the chance that it takes to say Yes is the one that suits these very questions best."""

    def chance_of_yes(response: cegrpo.Response) -> float:
        of_its_own = math.exp(response.logprobs[0])
        return of_its_own if verdicts(response.text)[:1] == ["Yes"] else 1 - of_its_own

    chances = {response.problem: chance_of_yes(response) for response in responses}
    tried = [{p.id: (chances[p] >= least) == (p.answer == "Yes") for p in chances} for least in chances.values()]
    return max(tried, key=lambda right: sum(right.values()))


def by_diagram(problems: Sequence[Problem], scores: Mapping[str, float]) -> list[stats.Tally]:
    return [(problem.metadata["diagram"], float(scores[problem.id]), 1) for problem in problems]


def interval(estimate: Mapping[str, float]) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * estimate[key] for key in ("value", "low", "high")))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
