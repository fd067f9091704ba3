"""Writes the code of a warm-up trace: the program that redraws a diagram, and the actions that build on it."""

import collections
import json
import re
from collections.abc import Iterable

from cegrpo.synthesis.geometry3k.diagram import SIZE, Diagram, Label, Quantity

_ANGLE_LABEL_OFFSET = 10


def perception(diagram: Diagram) -> list[str]:
    """The lines of a program that draws the diagram. Each label has its own, which is `label_line`."""
    names = ", ".join(diagram.points)
    lines = ["import matplotlib.pyplot as plt", f"{names} = {', '.join(map(_pair, diagram.points.values()))}"]
    lines += [_plot(walk, "k-") for walk in polylines(diagram.segments)]
    lines += [f"plt.gca().add_patch(plt.Circle({c.centre}, {c.radius}, fill=False))" for c in diagram.circles]
    lines.append(f'for n, p in zip("{"".join(diagram.points)}", [{names}]): plt.text(*p, n)')
    lines += [label_line(diagram, label) for label in diagram.labels]
    if diagram.circles:
        lines.append('plt.axis("equal")')
    return [*lines, 'plt.axis("off")']


def label_line(diagram: Diagram, label: Label) -> str:
    """The line that writes a label at its place, with a comment on what it measures."""
    place = _place(diagram, label.quantity)
    x, y = (min(max(round(value), 0), SIZE) for value in (place.real, place.imag))
    # A JSON string is a Python string too. Between two bare dollar signs, Matplotlib would typeset mathematics.
    literal = json.dumps(label.text.replace("$", r"\$"), ensure_ascii=False)
    return f"plt.text({x}, {y}, {literal})  # {label.quantity}"


def polylines(segments: Iterable[str]) -> list[str]:
    """A walk over each connected set of segments. It may go over one twice, which is shorter than a new line."""
    left = list(segments)
    neighbours = collections.defaultdict(list)
    for a, b in map(tuple, left):
        neighbours[a].append(b)
        neighbours[b].append(a)
    walks = []
    while left:
        # A walk with no repeats has to start where an odd number of segments meet.
        walk = min("".join(left), key=lambda name: (len(neighbours[name]) % 2 == 0, name))
        while path := _path_over_next(walk[-1], neighbours, left):
            left = [pair for pair in left if set(pair) != set(path[-2:])]
            walk += path[1:]
        walks.append(walk)
    return walks


def highlight(diagram: Diagram) -> str | None:
    """Auxiliary code that draws the target in red, or None without a target that has a shape."""
    if diagram.target is None:
        return None
    kind, points = diagram.target.kind, diagram.target.points
    if kind in ("area", "perimeter"):
        points += points[0]
    elif kind.startswith("arc"):  # An arc's measure is that of the angle between its radii.
        centres = [circle.centre for circle in diagram.circles if set(points) <= set(circle.through)]
        points = points[0] + centres[0] + points[-1] if centres else ""
    elif len(points) == 1:  # "Angle A" means something only where two segments end at A.
        arms = [pair.replace(points, "") for pair in diagram.segments if points in pair]
        points = arms[0] + points + arms[1] if len(arms) == 2 else ""
    return _plot(points, "r-") if points else None


def right_angle_frame(diagram: Diagram) -> str | None:
    """Coordinate code that lays the axes along a right angle, or None if none has both arms of known length."""
    lengths = _lengths(diagram)
    for label in diagram.labels:
        if label.is_right_angle:
            a, origin, b = tuple(label.quantity.points)
            if origin + a in lengths and origin + b in lengths:
                u, v = (diagram.points[name] - diagram.points[origin] for name in (a, b))
                if (v * u.conjugate()).imag < 0:  # The y axis is a quarter turn anticlockwise from the x axis.
                    a, b = b, a
                x, y = lengths[origin + a], lengths[origin + b]
                return f"set_frame({origin}, {a})\n{origin}, {a}, {b} = (0, 0), ({x}, 0), (0, {y})"
    return None


def plain_frame(diagram: Diagram) -> str:
    """Coordinate code that lays the x axis along a known length, or else just along a radius or a segment."""
    if lengths := _lengths(diagram):
        pair, length = next(iter(lengths.items()))
        return f"set_frame({pair[0]}, {pair[1]})\n{pair[0]}, {pair[1]} = (0, 0), ({length}, 0)"
    if diagram.circles:
        circle = diagram.circles[0]
        pair = circle.centre + circle.through[0]
    else:
        pair = next(iter(diagram.segments))
    return f"set_frame({pair[0]}, {pair[1]})\n{pair[0]} = (0, 0)"


def _pair(position: complex) -> str:
    return f"({position.real:.0f}, {position.imag:.0f})"


def _plot(points: str, style: str) -> str:
    return f'plt.plot(*zip({", ".join(points)}), "{style}")'


def _path_over_next(start: str, neighbours: dict[str, list[str]], left: list[str]) -> str | None:
    """The shortest path from `start` whose last step is a segment in `left`."""
    paths, seen = [start], {start}
    for path in paths:
        for name in neighbours[path[-1]]:
            if path[-1] + name in left or name + path[-1] in left:
                return path + name
            if name not in seen:
                seen.add(name)
                paths.append(path + name)
    return None


def _lengths(diagram: Diagram) -> dict[str, str]:
    """The lengths that are plain numbers, under both "AB" and "BA"."""
    return {
        points: label.text
        for label in diagram.labels
        if label.quantity.kind == "length" and re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?", label.text)
        for points in (label.quantity.points, label.quantity.points[::-1])
    }


def _unit(vector: complex) -> complex:
    return vector / abs(vector) if vector else 0


def _place(diagram: Diagram, quantity: Quantity) -> complex:
    points = [diagram.points[name] for name in quantity.points]
    middle = sum(points) / len(points)
    if quantity.kind == "angle" and len(points) == 3:
        a, vertex, b = points
        return vertex + _ANGLE_LABEL_OFFSET * _unit(_unit(a - vertex) + _unit(b - vertex))
    if quantity.kind.startswith("arc"):
        if len(points) == 3:
            return points[1]
        for circle in diagram.circles:
            if set(quantity.points) <= set(circle.through):
                centre = diagram.points[circle.centre]
                return centre + circle.radius * _unit(middle - centre)
    return middle
