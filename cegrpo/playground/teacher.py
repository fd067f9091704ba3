"""Writes solutions to puzzles.

The teacher errs systematically: more often than not it confuses each of three theorems with another. Greedy decoding
would avoid a random slip, but it repeats a habit, which leaves RL something to correct.
"""

import numpy as np

from cegrpo.playground import diagrams
from cegrpo.playground.figures import THEOREMS
from cegrpo.playground.puzzles import Puzzle, Step
from cegrpo.tasks.geometry.trace import number_lines, render

MISTAKE_RATE = 0.7


def attempt(puzzle: Puzzle, rng: np.random.Generator, mistake_rate: float = MISTAKE_RATE) -> list[Step]:
    return puzzle.solve([theorem for theorem in THEOREMS if rng.random() < mistake_rate])


def trace(puzzle: Puzzle, steps: list[Step]) -> str:
    """A Code-CoT response."""
    events = [("reference", citation(puzzle)), construction(puzzle), *(("think", explain(step)) for step in steps)]
    return render(diagrams.perception(puzzle), f"Work towards {puzzle.target}.", events, str(steps[-1].value))


def explain(step: Step) -> str:
    return f"{step.theorem.name}: {step.target}={equation(step)}"


def equation(step: Step) -> str:
    formula = step.theorem.formula.format(*step.inputs)
    return formula if formula == str(step.value) else f"{formula}={step.value}"


def citation(puzzle: Puzzle) -> str:
    """The numbered lines that hold the labels which the solution uses."""
    used = tuple(f" {name}" for rule in puzzle.route for name in rule.inputs)
    return "\n".join(line for line in number_lines(diagrams.perception(puzzle)) if line.endswith(used))


def construction(puzzle: Puzzle) -> tuple[str, str]:
    """The kind and code of the solution's second action."""
    kind, code = puzzle.figure.construction or ("auxiliary", diagrams.polyline(puzzle.target, "r-"))
    return kind, code.format(**puzzle.labels)
