"""The geometry task: Code-CoT responses, the paper's reward, and the filter for teacher traces."""

import dataclasses
from collections.abc import Sequence

from cegrpo.tasks.geometry.actions import action_faults, program_of
from cegrpo.tasks.geometry.penalties import duplicate_actions, leaks_answer, repeated_share
from cegrpo.tasks.geometry.prompt import INSTRUCTION
from cegrpo.tasks.geometry.trace import EVENT_KINDS, parse
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.tasks.sandbox.program import Program, Step, Verdict
from cegrpo.tasks.tags import Event
from cegrpo.tasks.task import Task
from cegrpo.tasks.weights import RewardWeights
from cegrpo.types import Score


@dataclasses.dataclass(frozen=True, kw_only=True)
class GeometryTask(Task):
    runs_code = True

    def parse_events(self, response: str) -> tuple[Event, ...]:
        return parse(response).events

    def program(self, response: str) -> Program:
        return program_of(parse(response))

    def score(self, response: str, correct: bool, verdict: Verdict, weights: RewardWeights) -> Score:
        trace = parse(response)
        action_rate = action_faults(trace, verdict).count(None) / len(trace.actions)
        duplicate = min(weights.duplicate * duplicate_actions(trace), weights.duplicate_max)
        excess = repeated_share(response, trace, weights.repetition_ngram) - weights.repetition_threshold
        repetition = weights.repetition_max * max(excess, 0) / (1 - weights.repetition_threshold)
        leak = weights.leak * leaks_answer(response, trace)
        penalty = duplicate + repetition + leak
        total = weights.correct * correct + weights.action * action_rate - penalty
        total = min(max(total, weights.floor), weights.ceiling)
        return Score(total, True, correct, action_rate, penalty, duplicate, repetition, leak)

    def code_fault(self, response: str, verdict: Verdict) -> str | None:
        if verdict[0]:
            return f"perception: {verdict[0]}"
        trace = parse(response)
        for action, fault in zip(trace.actions, action_faults(trace, verdict), strict=True):
            if fault:
                return f"{action.kind}: {fault}"
        return None

    def instruction_for(self, models_own: str | None) -> str:
        """A model that was tuned on Code-CoT keeps the instruction that it was tuned with."""
        return self.instruction if models_own is None else models_own


GEOMETRY = GeometryTask(instruction=INSTRUCTION, tags=EVENT_KINDS)


def perception_fault(sandbox: Sandbox, lines: Sequence[str]) -> str | None:
    """Why the filter would turn down any trace with this perception program, or None."""
    [[fault]] = sandbox.run_all([(Step("perception", "\n".join(lines)),)])
    return fault and f"perception: {fault}"
