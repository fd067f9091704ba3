"""Yes-or-no questions on the letters and numbers in Geometry3K's diagrams, with answers from its published annotations.

Geometry3K's own splits share diagrams. So all are pooled, repeats are dropped, and each diagram's id decides its split.
"""

import contextlib
import random
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cegrpo.data import decontaminate, geometry3k, roles
from cegrpo.data.images import open_image
from cegrpo.data.schema import read_record
from cegrpo.runtime.errors import DataError
from cegrpo.types import Problem

NAME = "geometry3k_labels"
SPLITS = {"train": range(55), "validation": range(55, 70), "test": range(70, 100)}  # In hundredths of the diagrams.
QUESTIONS = {
    "letter": "Is there a point labelled {} in the diagram?",
    "number": "Is the number {} written in the diagram?",
}
PAIRS = 2  # Of a yes and a no, for each diagram and kind of label.

_LABEL = re.compile(r"Equals\(\w+\(.*?\)\),(.*)\)")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_POINT = re.compile(r"(?<=[(,])[A-Z](?=[,)])")
_NO_DIGITS = re.compile(r"[a-z]|\w+Of\([A-Za-z(),]+\)")  # An unknown, or a mark that two measures are equal.


class Diagram(NamedTuple):
    """What the annotation says of a diagram.

    Attributes:
        equations: The forms that give a measure its label.
        shown: By kind, labels that it is known to show, if those are enough to ask about.
        possible: All that it may show. The annotation also names the points that the diagram leaves bare.
    """

    problem: Problem
    equations: frozenset[str]
    shown: dict[str, list[str]]
    possible: frozenset[str]


def rows(path: Path, split: str | None, role: roles.Role | None) -> Iterator[Problem]:
    """Half of each diagram's answers are Yes. `metadata` has the `diagram`, and the `kind` of label.

    A label that is not there is one of another diagram's, so that it looks as likely as one that is.
    """
    split = roles.usual_name(split) if split else roles.split_for(role or "test", SPLITS, NAME)
    if split not in SPLITS:
        raise DataError(f"{NAME} has no split {split!r}; it has {', '.join(SPLITS)}")
    distinct = list(_distinct(_diagrams(path)))
    pools = {kind: [label for diagram in distinct for label in diagram.shown.get(kind, ())] for kind in QUESTIONS}
    for diagram in distinct:
        if zlib.crc32(diagram.problem.id.encode()) % 100 in SPLITS[split]:
            for kind in diagram.shown:
                yield from _questions(diagram, kind, pools[kind])


def _questions(diagram: Diagram, kind: str, pool: Sequence[str]) -> Iterator[Problem]:
    name, image = diagram.problem.id, diagram.problem.image
    rng = random.Random(f"{name}-{kind}")
    present = rng.sample(diagram.shown[kind], PAIRS)
    absent = dict.fromkeys(label for label in rng.sample(pool, len(pool)) if label not in diagram.possible)
    for pair in zip(present, absent, strict=False):
        for label, answer in zip(pair, ("Yes", "No"), strict=True):
            question = QUESTIONS[kind].format(label)
            yield Problem(f"{name}-{label}", image, question, answer, metadata={"diagram": name, "kind": kind})


def _diagrams(path: Path) -> list[Diagram]:
    """Those with labels to ask about, in the order of their ids. One that cannot be read has no questions."""
    diagrams = []
    for problem in geometry3k.rows(path, None, None):
        with contextlib.suppress(DataError):
            if isinstance(problem, Problem) and (diagram := _annotated(problem)).shown:
                open_image(problem.images[0])
                diagrams.append(diagram)
    if not diagrams:
        raise DataError(f"{path} has no img_diagram.png whose logic_form.json gives it two letters or two numbers")
    return sorted(diagrams, key=lambda diagram: (len(diagram.problem.id), diagram.problem.id))


def _annotated(problem: Problem) -> Diagram:
    record = read_record(Path(problem.metadata["logic_form"]))
    equations = frozenset(form for form in _forms(record.get("diagram_logic_form")) if form.startswith("Equals"))
    measures = {match[1] for equation in equations if (match := _LABEL.fullmatch(equation))}
    measures = {measure for measure in measures if not _NO_DIGITS.fullmatch(measure)}
    # With a label such as 2x+1, it is unclear what would count as a number.
    numbers = measures if all(map(_NUMBER.fullmatch, measures)) else set()
    points = set(positions) if isinstance(positions := record.get("point_positions"), dict) else set()
    # A point that the question names must be labelled, or the question could not be answered.
    letters = points & set(problem.question) & set(_POINT.findall("".join(_forms(record.get("text_logic_form")))))
    shown = {
        kind: sorted(labels) for kind, labels in (("letter", letters), ("number", numbers)) if len(labels) >= PAIRS
    }
    return Diagram(problem, equations, shown, frozenset(points | numbers))


def _forms(listed: Any) -> list[str]:
    return [str(form).replace(" ", "") for form in listed] if isinstance(listed, list) else []


def _distinct(diagrams: Sequence[Diagram]) -> Iterator[Diagram]:
    """Those that have neither the look nor the labels of an earlier one."""
    problems = [diagram.problem for diagram in diagrams]
    look_alikes = decontaminate.Index((NAME, problem) for problem in problems).pairs(problems)
    earlier_ids: set[str] = set()
    earlier_labels: set[frozenset[str]] = set()
    for diagram, pairs in zip(diagrams, look_alikes, strict=True):
        looks_alike = any(pair.by == "image" and pair.against_id in earlier_ids for pair in pairs)
        labelled_alike = "number" in diagram.shown and diagram.equations in earlier_labels
        if not looks_alike and not labelled_alike:
            yield diagram
        earlier_ids.add(diagram.problem.id)
        earlier_labels.add(diagram.equations)
