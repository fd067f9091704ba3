"""Where a group starts, what came of it, and what a credit method has to work with."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float

from cegrpo.credit.selectors import Selection
from cegrpo.data.problem import Problem
from cegrpo.protocol.spans import Span
from cegrpo.reward.score import Score
from cegrpo.sampling.requests import Completion


@dataclasses.dataclass(frozen=True)
class Start:
    """A problem, and the sampled ids that its responses begin with. An ordinary prompt has none.

    Attributes:
        entropies: Those of the prefix's tokens, if they are known.
        place: The prompt's number in its batch, and then a branch and a token for each fork that leads here.
        parent: The completion that this forks, if the same weights sampled it.
    """

    problem: Problem
    prefix: tuple[int, ...] = ()
    entropies: tuple[float, ...] = ()
    place: tuple[int, ...] = ()
    parent: Completion | None = None

    @property
    def kind(self) -> str:
        return "prefix" if self.prefix else "ordinary"


@dataclasses.dataclass(frozen=True)
class Group:
    """The branches of one start. `responses` are whole, prefix included, and so are what the rest describes.

    Attributes:
        credit: For each branch, the advantage of each token. Tokens past an array's end are not trained on.
        share: The group's weight in the mean over groups.
    """

    start: Start
    completions: list[Completion]
    responses: list[str]
    scores: list[Score]
    rewards: list[float]
    credit: Sequence[Float[np.ndarray, " tokens"]] = ()
    share: float = 1.0

    @property
    def advantages(self) -> list[float]:
        """Each branch's mean over its tokens."""
        return [float(tokens.mean()) for tokens in self.credit] or [0.0] * len(self.completions)

    @property
    def tied(self) -> bool:
        return not any(tokens.any() for tokens in self.credit)

    def credited(self, advantages: Sequence[float] | np.ndarray) -> "Group":
        """The group with one advantage for all of a branch's tokens."""
        credit = [np.full(len(c.ids), advantage) for c, advantage in zip(self.completions, advantages, strict=True)]
        return dataclasses.replace(self, credit=credit)

    def fork(self, branch: int, at: int) -> Start:
        """The start of other ways to go on after the first `at` tokens of a branch."""
        start, parent = self.start, self.completions[branch]
        prefix, entropies = (*start.prefix, *parent.ids[:at].tolist()), (*start.entropies, *parent.entropies[:at])
        return Start(start.problem, prefix, entropies, (*start.place, branch, at), parent)


class Explorer(Protocol):
    """Samples and scores with one step's weights. All hosts make the same calls, and `rng` is the same on all."""

    rng: np.random.Generator

    def __call__(self, starts: Sequence[Start], branches: int, keep: bool = False) -> list[Group]:
        """All hosts' groups, in the order of their places. With `keep`, a fork of one will need no prefill.

        A host gives its own prompts, but all hosts' forks. A prompt that cannot be used gets no group.
        """

    def events(self, completion: Completion) -> list[Span]:
        """Of a response to an ordinary prompt. An invalid one has none."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """What methods take from the config.

    Attributes:
        fork_samples: Branches at each fork of a method that estimates values.
        forks_per_prompt: Online CE-GRPO's prefix groups for each ordinary one.
    """

    group_size: int = 4
    fork_samples: int = 4
    tie_tolerance: float = 1e-6
    divide_by_std: bool = True
    forks_per_prompt: float = 1.0
    selector: str = "paper"
    selection: Selection = dataclasses.field(default_factory=Selection)
    longest_prefix: float = np.inf
