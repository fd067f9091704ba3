"""Grades saved responses, by the rules or by judges. No model is loaded."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

from cegrpo.evaluation import judges
from cegrpo.evaluation.extraction import plain_answer
from cegrpo.evaluation.store import Response, Row
from cegrpo.tasks.grading import grade
from cegrpo.tasks.tags import final_answer


@dataclasses.dataclass(frozen=True)
class Mark:
    """The grade of one response. It has no `answer` if it is unclosed, and `votes` only if judges were asked."""

    answer: str | None
    correct: bool
    by_rules: bool
    truncated: bool
    tokens: int
    votes: judges.Votes = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Graded:
    """A row's marks. It is not `counted` if it is a proof and there were no judges. An unusable one is wrong."""

    id: str
    cluster: str
    version: str | None
    reference: str
    proof: bool
    counted: bool
    unusable: str | None
    marks: list[Mark]

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        return dataclasses.replace(cls(**saved), marks=[Mark(**mark) for mark in saved["marks"]])

    @property
    def right(self) -> int:
        return sum(mark.correct for mark in self.marks)

    @property
    def score(self) -> float:
        return self.right / len(self.marks) if self.marks else 0.0


def grade_rows(rows: Sequence[Row], plain: bool, tolerance: float, panel: Sequence[judges.Ask] = ()) -> list[Graded]:
    """With a `panel`, its verdict stands wherever it reaches one, and elsewhere that of the rules."""
    cases = [(row, response, _mark(row, response, plain, tolerance)) for row in rows for response in row.responses]

    def judged(case: tuple[Row, Response, Mark]) -> Mark:
        row, response, mark = case
        if mark.answer is None:
            return mark
        votes = judges.poll(panel, judges.question(row, mark.answer, response.text))
        verdict = judges.agreed(votes)
        return dataclasses.replace(mark, correct=mark.by_rules if verdict is None else verdict, votes=votes)

    marks = iter(judges.ask_all(judged, cases, "judge") if panel else [mark for _, _, mark in cases])
    return [
        Graded(
            row.id,
            row.cluster,
            row.version,
            row.answer,
            proof=row.solution is not None,
            counted=row.solution is None or bool(panel),
            unusable=row.unusable,
            marks=[next(marks) for _ in row.responses],
        )
        for row in rows
    ]


def _mark(row: Row, response: Response, plain: bool, tolerance: float) -> Mark:
    # Without tags, nothing shows that a response which was cut short had come to its last word.
    free_form = plain and not response.truncated
    answer = plain_answer(response.text) if free_form else final_answer(response.text)
    right = answer is not None and row.solution is None and grade(answer, row.answer, row.choices, tolerance=tolerance)
    return Mark(answer, right, right, response.truncated, response.tokens)
