"""Trees of tokens: a trunk, which is a prompt and perhaps the start of a response, and branches that grow from it."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int


@dataclasses.dataclass(frozen=True, eq=False)
class Trunk:
    """Context that branches share. It ends in a text token, from which they are predicted.

    Attributes:
        image_at: The indices of the image's tokens.
        features: The frozen tower's output for each of those tokens.
    """

    ids: Int[np.ndarray, " length"]
    positions: Int[np.ndarray, "length axes"]
    image_at: Int[np.ndarray, " image_tokens"]
    features: Float[np.ndarray, "image_tokens streams width"]

    def __len__(self) -> int:
        return len(self.ids)

    def extend(self, ids: Int[np.ndarray, " more"]) -> "Trunk":
        """This trunk followed by text tokens."""
        positions = self.positions[-1] + np.arange(1, len(ids) + 1, dtype=np.int32)[:, None]
        return dataclasses.replace(
            self, ids=np.concatenate([self.ids, ids]), positions=np.concatenate([self.positions, positions])
        )


# Stands for a trunk that another host holds, or that is needed no more. Being empty, it is false.
NO_TRUNK = Trunk(*[np.zeros(0, np.int32)] * 4)


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """One or more tokens to train on, and the branches that go on from their end.

    Attributes:
        weight: The factor on each token's term of the objective: its advantage over its normalizer.
        logprobs: The sampler's, if the tokens were sampled.
        kl_weight: The factor on each token's KL term: 1 over its normalizer.
    """

    ids: Int[np.ndarray, " length"]
    weight: float
    logprobs: Float[np.ndarray, " length"] | None = None
    branches: tuple["Branch", ...] = ()
    kl_weight: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    trunk: Trunk
    branches: tuple[Branch, ...]

    def walk(self) -> Iterator[tuple[Branch, int]]:
        """Every branch, depth-first and at any depth, with the number of tokens between the trunk and it."""
        waiting = [(branch, 0) for branch in reversed(self.branches)]
        while waiting:
            branch, depth = waiting.pop()
            yield branch, depth
            waiting += [(below, depth + len(branch.ids)) for below in reversed(branch.branches)]
