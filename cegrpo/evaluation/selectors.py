"""The paper's offline study of selectors: how often a fork at their candidates changes the outcome."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cegrpo.credit import prefixes
from cegrpo.credit.selectors import SELECTORS, Selection
from cegrpo.evaluation import stats
from cegrpo.playground.oracle import Fault
from cegrpo.runtime.errors import DataError
from cegrpo.types import Group, Problem, Prompt, Span

FORMAT = 1
# From prompts, a number of branches and a part of a seed to scored groups. A problem that cannot be used has none.
SampleGroups = Callable[[Sequence[Prompt], int, int], Sequence[Group]]
Events = Callable[[np.ndarray], list[Span]]  # Of a response's ids.
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Fork:
    """What came of resampling a trace from just before an event.

    Attributes:
        critical: Whether any branch is right where the trace is wrong, or wrong where it is right.
        change: The mean distance of a branch's reward from the trace's.
        tokens: Generated, by all branches.
    """

    critical: bool
    change: float
    tokens: int


@dataclasses.dataclass(frozen=True)
class ForkedTrace:
    """A trace, with the kinds of its events. `candidates`, by selector, and `forks` go by an event's index."""

    problem: str
    response: str
    correct: bool
    events: list[str]
    candidates: dict[str, list[int]]
    forks: dict[int, Fork]

    def forks_of(self, selector: str) -> list[Fork]:
        return [self.forks[event] for event in self.candidates[selector]]


def resample(
    sample: SampleGroups, events: Events, problems: Sequence[Problem], branches: int, selection: Selection, seed: int
) -> list[ForkedTrace]:
    """Samples a trace of each problem, and forks the valid ones once at each event that any selector names."""
    log.info("Sampling %d traces", len(problems))
    traces, responses = [], []
    for trace in sample([Prompt(problem) for problem in problems], 1, 0):
        if not trace.scores[0].valid:
            continue
        completion = trace.completions[0]
        if response := prefixes.forkable(trace.prompt.problem, completion, events(completion.ids)):
            traces.append(trace)
            responses.append(response)
    if not traces:
        raise DataError(f"None of the {len(problems)} responses is valid, with an event to fork at")

    rng, by_id = np.random.default_rng(seed), {problem.id: problem for problem in problems}
    candidates, prompts = [], {}
    for index, (response, offered) in enumerate(zip(responses, prefixes.candidates(responses), strict=True)):
        chosen = {name: list(dict.fromkeys(selector(offered, rng, selection))) for name, selector in SELECTORS.items()}
        candidates.append(chosen)
        for event in sorted(set().union(*chosen.values())):
            prompts[index, event] = Prompt(by_id[response.problem], response.before(event))

    log.info("Sampling %d branches from each of %d forks", branches, len(prompts))
    forks: list[dict[int, Fork]] = [{} for _ in traces]
    for (index, event), group in zip(prompts, sample(list(prompts.values()), branches, 1), strict=True):
        forks[index][event] = _fork(traces[index], group)
    return [
        ForkedTrace(response.problem, trace.responses[0], trace.scores[0].correct, response.kinds, chosen, own)
        for trace, response, chosen, own in zip(traces, responses, candidates, forks, strict=True)
    ]


def summarize(traces: Sequence[ForkedTrace], oracle: Callable[[str, str], Fault] | None = None) -> dict[str, Any]:
    """The figures, and the traces that they rest on. `oracle` gives the fault in a response to a problem's id."""
    faults = [oracle(trace.problem, trace.response) if oracle else None for trace in traces]
    selectors = {}
    for name in traces[0].candidates:
        aim = _aim(traces, faults, name) if oracle else None
        selectors[name] = _figures(traces, name) | {"first_wrong_event": aim}
    return {
        "traces": len(traces),
        "accuracy": sum(trace.correct for trace in traces) / len(traces),
        "forks": sum(len(trace.forks) for trace in traces),
        "faults": _count_faults(faults) if oracle else None,
        "selectors": selectors,
        "details": [dataclasses.asdict(trace) | {"fault": fault} for trace, fault in zip(traces, faults, strict=True)],
    }


def _fork(trace: Group, branches: Group) -> Fork:
    return Fork(
        critical=any(score.correct != trace.scores[0].correct for score in branches.scores),
        change=float(np.abs(np.subtract(branches.rewards, trace.rewards[0])).mean()),
        tokens=sum(len(completion.ids) for completion in branches.completions),
    )


def _count_faults(faults: Sequence[Fault]) -> dict[str, int]:
    counts = collections.Counter("event" if isinstance(fault, int) else fault or "none" for fault in faults)
    return {kind: counts[kind] for kind in ("none", "perception", "event", "answer")}


def _figures(traces: Sequence[ForkedTrace], selector: str) -> dict[str, Any]:
    forks = [trace.forks_of(selector) for trace in traces]
    critical = [sum(fork.critical for fork in own) for own in forks]
    change = [sum(fork.change for fork in own) for own in forks]
    tokens = [sum(fork.tokens for fork in own) for own in forks]
    hits = _hits(traces, selector)
    gains = hits - _hits(traces, "random")
    return {
        "crit_at_2": stats.rate(stats.independent(hits)),
        "over_random": None if selector == "random" else stats.difference(stats.independent(gains)),
        "reward_change": stats.ratio(change, [len(own) for own in forks]),
        "tokens_per_critical": stats.ratio(tokens, critical),
    }


def _hits(traces: Sequence[ForkedTrace], selector: str) -> np.ndarray:
    """For each trace, 1 if a fork at any of the selector's candidates was critical, and else 0."""
    return np.array([any(fork.critical for fork in trace.forks_of(selector)) for trace in traces], int)


def _aim(traces: Sequence[ForkedTrace], faults: Sequence[Fault], selector: str) -> dict[str, Any]:
    """Among traces with a wrong event. A fork at an event resamples it, and one just before it one event more."""
    first_at, first_near, either_near = [], [], []
    for trace, fault in zip(traces, faults, strict=True):
        if isinstance(fault, int):
            candidates, near = trace.candidates[selector], (fault - 1, fault)
            first_at.append(candidates[0] == fault)
            first_near.append(candidates[0] in near)
            either_near.append(any(event in near for event in candidates))
    return {
        "first_at": stats.rate(stats.independent(first_at)),
        "first_near": stats.rate(stats.independent(first_near)),
        "either_near": stats.rate(stats.independent(either_near)),
    }
