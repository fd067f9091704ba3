"""The reward of a response, and the filter for teacher traces."""

import atexit
import math
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from typing import Protocol

from cegrpo.protocol.trace import ProtocolError, Trace, parse
from cegrpo.reward.actions import action_faults, program_of
from cegrpo.reward.grading import grade
from cegrpo.reward.penalties import duplicate_actions, leaks_answer, repeated_share
from cegrpo.reward.sandbox import Sandbox
from cegrpo.reward.sandbox.program import Step, Verdict

# A whole response (with any prefix), the reference answer, and the choices if there are any.
Item = tuple[str, str, Sequence[str] | None]


class Posed(Protocol):
    """What the reward needs of a `Problem`."""

    @property
    def answer(self) -> str: ...
    @property
    def grading_choices(self) -> Sequence[str] | None: ...
    @property
    def trace(self) -> str | None: ...


@dataclass(frozen=True)
class RewardWeights:
    """R = clip(correct + action * share of valid actions - penalties, floor, ceiling), or `invalid`."""

    invalid: float = -1.0
    correct: float = 1.0
    action: float = 0.3
    floor: float = -1.0
    ceiling: float = 1.3
    answer_tolerance: float = 0.01  # relative
    duplicate: float = 0.1  # for each repeated action
    duplicate_max: float = 0.3
    repetition_max: float = 0.3  # rises from 0 at the threshold to this when every n-gram is a repeat
    repetition_ngram: int = 8
    repetition_threshold: float = 0.2
    leak: float = 0.3

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not math.isfinite(value):
                raise ValueError(f"{name} must be finite, not {value}")
            if value < 0 and name not in ("invalid", "floor", "ceiling"):
                raise ValueError(f"{name} must not be negative, and is {value}")
        if self.floor > self.ceiling:
            raise ValueError(f"floor ({self.floor}) must not be above ceiling ({self.ceiling})")
        if not isinstance(self.repetition_ngram, int) or self.repetition_ngram < 1:
            raise ValueError(f"repetition_ngram must be a whole number from 1, not {self.repetition_ngram}")
        if self.repetition_threshold >= 1:
            raise ValueError(f"repetition_threshold must be below 1, not {self.repetition_threshold}")


@dataclass(frozen=True)
class Score:
    """A reward and its terms. Where the structure is not `valid`, `error` names the broken rule and the terms are 0."""

    total: float
    valid: bool
    correct: bool = False
    action_rate: float = 0.0
    penalty: float = 0.0  # the sum of the next three
    duplicate: float = 0.0
    repetition: float = 0.0
    leak: float = 0.0
    error: str | None = None


@dataclass(frozen=True)
class Scorer:
    """Scores and filters responses on a sandbox, which the caller closes."""

    sandbox: Sandbox
    weights: RewardWeights = RewardWeights()

    def start(self, response: str, problem: Posed) -> Future[Score]:
        """A whole response's score, without waiting for its program. Any thread may call this."""
        return self._start((response, problem.answer, problem.grading_choices))

    def score_all(self, items: Sequence[Item]) -> list[Score]:
        """Each item's score, in order. Their programs run on all the sandbox's workers."""
        return [future.result() for future in [*map(self._start, items)]]

    def is_right(self, answer: str, problem: Posed) -> bool:
        return grade(answer, problem.answer, problem.grading_choices, tolerance=self.weights.answer_tolerance)

    def trace_faults(self, problems: Sequence[Posed]) -> list[str | None]:
        """The `rejections` of the problems' own traces."""
        return self.rejections([(problem.trace or "", problem.answer, problem.grading_choices) for problem in problems])

    def rejections(self, items: Sequence[Item]) -> list[str | None]:
        """For each teacher trace, None if it is fit to train on, else why not.

        A reason starts with `structure:`, `answer:`, `perception:` or an action's kind, so reasons can be counted.
        """
        screened = [self._screen(item) for item in items]
        verdicts = iter(self.sandbox.run_all([program_of(trace) for trace in screened if isinstance(trace, Trace)]))
        return [_first_fault(trace, next(verdicts)) if isinstance(trace, Trace) else trace for trace in screened]

    def perception_rejection(self, lines: Sequence[str]) -> str | None:
        """Why `rejections` would turn down any trace with this perception program, or None."""
        [[fault]] = self.sandbox.run_all([(Step("perception", "\n".join(lines)),)])
        return fault and f"perception: {fault}"

    def _start(self, item: Item) -> Future[Score]:
        scored: Future[Score] = Future()
        scored.set_running_or_notify_cancel()  # Its program may be another response's too, so it cannot be cancelled.
        trace = _parse(item[0])
        if isinstance(trace, str):
            scored.set_result(Score(self.weights.invalid, valid=False, error=trace))
            return scored

        def finish(verdict: Future[Verdict]) -> None:
            try:
                scored.set_result(self._score(item, trace, verdict.result()))
            except Exception as error:  # A callback's error would only be logged, and the caller would wait for ever.
                scored.set_exception(error)

        self.sandbox.submit(program_of(trace)).add_done_callback(finish)
        return scored

    def _screen(self, item: Item) -> Trace | str:
        trace = _parse(item[0])
        if isinstance(trace, str):
            return f"structure: {trace}"
        return trace if self._is_correct(item, trace) else "answer: it differs from the reference"

    def _is_correct(self, item: Item, trace: Trace) -> bool:
        _, reference, choices = item
        return grade(trace.answer, reference, choices, tolerance=self.weights.answer_tolerance)

    def _score(self, item: Item, trace: Trace, verdict: Verdict) -> Score:
        response, weights = item[0], self.weights
        correct = self._is_correct(item, trace)
        action_rate = action_faults(trace, verdict).count(None) / len(trace.actions)
        duplicate = min(weights.duplicate * duplicate_actions(trace), weights.duplicate_max)
        excess = repeated_share(response, trace, weights.repetition_ngram) - weights.repetition_threshold
        repetition = weights.repetition_max * max(excess, 0) / (1 - weights.repetition_threshold)
        leak = weights.leak * leaks_answer(response, trace)
        penalty = duplicate + repetition + leak
        total = weights.correct * correct + weights.action * action_rate - penalty
        total = min(max(total, weights.floor), weights.ceiling)
        return Score(total, True, correct, action_rate, penalty, duplicate, repetition, leak)


def _parse(response: str) -> Trace | str:
    """The trace, or the rule that the response breaks."""
    try:
        return parse(response)
    except ProtocolError as error:
        return str(error)


def _first_fault(trace: Trace, verdict: Verdict) -> str | None:
    if verdict[0]:
        return f"perception: {verdict[0]}"
    faults = zip(trace.actions, action_faults(trace, verdict), strict=True)
    return next((f"{action.kind}: {fault}" for action, fault in faults if fault), None)


_default_scorers: dict[
    tuple[int, bool], Scorer
] = {}  # The key has the process id: a fork cannot use its parent's workers.
_default_lock = threading.Lock()


def score(
    response: str, reference: str, choices: Sequence[str] | None = None, *, require_isolation: bool = True
) -> Score:
    """The reward of one whole response, with the default weights. With `choices`, `reference` is the letter.

    The first call starts a sandbox that lasts until exit. Where the kernel cannot isolate code this raises, unless
    `require_isolation` is false: then the response's code runs with your rights.
    """
    key = (os.getpid(), require_isolation)
    with _default_lock:
        if key not in _default_scorers:
            _default_scorers[key] = Scorer(Sandbox(workers=1, require_isolation=require_isolation))
            atexit.register(_default_scorers[key].sandbox.close)
    return _default_scorers[key].score_all([(response, reference, choices)])[0]
