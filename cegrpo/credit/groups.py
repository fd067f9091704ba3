"""Where a group starts, and what came of it."""

import dataclasses

from cegrpo.data.problem import Problem
from cegrpo.reward.score import Score
from cegrpo.sampling.requests import Completion


@dataclasses.dataclass(frozen=True)
class Start:
    """A problem, and the sampled ids that its responses begin with. An ordinary prompt has none."""

    problem: Problem
    prefix: tuple[int, ...] = ()

    @property
    def kind(self) -> str:
        return "prefix" if self.prefix else "ordinary"


@dataclasses.dataclass(frozen=True)
class Group:
    """The branches of one start. `responses` are whole, prefix included, and so are what the rest describes."""

    start: Start
    completions: list[Completion]
    responses: list[str]
    scores: list[Score]
    rewards: list[float]
