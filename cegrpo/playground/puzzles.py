"""Every puzzle that the figures allow, its solution, and its split."""

import dataclasses
import functools
import itertools
import re
import zlib
from collections.abc import Collection, Iterator

import numpy as np

from cegrpo.playground.figures import FIGURES, Figure, Rule, Theorem

SPLITS = ("sft",) * 7 + ("rl",) * 7 + ("validation",) * 2 + ("test",) * 4


@dataclasses.dataclass(frozen=True)
class Step:
    target: str
    theorem: Theorem
    inputs: tuple[int, ...]
    value: int


@dataclasses.dataclass(frozen=True, eq=False)
class Puzzle:
    """A figure, the values that its diagram shows, and the rules that lead from them to what is asked."""

    figure: Figure
    labels: dict[str, int]
    route: tuple[Rule, ...]

    @property
    def target(self) -> str:
        return self.route[-1].target

    @property
    def diagram_id(self) -> str:
        return "-".join([self.figure.name, *(f"{name}{value}" for name, value in self.labels.items())])

    @property
    def id(self) -> str:
        return f"{self.diagram_id}-{self.target}"

    @property
    def split(self) -> str:
        """Follows from the diagram alone, so no two splits share even that."""
        return SPLITS[zlib.crc32(self.diagram_id.encode()) % len(SPLITS)]

    @property
    def question(self) -> str:
        return f"{self.figure.facts} Find {describe(self.target)}.".lstrip()

    def solve(self, mistakes: Collection[Theorem] = ()) -> list[Step]:
        """The steps of the route, with each theorem in `mistakes` replaced by the one it is mistaken for."""
        values, steps = dict(self.labels), []
        for rule in self.route:
            theorem = rule.theorem
            if theorem in mistakes and theorem.mistaken_for:
                theorem = theorem.mistaken_for
            inputs = tuple(values[name] for name in rule.inputs)
            value = int(theorem.compute(*inputs))
            values[rule.target] = abs(value) if mistakes else value  # Who errs still writes no negative angle.
            steps.append(Step(rule.target, theorem, inputs, values[rule.target]))
        return steps


def named(id: str) -> Puzzle:
    """The puzzle with that `id`."""
    figure = {figure.name: figure for figure in FIGURES}[id.partition("-")[0]]
    labels = {name: int(value) for name, value in re.findall(r"([A-Z]+)(\d+)", id)}
    return Puzzle(figure, labels, _routes(figure, [*labels])[id.rpartition("-")[2]])


def values_of(puzzle: Puzzle) -> dict[str, int]:
    """Every angle or length that is labelled, or follows from those that are."""
    routes = filter(None, _routes(puzzle.figure, [*puzzle.labels]).values())
    steps = [dataclasses.replace(puzzle, route=route).solve()[-1] for route in routes]
    return puzzle.labels | {step.target: step.value for step in steps}


def describe(name: str) -> str:
    return f"angle {name}" if len(name) == 3 else name


def is_easy(theorem: Theorem, inputs: tuple[int, ...]) -> bool:
    """Whether a step stays within the small tables of arithmetic that a tiny model can learn."""
    value = theorem.compute(*inputs)
    return 0 < value < 180 and value % 5 == 0 and (len(inputs) == 1 or not any(number % 10 for number in inputs))


@functools.cache
def puzzles_by_kind(split: str) -> list[list[Puzzle]]:
    """A split's puzzles, with a list for each choice of figure, labels and target."""
    kinds = [
        [puzzle for puzzle in _puzzles(figure, labelled.split(), target) if puzzle.split == split]
        for figure in FIGURES
        for labelled, targets in figure.tasks.items()
        for target in targets.split()
    ]
    return [kind for kind in kinds if kind]


def _puzzles(figure: Figure, labelled: list[str], target: str) -> Iterator[Puzzle]:
    routes = _routes(figure, labelled)
    for values in itertools.product(*(_choices(figure, name) for name in labelled)):
        labels = dict(zip(labelled, values, strict=True))
        exists = all(0 < Puzzle(figure, labels, route).solve()[-1].value < 180 for route in routes.values() if route)
        puzzle = Puzzle(figure, labels, routes[target])
        if (exists or len(target) == 2) and all(is_easy(step.theorem, step.inputs) for step in puzzle.solve()):
            yield puzzle


def _routes(figure: Figure, labelled: list[str]) -> dict[str, tuple[Rule, ...]]:
    """A short route from the labelled values to each value that follows from them."""
    routes: dict[str, tuple[Rule, ...]] = dict.fromkeys(labelled, ())
    while True:
        ready = []
        for rule in figure.rules:
            if rule.target not in routes and all(name in routes for name in rule.inputs):
                earlier = [step for name in rule.inputs for step in routes[name]]
                ready.append(tuple(dict.fromkeys([*earlier, rule])))
        if not ready:
            return routes
        shortest = min(ready, key=len)
        routes[shortest[-1].target] = shortest


def _choices(figure: Figure, name: str) -> range:
    if len(name) == 2:
        return range(10, 70, 10)
    first, vertex, last = (np.array(figure.points[point]) for point in name)
    return range(10, 90, 10) if (first - vertex) @ (last - vertex) > 0 else range(100, 180, 10)
