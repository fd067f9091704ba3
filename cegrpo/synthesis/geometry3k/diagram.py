"""A Geometry3K annotation as a diagram: points, segments, circles, labels, and what is asked."""

import cmath
import dataclasses
import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from cegrpo.runtime.errors import DataError
from cegrpo.synthesis.geometry3k.logic_forms import Form, parse_form

SIZE = 99
# The published positions are rough. A point further than this from its own line or circle is misplaced.
TOLERANCE = 10.0
_DEGREES_TOLERANCE = 25.0


@dataclasses.dataclass(frozen=True)
class Quantity:
    """Something that can be measured. `kind` is "length", "angle", "arc", "area" and so on; `points` is like "ABC"."""

    kind: str
    points: str

    def __str__(self) -> str:
        if self.kind == "length":
            return self.points
        return f"{self.kind} {self.points}" if self.kind in ("angle", "arc") else f"{self.kind} of {self.points}"


@dataclasses.dataclass(frozen=True)
class Label:
    """What the diagram says about a quantity: `text` is written at it, and `fact` is the same as a statement."""

    quantity: Quantity
    text: str
    fact: str

    @property
    def is_right_angle(self) -> bool:
        return self.text == "90°" and self.quantity.kind == "angle" and len(self.quantity.points) == 3


@dataclasses.dataclass(frozen=True)
class Circle:
    centre: str
    radius: int
    through: str


@dataclasses.dataclass(frozen=True)
class Diagram:
    """Everything fits in 0..SIZE with y upwards. A point is a letter, and its position a complex number, x + yj.

    Attributes:
        segments: Each maps its two ends to all the points on it. None is part of another.
        goal: What the question asks for, or None where the annotation's form has no short wording.
        target: The quantity that is asked for, or else one whose label holds the unknown.
    """

    points: Mapping[str, complex]
    segments: Mapping[str, frozenset[str]]
    circles: tuple[Circle, ...]
    labels: tuple[Label, ...]
    goal: str | None
    target: Quantity | None


def from_annotation(annotation: Mapping[str, Any]) -> Diagram:
    """The diagram of a `logic_form.json`, or a DataError where it is incomplete or contradicts itself."""
    positions = _positions(annotation.get("point_positions"))
    forms = [parse_form(text) for text in _strings(annotation, "diagram_logic_form")]
    ends = [_placed(line, positions) for line in _strings(annotation, "line_instances")]
    if any(len(line) != 2 for line in ends):
        raise DataError("a line does not have two ends")
    # A point with no position can be left out, as long as nothing is drawn to it or measured from it.
    on_line = [
        "".join(form.leaves)
        for form in forms
        if form.head == "PointLiesOnLine" and len(form.leaves) == 3 and set(form.leaves) <= positions.keys()
    ]
    rings = _rings(forms, _strings(annotation, "circle_instances"), positions)
    labels = _labels(forms, positions)
    if not ends and not rings:
        raise DataError("no lines or circles")

    points = _fit(positions, rings)
    circles = tuple(Circle(centre, round(_radius(centre, through, points)), through) for centre, through in rings)
    _check_places(points, on_line, circles, labels)
    asked = [parse_form(text) for text in _strings(annotation, "dissolved_text_logic_form")]
    goal, target = _goal(asked, labels, points)
    return Diagram(points, _segments(ends, on_line, points), circles, labels, goal, target)


def distance(point: complex, start: complex, end: complex) -> float:
    """From a point to the segment between two others."""
    along = ((point - start) / (end - start)).real if end != start else 0.0
    return abs(point - (start + min(max(along, 0.0), 1.0) * (end - start)))


def _strings(annotation: Mapping[str, Any], key: str) -> list[str]:
    values = annotation.get(key) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise DataError(f"{key} is not a list of strings")
    return [value.strip() for value in values if value.strip()]


def _positions(raw: Any) -> dict[str, complex]:
    """Those of the points named by one capital letter, which can be a variable too. Images have y downwards."""
    try:
        positions = {name: complex(x, -y) for name, (x, y) in sorted(raw.items()) if re.fullmatch("[A-Z]", name)}
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise DataError("point_positions does not map names to [x, y]") from None
    if not all(abs(z.real) < 1e9 and abs(z.imag) < 1e9 for z in positions.values()):
        raise DataError("point_positions is out of range")
    return positions


def _placed(names: Iterable[str], positions: Mapping[str, complex]) -> str:
    names = list(names)
    for name in names:
        if name not in positions:
            cause = "point without a position" if re.fullmatch("[A-Z]", name) else "point not named by one capital"
            raise DataError(f"{cause}: {name} in {''.join(names)}")
    return "".join(names)


def _rings(forms: Sequence[Form], centres: Sequence[str], positions: Mapping[str, complex]) -> list[tuple[str, str]]:
    """Each circle's centre and the points on it. Circles with one centre differ in the name of their radius."""
    members: dict[tuple[str, ...], str] = {}
    for form in forms:
        if form.head == "PointLiesOnCircle" and len(form.leaves) >= 2 and form.leaves[0] in positions:
            point = _placed(form.leaves[:2], positions)[0]
            members[form.leaves[1:]] = members.get(form.leaves[1:], "") + point
    rings = [(circle[0], through) for circle, through in members.items()]
    for centre in centres:
        if centre not in dict(rings):
            raise DataError(f"circle without a point on it: {centre}")
    return rings


def _radius(centre: str, through: str, points: Mapping[str, complex]) -> float:
    return statistics.median(abs(points[name] - points[centre]) for name in through)


def _fit(positions: Mapping[str, complex], rings: Sequence[tuple[str, str]]) -> dict[str, complex]:
    extremes = list(positions.values())
    for centre, through in rings:
        extremes += [positions[centre] + corner * _radius(centre, through, positions) for corner in (1 + 1j, -1 - 1j)]
    corner = complex(min(z.real for z in extremes), min(z.imag for z in extremes))
    extent = max(max((z - corner).real, (z - corner).imag) for z in extremes)
    if extent == 0:
        raise DataError("misplaced point: all are at one position")
    scaled = {name: (z - corner) / extent * SIZE for name, z in positions.items()}
    return {name: complex(round(z.real), round(z.imag)) for name, z in scaled.items()}


def _check_places(
    points: Mapping[str, complex], on_line: Sequence[str], circles: Sequence[Circle], labels: Sequence[Label]
) -> None:
    for point, start, end in map(tuple, on_line):
        if distance(points[point], points[start], points[end]) > TOLERANCE:
            raise DataError(f"misplaced point: {point} is far from line {start}{end}")
    for circle in circles:
        for point in circle.through:
            if abs(abs(points[point] - points[circle.centre]) - circle.radius) > TOLERANCE:
                raise DataError(f"misplaced point: {point} is far from circle {circle.centre}")
    for label in labels:
        if label.is_right_angle:
            a, vertex, b = (points[name] for name in label.quantity.points)
            drawn = abs(math.degrees(cmath.phase((a - vertex) * (b - vertex).conjugate())))
            if abs(drawn - 90) > _DEGREES_TOLERANCE:
                raise DataError(f"misplaced point: right {label.quantity} is drawn at {drawn:.0f}°")


def _segments(ends: Sequence[str], on_line: Sequence[str], points: Mapping[str, complex]) -> dict[str, frozenset[str]]:
    """The annotation lists every piece of a line as well as the whole, and the whole is enough."""
    segments: dict[str, frozenset[str]] = {}
    pairs = {"".join(sorted(pair)) for pair in ends if pair[0] != pair[1]}
    for pair in sorted(pairs, key=lambda pair: (-abs(points[pair[0]] - points[pair[1]]), pair)):
        if not any(set(pair) <= members for members in segments.values()):
            stated = {names[0] for names in on_line if set(names[1:]) == set(pair)}
            touching = {name for name, z in points.items() if distance(z, points[pair[0]], points[pair[1]]) <= 1.5}
            segments[pair] = frozenset(stated | touching)
    return dict(sorted(segments.items()))


def _quantity(form: Form) -> Quantity | None:
    if len(form.args) != 1 or not all(re.fullmatch("[A-Z]", leaf) for leaf in form.leaves):
        return None
    points = "".join(form.leaves)
    match form.head, form.args[0].head, len(points):
        case "LengthOf", "Line", 2:
            return Quantity("length", points)
        case "MeasureOf", "Angle", 1 | 3:
            return Quantity("angle", points)
        case "MeasureOf", "Arc", 2 | 3:
            return Quantity("arc", points)
        case "LengthOf", "Arc", 2 | 3:
            return Quantity("arc length", points)
        case "AreaOf" | "PerimeterOf", shape, count if count >= 3:
            inner_shape = form.args[0].args[0].head
            if "Sector" not in (shape, inner_shape):
                return Quantity(form.head.removesuffix("Of").lower(), points)
    return None


def _name(form: Form) -> str | None:
    """The 3 of `MeasureOf(angle 3)` or `MeasureOf(Angle(3))`, or the h of `LengthOf(h)`."""
    if form.head in ("MeasureOf", "LengthOf") and len(form.leaves) == 1:
        return form.leaves[0].removeprefix("angle ")
    return None


def _labels(forms: Sequence[Form], positions: Mapping[str, complex]) -> tuple[Label, ...]:
    labels = [_label(form, positions) for form in forms if form.head not in ("PointLiesOnLine", "PointLiesOnCircle")]
    for label in labels:
        _placed(label.quantity.points, positions)
        if re.search("</?[a-z]", label.fact):
            raise DataError(f"label looks like a tag: {label.text}")
    return tuple(dict.fromkeys(labels))


def _label(form: Form, positions: Mapping[str, complex]) -> Label:
    match form:
        case Form("Equals", (left, right)) if quantity := _quantity(left):
            if other := _quantity(right):
                return Label(quantity, f"= {other}", f"{quantity} = {other}")
            if name := _name(right):
                return Label(quantity, name, f"{quantity} = {'angle ' if quantity.kind == 'angle' else ''}{name}")
            if not right.args:
                text = right.head
                if quantity.kind in ("angle", "arc"):
                    text = f"{text}°" if re.fullmatch(r"[\w.]+", text) else f"({text})°"
                return Label(quantity, text, f"{quantity} = {text}")
        case Form("Perpendicular" | "Parallel", (Form("Line", (_, _)) as first, Form("Line", (_, _)) as second)):
            one, two = _placed(first.leaves, positions), _placed(second.leaves, positions)
            if form.head == "Perpendicular" and len({*one}) == len({*two}) == 2 and len({*one, *two}) == 3:
                [vertex] = {*one} & {*two}
                angle = Quantity("angle", one.replace(vertex, "") + vertex + two.replace(vertex, ""))
                return Label(angle, "90°", f"{angle} = 90°")
            text = f"{form.head.lower()} to {two}"
            return Label(Quantity("length", one), text, f"{one} is {text}")
        case Form("Tangent", (Form("Line", (_, _)) as line, Form("Circle", (centre, *_)))):
            ends, text = _placed(line.leaves, positions), f"tangent to circle {centre.head}"
            return Label(Quantity("length", ends), text, f"{ends} is {text}")
    raise DataError(f"unknown logic form: {form.head[:40]} of {', '.join(form.leaves)[:40]}")


def _goal(
    forms: Sequence[Form], labels: Sequence[Label], points: Mapping[str, complex]
) -> tuple[str | None, Quantity | None]:
    asked = next((form.args[0] for form in forms if form.head == "Find" and form.args), Form(""))
    if quantity := _quantity(asked):
        return str(quantity), quantity if set(quantity.points) <= points.keys() else None
    if (number := _name(asked)) and number.isdigit():
        goal = f"angle {number}"
        return goal, next((label.quantity for label in labels if label.fact.endswith(f"= {goal}")), None)
    if re.fullmatch("[a-z]", asked.head):
        unknown = re.compile(rf"(?<![a-z]){asked.head}(?![a-z])")
        return asked.head, next((label.quantity for label in labels if unknown.search(label.text)), None)
    return None, None
