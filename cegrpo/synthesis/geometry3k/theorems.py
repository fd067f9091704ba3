"""The theorem sequences of FormalGeo7K (Zhang et al., 2023), for the problems it took from Geometry3K."""

import collections
import dataclasses
import itertools
import re
from pathlib import Path

from cegrpo.data import readers
from cegrpo.runtime.errors import DataError
from cegrpo.synthesis.geometry3k.diagram import TOLERANCE, Diagram, distance
from cegrpo.synthesis.geometry3k.logic_forms import Form, parse_form

_KINDS = {"LengthOfLine": "length", "MeasureOfAngle": "angle"}


@dataclasses.dataclass(frozen=True)
class Solution:
    """The theorems applied, in order, with the figure and the facts that they were applied to."""

    construction: tuple[Form, ...]
    facts: tuple[Form, ...]
    steps: tuple[Form, ...]


def read_solutions(path: Path) -> dict[str, Solution]:
    """By Geometry3K id, from JSON Lines of FormalGeo7K records. A DataError for a bad line, or if none is linked."""
    solutions = {}
    for entry in readers.entries(path):
        place, record = entry.name, entry.record
        if isinstance(record, DataError):
            raise DataError(f"{path}, {place}: {record}")
        if link := re.fullmatch(r"geometry3k-(\d+)", str(record.get("source")), re.IGNORECASE):
            forms = {}
            for key in ("construction_cdl", "text_cdl", "image_cdl", "theorem_seqs"):
                texts = record.get(key)
                if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
                    raise DataError(f"{path}, {place}: {key} is not a list of strings")
                forms[key] = tuple(map(parse_form, texts))
            facts = forms["text_cdl"] + forms["image_cdl"]
            solutions[link[1]] = Solution(forms["construction_cdl"], facts, forms["theorem_seqs"])
    if not solutions:
        raise DataError(f'{path} has no FormalGeo7K record with a source like "Geometry3k-12"')
    return solutions


def disagreement(solution: Solution, diagram: Diagram) -> str | None:
    """Why the steps cannot be told about this diagram, or None. FormalGeo7K often adds points or renames them."""
    if not solution.steps:
        return "no steps"
    if not all(re.fullmatch(r"\w+", step.head) and _objects(step) for step in solution.steps):
        return "a step is not a theorem applied to points"
    named = [leaf for form in solution.construction for leaf in form.leaves]
    named += [name for step in solution.steps for name in _objects(step)]
    if not set(re.findall("[A-Z]", "".join(named))) <= diagram.points.keys():
        return "names differ"
    if not all(_is_drawn(form, diagram) for form in solution.construction):
        return "topology differs"
    if not _labels_agree(solution, diagram):
        return "labels differ"
    return None


def thoughts(solution: Solution) -> list[str]:
    """A sentence for each run of steps with one theorem. The data holds no intermediate values, so neither do these."""
    sentences = []
    for theorem, steps in itertools.groupby(solution.steps, key=lambda step: step.head):
        name = (
            theorem.replace("_property", "").replace("_judgment_", " by ").removesuffix("_judgment").replace("_", " ")
        )
        uses = dict.fromkeys(", ".join(_objects(step)) for step in steps)
        sentences.append(f"{name.capitalize()}: {' and '.join(uses)}.")
    return sentences


def _objects(step: Form) -> list[str]:
    """A step's arguments without the number of the theorem's case, or nothing if any is not made of points."""
    objects = [leaf for leaf in step.leaves if not leaf.isdigit()]
    return objects if step.args and all(re.fullmatch("[A-Z]+", name) for name in objects) else []


def _is_drawn(form: Form, diagram: Diagram) -> bool:
    parts = re.findall("[A-Z]+", " ".join(form.leaves))
    if form.head == "Collinear":  # The points come in their order along the line.
        points = [diagram.points[name] for name in "".join(parts)]
        return all(distance(b, a, c) <= TOLERANCE / 2 for a, b, c in itertools.combinations(points, 3))
    if form.head == "Cocircular":
        return _on_circle("".join(parts), diagram)
    # A shape's sides are segments, "AB", and arcs, "OAB".
    return all(
        _on_circle(side, diagram) if len(side) > 2 else any(set(side) <= on for on in diagram.segments.values())
        for side in parts
    )


def _on_circle(names: str, diagram: Diagram) -> bool:
    return any(names[:1] == circle.centre and set(names[1:]) <= set(circle.through) for circle in diagram.circles)


def _labels_agree(solution: Solution, diagram: Diagram) -> bool:
    """Whether each value that both give is at the same place. Topology misses a triangle with its names turned."""
    ours, theirs = collections.defaultdict(set), collections.defaultdict(set)
    for label in diagram.labels:
        ours[label.quantity.kind, _bare(label.text)].add(_site(label.quantity.points))
    for fact in solution.facts:
        match fact:
            case Form("Equal", (Form(measure, (Form(points),)), Form(value, ()))) if measure in _KINDS:
                theirs[_KINDS[measure], _bare(value)].add(_site(points))
    return all(ours[value] & theirs[value] for value in ours.keys() & theirs.keys())


def _bare(value: str) -> str:
    return re.sub(r"[\s*°(){}\\]", "", value)


def _site(points: str) -> frozenset[str]:
    """A segment's ends or an angle's vertex, since one angle can be named by any points on its arms."""
    return frozenset(points[1] if len(points) == 3 else points)
