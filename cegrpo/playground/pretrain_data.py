"""What the base model learns from: captions, sums, plain solutions and numbered code. No lesson has a tag or a plan."""

import dataclasses
import functools
import itertools
import string
from collections.abc import Callable

import numpy as np

from cegrpo.playground import diagrams, teacher
from cegrpo.playground.figures import THEOREMS
from cegrpo.playground.puzzles import Puzzle, Step, is_easy, puzzles_by_kind
from cegrpo.tasks.geometry.trace import number_lines

Rng = np.random.Generator


@dataclasses.dataclass(frozen=True)
class Lesson:
    """A request, the puzzle whose diagram goes with it if any, and the reply."""

    request: str
    puzzle: Puzzle | None
    reply: str


def training_puzzle(rng: Rng) -> Puzzle:
    kinds = puzzles_by_kind(("sft", "rl")[rng.integers(2)])
    kind = kinds[rng.integers(len(kinds))]
    return kind[rng.integers(len(kind))]


def caption(rng: Rng) -> Lesson:
    puzzle = training_puzzle(rng)
    return Lesson("Read the labels.", puzzle, _labels(puzzle))


def sums(rng: Rng) -> Lesson:
    return Lesson("Do some sums.", None, "\n".join(rng.choice(_equations(), 8)))


def plain_solution(rng: Rng) -> Lesson:
    puzzle = training_puzzle(rng)
    return Lesson(puzzle.question, puzzle, "\n".join([_labels(puzzle), *_working(puzzle, rng)]))


def drawn_solution(rng: Rng) -> Lesson:
    puzzle = training_puzzle(rng)
    code = number_lines(diagrams.perception(puzzle))
    lines = [*code, "Given:", teacher.citation(puzzle), "Add:", teacher.construction(puzzle)[1], *_working(puzzle, rng)]
    return Lesson(f"{puzzle.question}\nDraw it first.", puzzle, "\n".join(lines))


def sketch(rng: Rng) -> Lesson:
    """Code for a random figure and copies of some lines, so that numbering and copying hold for any program."""
    names = sorted(rng.choice(list(string.ascii_uppercase), rng.integers(3, 8), replace=False).tolist())

    def some(count: int) -> str:
        return "".join(rng.choice(names, min(count, len(names)), replace=False))

    points = {name: (int(rng.integers(100)), int(rng.integers(100))) for name in names}
    paths = tuple(some(int(rng.integers(2, 5))) for _ in range(rng.integers(1, 5)))
    count = int(rng.integers(1, 6))
    labels = [diagrams.label_line(some(int(rng.integers(2, 4))), *rng.integers(100, size=3)) for _ in range(count)]
    code = number_lines(diagrams.program(points, paths, labels))
    return Lesson("Sketch a figure.", None, "\n".join([*code, "Given:", *code[-1 - count : -1][:2]]))


Mix = dict[Callable[[Rng], Lesson], float]


def draw_lesson(mix: Mix, rng: Rng) -> Lesson:
    return list(mix)[rng.choice(len(mix), p=list(mix.values()))](rng)


def _labels(puzzle: Puzzle) -> str:
    return "Given " + ", ".join(f"{name}={value}" for name, value in puzzle.labels.items())


def _working(puzzle: Puzzle, rng: Rng) -> list[str]:
    steps = teacher.attempt(puzzle, rng)
    return [*map(teacher.explain, steps), f"Answer: {steps[-1].value}"]


@functools.cache
def _equations() -> np.ndarray:
    steps = [
        Step("", theorem, inputs, int(theorem.compute(*inputs)))
        for theorem in THEOREMS
        if theorem.formula != "{}"
        for inputs in itertools.product(range(5, 180, 5), repeat=theorem.formula.count("{}"))
        if is_easy(theorem, inputs)
    ]
    return np.unique([teacher.equation(step) for step in steps])
