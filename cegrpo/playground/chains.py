"""Chains of sums, a text task with a dial for the number of events that can go wrong.

A problem gives a digit and terms to add to it, of which only the last digit is kept. A trace is a preamble, which
rarely matters, and then a step for each term:

    start 3 a+5 b+8

    1: draw arc
    ...
    12: draw line
    start 3
    <step>a+5 gives 8</step>
    <step>b+8 makes 6</step>
    <answer>6</answer>

The teacher has its own chance of overshooting each of the hundred sums by 1. The chances are set for each depth so that
40% of its traces are right. Splits are separate draws, so a short chain may be in several: what is learnt is the sums.
"""

import functools
import string

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq
from scipy.special import expit

from cegrpo.runtime.errors import DataError
from cegrpo.tasks.task import Task
from cegrpo.types import Problem

MOST_STEPS = 16
SPLITS = {"sft": 32768, "rl": 4096, "validation": 512, "test": 1024}  # With their sizes.
ACCURACY = 0.4
MISREAD = 0.04  # The chance that the preamble gets the start wrong.
PREAMBLE_LINES = 12
# A choice among these changes nothing, as much of a real response does not.
SHAPES = ("arc", "line", "point", "ray")
VERBS = ("gives", "makes")

TASK = Task(tags=("step",), grade=lambda answer, problem: answer == problem.answer)


def problems(name: str, count: int | None = None) -> list[Problem]:
    """The first `count` of a split, which is named with its depth, as in "8-sft"."""
    steps, _, split = name.partition("-")
    depth = depth_of(steps)
    if split not in SPLITS:
        raise DataError(
            f"The splits of chains are {', '.join(SPLITS)}, as in playground:chains8-test, and not {split!r}"
        )
    rng = np.random.default_rng((depth, list(SPLITS).index(split)))
    return [_problem(f"{name}-{n}", depth, split == "sft", rng) for n in range(SPLITS[split])[:count]]


def depth_of(steps: str) -> int:
    if steps not in map(str, range(1, MOST_STEPS + 1)):
        raise DataError(f"A chain has 1 to {MOST_STEPS} steps, and not {steps!r}")
    return int(steps)


@functools.cache
def slips(steps: int) -> Float[np.ndarray, "10 10"]:
    """The chance that the teacher overshoots, by the digit so far and the term. A few sums have most of the slips."""
    logits = np.random.default_rng(0).normal(0, 1.5, (10, 10))

    def excess_accuracy(shift: float) -> float:
        return (1 - MISREAD) * (1 - expit(logits + shift).mean()) ** steps - ACCURACY

    return expit(logits + brentq(excess_accuracy, -20, 20))


def _problem(id: str, steps: int, with_trace: bool, rng: np.random.Generator) -> Problem:
    start, *digits = rng.integers(10, size=1 + steps).tolist()
    terms = dict(zip(string.ascii_lowercase, digits, strict=False))
    return Problem(
        id=id,
        image=None,
        question=" ".join([f"start {start}", *(f"{label}+{term}" for label, term in terms.items())]),
        answer=str((start + sum(digits)) % 10),
        trace=_trace(start, terms, rng) if with_trace else None,
    )


def _trace(start: int, terms: dict[str, int], rng: np.random.Generator) -> str:
    shapes = rng.integers(len(SHAPES), size=PREAMBLE_LINES)
    lines = [f"{number}: draw {SHAPES[shape]}" for number, shape in enumerate(shapes, 1)]
    digit = (start + int(rng.random() < MISREAD)) % 10
    lines.append(f"start {digit}")
    for label, term in terms.items():
        digit = (digit + term + int(rng.random() < slips(len(terms))[digit, term])) % 10
        lines.append(f"<step>{label}+{term} {VERBS[rng.integers(len(VERBS))]} {digit}</step>")
    return "\n".join([*lines, f"<answer>{digit}</answer>"])
