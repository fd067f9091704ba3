"""Warm-up traces for Geometry3K, written from its annotations with no teacher model."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from cegrpo.data.schema import read_record
from cegrpo.runtime.errors import DataError
from cegrpo.synthesis.geometry3k import drawing
from cegrpo.synthesis.geometry3k.diagram import Diagram, Label, from_annotation
from cegrpo.synthesis.geometry3k.theorems import disagreement, read_solutions, thoughts
from cegrpo.tasks.geometry.trace import number_lines, render
from cegrpo.types import Problem, Skipped

MAX_CITED = 3

_log = logging.getLogger(__name__)


def geometry3k_traces(problems: Sequence[Problem], theorems: Path | None = None) -> tuple[list[Problem], list[Skipped]]:
    """Gives each problem a trace that redraws its diagram, cites its facts and gives its letter.

    The traces teach the protocol, and derive nothing. The caller applies the trace filter.

    Args:
        problems: As `read` gives them for a `geometry3k:` source.
        theorems: JSON Lines of FormalGeo7K records. Where one describes the same figure, its steps are the thinking.

    Returns:
        The problems with a trace, in order, and the others with the fault in their annotation.

    Raises:
        DataError: `theorems` cannot be used.
    """
    solutions = {} if theorems is None else read_solutions(theorems)
    traced, skipped = [], []
    outcomes: collections.Counter[str] = collections.Counter()
    for problem in problems:
        try:
            diagram = _diagram(problem)
        except DataError as error:
            skipped.append(Skipped(problem.id, str(error)))
            continue
        solution = solutions.get(problem.id)
        fault = disagreement(solution, diagram) if solution else "no record"
        outcomes[fault or "used"] += 1
        steps = thoughts(solution) if solution and not fault else []
        traced.append(dataclasses.replace(problem, trace=_trace(diagram, steps, problem.answer)))
    if solutions:
        _log.info("Theorem sequences: %s", ", ".join(f"{name} {count}" for name, count in outcomes.most_common()))
    return traced, skipped


def _diagram(problem: Problem) -> Diagram:
    path = problem.metadata.get("logic_form")
    if not isinstance(path, str):
        raise DataError("not read from Geometry3K's folders")
    return from_annotation(read_record(Path(path)))


def _trace(diagram: Diagram, steps: list[str], answer: str) -> str:
    lines = drawing.perception(diagram)
    cited = _nearest_labels(diagram)
    # With no label, the points are all that the diagram gives.
    wanted = [drawing.label_line(diagram, label) for label in cited] or [lines[1]]
    numbered = dict(zip(lines, number_lines(lines), strict=True))
    facts = ", ".join(label.fact for label in cited) or "The diagram gives no values"
    events = [
        ("reference", "\n".join(numbered[line] for line in wanted)),
        _construction(diagram),
        *(("think", thought) for thought in steps or [f"{facts}."]),
    ]
    return render(lines, f"Find {diagram.goal or 'the value'}.", events, answer)


def _nearest_labels(diagram: Diagram) -> list[Label]:
    """The labels that share most points with the target, in the diagram's order."""
    target = set(diagram.target.points if diagram.target else "")
    nearest = sorted(diagram.labels, key=lambda label: -len(target & set(label.quantity.points)))[:MAX_CITED]
    return [label for label in diagram.labels if label in nearest]


def _construction(diagram: Diagram) -> tuple[str, str]:
    if frame := drawing.right_angle_frame(diagram):
        return "coordinate", frame
    if code := drawing.highlight(diagram):
        return "auxiliary", code
    return "coordinate", drawing.plain_frame(diagram)
