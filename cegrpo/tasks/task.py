"""What a run trains for: an instruction, a response's events, its grade and its score."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from cegrpo.runtime.errors import DataError
from cegrpo.runtime.seams import takes
from cegrpo.tasks import freeform
from cegrpo.tasks.extraction import plain_answer, tagged_answer
from cegrpo.tasks.grading import grade
from cegrpo.tasks.sandbox.program import Program, Verdict
from cegrpo.tasks.spans import event_spans, tokens_to_match
from cegrpo.tasks.tags import Event, ProtocolError, final_answer, tagged_events
from cegrpo.tasks.weights import RewardWeights
from cegrpo.types import Problem, Score, Span


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A task, which the config key `task` names as `FILE.py:NAME` or `MODULE:NAME`. Geometry is one.

    With tags, a response is valid if it has one or more events, none inside another, and ends with its one `<answer>`.
    Without, it is free-form: its events are paragraphs or sentences, and it is valid if an answer can be read from it.
    An invalid response gets the config's `reward.invalid`.

    Attributes:
        instruction: Follows each question in the prompt.
        tags: The kinds of event: "step" stands for `<step>...</step>`. Selectors treat the first as geometry's think.
        reward: Of a response and its problem: a number, or a dict with `total`. It may be `async`. With tags it is
            given only valid responses, and without them all. By default, `reward.correct` for a right answer, else 0.
        grade: Whether an answer's text is right for a problem, which gives the accuracy. By default, `cegrpo.grade`,
            which needs a reference that is text or a number.
    """

    instruction: str = ""
    tags: Sequence[str] = ()
    reward: Callable[[str, Problem], Any] | None = None
    grade: Callable[[str, Problem], bool] | None = None

    runs_code: ClassVar[bool] = False  # Whether responses hold a `program`, and so need a sandbox.

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str):
            raise TypeError(f"instruction must be a str, not {self.instruction!r}")
        if not isinstance(self.tags, list | tuple):
            raise TypeError(f'tags must be a list of names, such as ["step"], not {self.tags!r}')
        for tag in self.tags:
            if not isinstance(tag, str) or not re.fullmatch(r"[\w-]+", tag) or tag == "answer":
                raise ValueError(f'a tag is a bare name such as "step", other than "answer", and not {tag!r}')
        if len(set(self.tags)) < len(self.tags):
            raise ValueError(f"tags must be different names, not {self.tags!r}")
        object.__setattr__(self, "tags", tuple(self.tags))
        if self.reward is not None and not takes(self.reward, "response", "problem"):
            raise TypeError("reward must be a function of (response, problem)")
        if self.grade is not None and not takes(self.grade, "answer", "problem"):
            raise TypeError("grade must be a function of (answer, problem)")

    def instruction_for(self, models_own: str | None) -> str:
        """The instruction for a model whose folder has that one, or none."""
        return self.instruction

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of its events."""
        return tuple(self.tags) or freeform.KINDS

    def answer(self, response: str, truncated: bool = False) -> str | None:
        """What is graded, in training, tests and benchmarks alike, whether or not the response is valid.

        Only a closed `<answer>` shows that a response which was cut short had come to its last word.
        """
        if self.tags:
            return final_answer(response)
        if truncated:
            rest = response.rpartition("</think>")[2]
            return None if "<think>" in rest else tagged_answer(rest)
        return plain_answer(response)

    def parse_events(self, response: str) -> tuple[Event, ...]:
        """With tags, one or more, or a `ProtocolError` that names the broken rule."""
        return tagged_events(response, self.tags) if self.tags else freeform.freeform_events(response)

    def events(self, response: str) -> tuple[Event, ...]:
        """A response that breaks the rules of its tags has none."""
        try:
            return self.parse_events(response)
        except ProtocolError:
            return ()

    def broken_rule(self, response: str, truncated: bool = False) -> str | None:
        """Why a response is invalid, or None."""
        if not self.tags:
            if self.answer(response, truncated) is not None:
                return None
            return "it must end within the token limit" if truncated else "it must commit to an answer"
        try:
            self.parse_events(response)
        except ProtocolError as error:
            return str(error)
        return None

    def spans(self, pieces: Sequence[bytes]) -> list[Span]:
        """Where those events lie among the tokens, given each one's bytes."""
        return event_spans(pieces, self.events)

    def openings(self, pieces: Sequence[bytes]) -> list[int]:
        """After how many tokens each event of the first kind shows that it has begun, where another token follows."""
        return tokens_to_match(pieces, re.escape(f"<{self.tags[0]}>") if self.tags else freeform.OPENING)

    def can_grade(self, problem: Problem) -> bool:
        return self.grade is not None or isinstance(problem.answer, str | numbers.Real)

    def check_gradable(self, problems: Iterable[Problem], source: str) -> None:
        """Refuses problems on which every answer would be wrong. `source` names them, as in "data.rl"."""
        for problem in problems:
            if not self.can_grade(problem):
                has = "no answer" if problem.answer is None else f"the answer {problem.answer!r:.80}"
                raise DataError(
                    f"{source}: problem {problem.id} has {has}, and the built-in grader needs text or a number. "
                    "Give each row such an answer, or set task=FILE.py:NAME to a "
                    "cegrpo.Task(grade=...), whose grade(answer, problem) gets problem.answer as it is."
                )

    def is_right(self, answer: str, problem: Problem, tolerance: float) -> bool:
        if self.grade is not None:
            return bool(self.grade(answer, problem))
        if not self.can_grade(problem):
            return False
        return grade(answer, str(problem.answer), problem.grading_choices, tolerance=tolerance)

    def program(self, response: str) -> Program:
        """The code of a valid response, for the sandbox to give its verdict on."""
        return ()

    def score(self, response: str, correct: bool, verdict: Verdict, weights: RewardWeights) -> Score:
        """Of a valid response. `reward`, if there is one, then replaces the total."""
        return Score(weights.correct * correct, valid=True, correct=correct)

    def code_fault(self, response: str, verdict: Verdict) -> str | None:
        """Why a valid and right trace is still not fit to train on, or None."""
        return None


FREEFORM = Task()
