"""What goes into the sampler and what comes out: token ids, never text."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from cegrpo.trees import Trunk


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """A number of branches to grow from one trunk.

    Attributes:
        seed: With a branch's number, all that its random draws depend on.
        max_new_tokens: A limit below the decoding's own.
        keep: Keeps each completion's cache, so that a fork of it needs no prefill.
        parent: The completion that this forks.
    """

    trunk: Trunk
    branches: int = 1
    seed: tuple[int, ...] = ()
    max_new_tokens: int | None = None
    keep: bool = False
    parent: "Completion | None" = None

    def __post_init__(self) -> None:
        if self.branches < 1 or (self.max_new_tokens is not None and self.max_new_tokens < 1):
            raise ValueError("A request needs at least one branch and room for one token")


@dataclasses.dataclass(frozen=True, eq=False)
class Completion:
    """One branch. Its last id is a stop token, unless it is `truncated`."""

    trunk: Trunk
    ids: Int[np.ndarray, " length"]
    logprobs: Float[np.ndarray, " length"]
    entropies: Float[np.ndarray, " length"]
    truncated: bool

    def fork(self, at: int, branches: int = 1, seed: tuple[int, ...] = ()) -> Request:
        """A request for other ways to go on after the first `at` tokens."""
        if not 0 <= at < len(self.ids):
            raise ValueError(f"Cannot fork a completion of {len(self.ids)} tokens at {at}")
        return Request(self.trunk.extend(self.ids[:at]), branches, seed, parent=self)
