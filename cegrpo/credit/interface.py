"""What a credit method is, and what it has to work with."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from cegrpo.credit.advantages import Advantage, Values, advantages_of, grpo
from cegrpo.credit.selectors import Selection
from cegrpo.types import Completion, Group, Prompt, Span


class RolloutFn(Protocol):
    """Samples and scores with one step's weights. All hosts make the same calls, and `rng` is the same on all."""

    rng: np.random.Generator

    def __call__(self, prompts: Sequence[Prompt], branches: int, keep: bool = False) -> list[Group]:
        """All hosts' groups, in the order of their paths. With `keep`, a fork of one will need no prefill.

        A host gives its own prompts, but all hosts' forks. A prompt that cannot be used gets no group.
        """

    def events(self, completion: Completion) -> list[Span]:
        """Of a response to a prompt with no prefix. An invalid one has none."""

    def openings(self, completion: Completion) -> list[int]:
        """Of such a response, the number of tokens by which each of its thinks is seen to have begun.

        Unlike `events`, none depends on a later token, valid or not. So a fork there has the same odds as the
        response's own ending had.
        """


@dataclasses.dataclass(frozen=True)
class MethodSettings:
    """What a method takes from the config.

    Attributes:
        fork_samples: Branches at each of a method's own forks.
        forks_per_prompt: Online CE-GRPO's prefix groups for each ordinary one.
        longest_prefix: In tokens.
        prefix_weight: The factor on the advantage of the tokens before a response's first think.
    """

    group_size: int = 4
    fork_samples: int = 4
    advantage: Advantage = grpo
    tie_tolerance: float = 1e-6
    forks_per_prompt: float = 1.0
    selection: Selection = dataclasses.field(default_factory=Selection)
    longest_prefix: float = np.inf
    prefix_weight: float = 1.0

    def advantages(self, rewards: Sequence[float]) -> Values:
        """By the config's `rl.advantage`."""
        return advantages_of(rewards, self.advantage, self.tie_tolerance)


@dataclasses.dataclass(frozen=True)
class Method:
    """How groups are grown and credited. `rl.method` names one, or just its function.

    Attributes:
        function: From `(rollout, prompts, settings)` to groups that have their advantages. A fork that is to train
            in its parent's tree comes after its parent.
        uses_pool: Whether `rl.prefix_share` of its prompts have harvested prefixes. If not, none has a prefix.
        fork_samples: The default of `rl.fork_samples`, for a method that forks its own responses.
        ignores: The config keys that it does not read, so that setting one is refused.
        other_sizes: Any numbers of branches that it asks for beyond the two settings, for `cegrpo fit` to plan with.
        online_share: Of a step's groups, the share that it forks where `harvest.selector` says.
        normalizer: Stands for `rl.normalizer`, if its advantages are made for one.
    """

    function: Callable[[RolloutFn, Sequence[Prompt], MethodSettings], list[Group]]
    uses_pool: bool = True
    fork_samples: int = 0
    ignores: tuple[str, ...] = ()
    other_sizes: tuple[int, ...] = ()
    online_share: float = 0.0
    normalizer: str = ""

    @property
    def selects_events(self) -> bool:
        return self.uses_pool or self.online_share > 0

    @property
    def forks_its_own(self) -> bool:
        return self.fork_samples > 0 or self.online_share > 0
