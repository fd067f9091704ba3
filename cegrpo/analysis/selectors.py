"""The paper's offline study of selectors: how often a fork at their candidates changes the outcome."""

import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cegrpo.analysis import estimates
from cegrpo.credit.prefixes import candidate, event_scores
from cegrpo.credit.selectors import SELECTORS, Selection
from cegrpo.evaluation import statistics
from cegrpo.evaluation.summary import as_dict
from cegrpo.playground.oracle import Fault
from cegrpo.runtime.errors import DataError
from cegrpo.types import Group, Problem, Prompt, Span

FORMAT = 1
# From starts, a number of branches and a part of a seed to scored groups. A problem that cannot be used has none.
Survey = Callable[[Sequence[Prompt], int, int], Sequence[Group]]
Spans = Callable[[np.ndarray], list[Span]]  # Of the events among a response's ids.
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
class Studied:
    """A trace, with the kinds of its events. `candidates`, by selector, and `forks` go by an event's index."""

    problem: str
    response: str
    correct: bool
    events: list[str]
    candidates: dict[str, list[int]]
    forks: dict[int, Fork]


def resample(
    survey: Survey, spans_of: Spans, problems: Sequence[Problem], branches: int, selection: Selection, seed: int
) -> list[Studied]:
    """Samples a trace of each problem, and forks the valid ones once at each event that any selector names."""
    by_id = {problem.id: problem for problem in problems}
    log.info("Sampling %d traces", len(problems))
    traces, responses = [], []
    for trace in survey([*map(Prompt, problems)], 1, 0):
        (sampled,) = trace.completions
        if trace.scores[0].valid and (response := candidate(trace.prompt.problem, sampled, spans_of(sampled.ids))):
            traces.append(trace)
            responses.append(response)
    if not traces:
        raise DataError(f"None of the {len(problems)} responses is valid, with an event to fork at")
    rng = np.random.default_rng(seed)
    chosen = [
        {name: [*dict.fromkeys(select(response.kinds, scores, rng, selection))] for name, select in SELECTORS.items()}
        for response, scores in zip(responses, event_scores(responses), strict=True)
    ]
    starts = {
        (index, event): Prompt(by_id[response.problem], response.before(event))
        for index, response in enumerate(responses)
        for event in sorted(set().union(*chosen[index].values()))
    }
    log.info("Sampling %d branches from each of %d forks", branches, len(starts))
    forks: dict[int, dict[int, Fork]] = collections.defaultdict(dict)
    for (index, event), group in zip(starts, survey([*starts.values()], branches, 1), strict=True):
        forks[index][event] = _fork(traces[index], group)
    return [
        Studied(response.problem, trace.responses[0], trace.scores[0].correct, response.kinds, chosen[i], forks[i])
        for i, (trace, response) in enumerate(zip(traces, responses, strict=True))
    ]


def summarize(traces: Sequence[Studied], oracle: Callable[[str, str], Fault] | None = None) -> dict[str, Any]:
    """The figures, and the traces that they rest on. `oracle` gives the fault in a response to a problem's id."""
    faults = [oracle(trace.problem, trace.response) if oracle else None for trace in traces]
    kinds = collections.Counter("event" if isinstance(fault, int) else fault or "none" for fault in faults)
    return {
        "traces": len(traces),
        "accuracy": sum(trace.correct for trace in traces) / len(traces),
        "forks": sum(len(trace.forks) for trace in traces),
        "faults": {kind: kinds[kind] for kind in ("none", "perception", "event", "answer")} if oracle else None,
        "selectors": {
            name: _figures(traces, name) | {"first_wrong_event": _aim(traces, faults, name) if oracle else None}
            for name in traces[0].candidates
        },
        "details": [dataclasses.asdict(trace) | {"fault": fault} for trace, fault in zip(traces, faults, strict=True)],
    }


def _fork(trace: Group, branches: Group) -> Fork:
    return Fork(
        critical=any(score.correct != trace.scores[0].correct for score in branches.scores),
        change=float(np.abs(np.subtract(branches.rewards, trace.rewards[0])).mean()),
        tokens=sum(len(completion.ids) for completion in branches.completions),
    )


def _figures(traces: Sequence[Studied], selector: str) -> dict[str, Any]:
    def totals(field: str, name: str = selector) -> list[float]:
        return [sum(getattr(trace.forks[event], field) for event in trace.candidates[name]) for trace in traces]

    hits, by_chance = np.sign(totals("critical")), np.sign(totals("critical", "random"))
    over_random = statistics.difference((index, gain, 1) for index, gain in enumerate(hits - by_chance))
    return {
        "crit_at_2": as_dict(statistics.rate((index, hit, 1) for index, hit in enumerate(hits))),
        "over_random": None if selector == "random" else as_dict(over_random),
        "reward_change": estimates.ratio(totals("change"), [len(trace.candidates[selector]) for trace in traces]),
        "tokens_per_critical": estimates.ratio(totals("tokens"), totals("critical")),
    }


def _aim(traces: Sequence[Studied], faults: Sequence[Fault], selector: str) -> dict[str, Any]:
    """Among traces with a wrong event. A fork at an event resamples it, and one just before it one event more."""
    leads = [
        [fault - event for event in trace.candidates[selector]]
        for trace, fault in zip(traces, faults, strict=True)
        if isinstance(fault, int)
    ]
    hits = {
        "first_at": [own[0] == 0 for own in leads],
        "first_near": [own[0] in (0, 1) for own in leads],
        "either_near": [bool({0, 1} & {*own}) for own in leads],
    }
    return {name: as_dict(statistics.rate((i, hit, 1) for i, hit in enumerate(own))) for name, own in hits.items()}
