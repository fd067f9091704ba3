"""Where a trace first goes wrong, which on the playground can be known."""

import re
from collections.abc import Mapping
from typing import Literal

from cegrpo.playground import teacher
from cegrpo.playground.figures import THEOREMS
from cegrpo.playground.puzzles import Puzzle, named, values_of
from cegrpo.tasks.geometry.trace import number_lines, parse
from cegrpo.tasks.tags import Event

# The index of the first wrong event; or that the fault lies before all events, or after them; or None, for no fault.
Fault = int | Literal["perception", "answer"] | None

_LABEL = re.compile(r'"(\d+)°?"\)\s*# (?:angle )?([A-Z]+)$')
_CLAIM = re.compile(r"[^:=]*: ([A-Z]+)=(.+)")
_MARK = re.compile(r'plt\.plot\(\*zip\(([A-Z](?:, [A-Z])+)\), "r-"\)')
_NUMBER = r"(\d{1,9})"
_FORMULAS = {re.compile(re.escape(t.formula).replace(r"\{\}", _NUMBER)): t.compute for t in THEOREMS}


def first_fault(id: str, response: str) -> Fault:
    """Of a valid response to the playground's problem `id`.

    The perception is wrong if it lacks or misreads a label that the solution needs. An event is wrong unless it can be
    checked and is true, however it was come by, and whether or not it helps.
    """
    puzzle, trace = named(id), parse(response)
    read = {_either_way(match[2]): match[1] for line in trace.perception if (match := _LABEL.search(line))}
    needed = {name for rule in puzzle.route for name in rule.inputs} & puzzle.labels.keys()
    if any(read.get(_either_way(name)) != str(puzzle.labels[name]) for name in needed):
        return "perception"
    values = {_either_way(name): value for name, value in values_of(puzzle).items()}
    for index, event in enumerate(trace.events):
        holds = _is_true(event.body, values) if event.kind == "think" else _is_sound(event, puzzle, trace.perception)
        if not holds:
            return index
    return None if trace.answer == str(puzzle.solve()[-1].value) else "answer"


def _is_true(thought: str, values: Mapping[str, int]) -> bool:
    """Whether each side of its equation has the value of what it names."""
    if not (claim := _CLAIM.fullmatch(thought)) or (name := _either_way(claim[1])) not in values:
        return False
    return all(_value(side) == values[name] for side in claim[2].replace(" ", "").split("="))


def _value(expression: str) -> float | None:
    for formula, compute in _FORMULAS.items():
        if match := formula.fullmatch(expression):
            return compute(*map(int, match.groups()))
    return None


def _is_sound(action: Event, puzzle: Puzzle, perception: tuple[str, ...]) -> bool:
    """A reference copies its lines. Another action is the teacher's construction, or marks points that exist."""
    if action.kind == "reference":
        return {line.strip() for line in action.body.split("\n")} <= {*number_lines(perception)}
    mark = _MARK.fullmatch(action.body) if action.kind == "auxiliary" else None
    marks_points = mark is not None and {*mark[1].split(", ")} <= puzzle.figure.points.keys()
    return marks_points or (action.kind, action.body) == teacher.construction(puzzle)


def _either_way(name: str) -> str:
    return min(name, name[::-1])
