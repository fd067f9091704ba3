"""What a playground diagram shows, known exactly, and how much of it a drawing has."""

import functools
import itertools
import re
from collections.abc import Mapping

import numpy as np

from cegrpo.playground import diagrams
from cegrpo.playground.puzzles import SPLITS, Puzzle, describe, puzzles_by_kind
from cegrpo.runtime.errors import DataError
from cegrpo.tasks.sandbox.drawing import Drawing, Point

# As shares of a drawing's extent: how far a name may stand from its point, and a line from where it should be.
NAME_REACH, LINE_REACH = 0.15, 0.02
_DECORATION = re.compile(r"[\s${}^°]|\\(?:circ|degree|mathrm|mathbf)")


def code(split: str, id: str) -> str:
    """The program that redraws a problem's diagram."""
    return "\n".join(diagrams.perception(_puzzle(split, id)))


def recall(split: str, id: str, drawing: Drawing) -> dict[str, float]:
    """A score for each fact of a problem's diagram, whatever the drawing's origin, scale and rotation.

    A point counts if it is named, and a line if it is drawn between its points. A value scores 1 if it stands nearer to
    its own angle or length than to any other that the figure may label, and 0.5 if it stands elsewhere.
    """
    puzzle = _puzzle(split, id)
    texts = [(_DECORATION.sub("", text), place) for text, place in drawing.texts]
    starts, ends = np.array(drawing.segments, complex).reshape(-1, 2).T
    corners = np.concatenate([starts, ends])
    extent = max(np.ptp(corners.real), np.ptp(corners.imag)) if len(corners) else 0.0
    points = {
        name: _on_the_lines(place, starts, ends, NAME_REACH * extent)
        for name, place in texts
        if name in puzzle.figure.points
    }
    scores = {f"point {name}": float(name in points) for name in puzzle.figure.points}
    for first, second in itertools.chain(*map(itertools.pairwise, puzzle.figure.paths)):
        named = first in points and second in points and points[first] != points[second] and len(starts) > 0
        along = np.linspace(points[first], points[second], 9) if named else ()
        drawn = named and all(abs(_nearest(point, starts, ends) - point) <= LINE_REACH * extent for point in along)
        scores[f"line {first}{second}"] = float(drawn)
    for name, value in puzzle.labels.items():
        owners = {_owner(puzzle, points, place) for text, place in texts if text == str(value)}
        owners -= {other for other in puzzle.labels if other != name and puzzle.labels[other] == value}
        scores[f"value of {describe(name)}"] = 1.0 if name in owners else 0.5 if owners else 0.0
    return scores


def _puzzle(split: str, id: str) -> Puzzle:
    if split not in SPLITS:
        raise DataError(f"playground:{split} has no diagrams, and so no code or facts of them")
    return _diagrams(split)[id.rpartition("-")[0]]


@functools.cache
def _diagrams(split: str) -> dict[str, Puzzle]:
    return {puzzle.diagram_id: puzzle for puzzle in itertools.chain(*puzzles_by_kind(split))}


def _nearest(point: Point, starts: np.ndarray, ends: np.ndarray) -> Point:
    """The nearest point on any segment."""
    feet = starts + ((point - starts) / (ends - starts)).real.clip(0, 1) * (ends - starts)
    return feet[np.abs(feet - point).argmin()]


def _on_the_lines(place: Point, starts: np.ndarray, ends: np.ndarray, reach: float) -> Point:
    """The point that a name at `place` stands for: a corner within reach, else a point of a line, else `place`."""
    if not len(starts):
        return place
    corners = np.concatenate([starts, ends])
    candidates = corners[np.abs(corners - place).argmin()], _nearest(place, starts, ends)
    return next((point for point in candidates if abs(point - place) <= reach), place)


def _owner(puzzle: Puzzle, points: Mapping[str, Point], place: Point) -> str | None:
    """What a value at `place` labels, once the drawing's points are laid over the figure's."""
    if len(set(points.values())) < 2:
        return None
    figure = puzzle.figure
    drawn = np.array([[point, 1] for point in points.values()])
    true = np.array([complex(*figure.points[name]) for name in points])
    laid = np.array([place, 1]) @ np.linalg.lstsq(drawn, true)[0]
    names = " ".join(figure.tasks).split()
    return min(names, key=lambda name: abs(complex(*diagrams.label_place(figure, name)) - laid))
