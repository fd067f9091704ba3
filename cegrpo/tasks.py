"""What a run trains for: the events of a response, and its reward. Geometry, unless the config names a `Task`."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cegrpo.data.problem import Problem
from cegrpo.protocol.spans import Span, event_spans
from cegrpo.protocol.trace import EVENT_KINDS, Event, ProtocolError, final_answer, parse, tagged_events
from cegrpo.reward import custom
from cegrpo.reward.grading import grade
from cegrpo.reward.sandbox import Sandbox
from cegrpo.reward.score import RewardWeights, Score, Scorer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A task of your own, which the config key `task` names as `FILE.py:NAME` or `MODULE:NAME`.

    A response is valid if it has one or more events, none inside another, and ends with its one `<answer>`. Any other
    gets the config's `reward.invalid`.

    Attributes:
        instruction: Follows each question in the prompt.
        tags: The kinds of event: "step" stands for `<step>...</step>`. Selectors treat the first as geometry's think.
        reward: Of a valid response and its problem. By default, `reward.correct` for a right answer, and else 0.
        grade: Whether an answer's text is right for a problem, which gives the accuracy. By default, `cegrpo.grade`.
    """

    instruction: str
    tags: Sequence[str]
    reward: Callable[[str, Problem], float] | None = None
    grade: Callable[[str, Problem], bool] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.instruction, str):
            raise TypeError(f"instruction must be a str, not {self.instruction!r}")
        if not isinstance(self.tags, list | tuple):
            raise TypeError(f'tags must be a list of names, such as ["step"], not {self.tags!r}')
        for tag in self.tags:
            if not isinstance(tag, str) or not re.fullmatch(r"[\w-]+", tag) or tag == "answer":
                raise ValueError(f'a tag is a bare name such as "step", other than "answer", and not {tag!r}')
        if not self.tags or len(set(self.tags)) < len(self.tags):
            raise ValueError(f"tags must be one or more different names, not {self.tags!r}")
        object.__setattr__(self, "tags", tuple(self.tags))
        for name, text in (("reward", "response"), ("grade", "answer")):
            if (function := getattr(self, name)) is not None:
                try:
                    inspect.signature(function).bind(text, "problem")
                except TypeError as error:
                    raise TypeError(f"{name} must be a function of ({text}, problem): {error}") from error


@dataclasses.dataclass(frozen=True)
class TaskScorer:
    """What `Scorer` is to geometry. The user's functions all run on `thread`, so they need not be thread-safe."""

    task: Task
    weights: RewardWeights
    thread: ThreadPoolExecutor

    def start(self, response: str, problem: Problem) -> Future[Score]:
        """A whole response's score, without waiting for it. Any thread may call this."""
        return self.thread.submit(self._score, response, problem)

    def is_right(self, answer: str, problem: Problem) -> bool:
        return self.thread.submit(self._grade, answer, problem).result()

    def trace_faults(self, problems: Sequence[Problem]) -> list[str | None]:
        """For each problem, None if its trace is valid and right, else why not."""
        return [self._trace_fault(problem.trace or "", problem) for problem in problems]

    def _trace_fault(self, trace: str, problem: Problem) -> str | None:
        if fault := self._broken_rule(trace):
            return f"structure: {fault}"
        return None if self.is_right(final_answer(trace) or "", problem) else "answer: it differs from the reference"

    def _broken_rule(self, response: str) -> str | None:
        try:
            tagged_events(response, self.task.tags)
        except ProtocolError as error:
            return str(error)
        return None

    def _grade(self, answer: str, problem: Problem) -> bool:
        if self.task.grade:
            return bool(self.task.grade(answer, problem))
        return grade(answer, problem.answer, problem.grading_choices, tolerance=self.weights.answer_tolerance)

    def _score(self, response: str, problem: Problem) -> Score:
        if fault := self._broken_rule(response):
            return Score(self.weights.invalid, valid=False, error=fault)
        correct = self._grade(final_answer(response) or "", problem)
        reward = self.task.reward(response, problem) if self.task.reward else self.weights.correct * correct
        return Score(custom.finite(reward, "the task's reward", problem), valid=True, correct=correct)


AnyScorer = Scorer | TaskScorer


@dataclasses.dataclass(frozen=True)
class Rules:
    """A task as the stages see it: the user's own, or with none geometry."""

    own: Task | None = None

    @property
    def instruction(self) -> str | None:
        """None leaves it to the model's folder."""
        return self.own.instruction if self.own else None

    @property
    def kinds(self) -> tuple[str, ...]:
        """Of events. The first is the think, or plays its part."""
        return tuple(self.own.tags) if self.own else EVENT_KINDS

    def events(self, response: str) -> tuple[Event, ...]:
        """A valid response has at least one, and any other has none."""
        try:
            return tagged_events(response, self.own.tags) if self.own else parse(response).events
        except ProtocolError:
            return ()

    def spans(self, pieces: Sequence[bytes]) -> list[Span]:
        """Where those events lie among the tokens, given each one's bytes."""
        return event_spans(pieces, self.events)

    @contextlib.contextmanager
    def scorer(self, weights: RewardWeights, sandbox: Mapping[str, Any]) -> Iterator[AnyScorer]:
        """`sandbox` has the arguments of a `Sandbox`, which only geometry starts."""
        if self.own is None:
            with Sandbox(**sandbox) as started:
                yield Scorer(started, weights)
            return
        thread = ThreadPoolExecutor(1, thread_name_prefix="reward")
        try:
            yield TaskScorer(self.own, weights, thread)
        finally:
            thread.shutdown(wait=False, cancel_futures=True)


GEOMETRY = Rules()


def load(name: str) -> Rules:
    """The task that `FILE.py:NAME` or `MODULE:NAME` names, or geometry for an empty name."""
    if not name:
        return GEOMETRY
    wanted = f"task={name!r} must be FILE.py:NAME or MODULE:NAME, a cegrpo.Task"
    try:
        task = custom.named(name)
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(f"{wanted}: {type(error).__name__}: {error}") from error
    if not isinstance(task, Task):
        raise ValueError(f"{wanted}, and is a {type(task).__name__}")
    return Rules(task)
