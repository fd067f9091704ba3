"""Group-relative advantages. CE-GRPO and trajectory GRPO share them, and differ in where a group's trunk ends."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from cegrpo.credit.groups import Group
from cegrpo.trees import Branch, Tree


def advantages(rewards: Sequence[float], tie_tolerance: float) -> Float[np.ndarray, " branches"]:
    """(R - mean) / (std + 1e-6), or exact zeros for a tie, so that rounding noise never becomes an advantage."""
    values = np.array(rewards, np.float64)
    if np.ptp(values) <= tie_tolerance:
        return np.zeros_like(values)
    return (values - values.mean()) / (values.std() + 1e-6)


def trees(groups: Sequence[Group], tie_tolerance: float) -> list[Tree]:
    """Weights each token by its branch's advantage, over the group's generated tokens and the number of groups.

    A branch with no advantage adds no gradient, so it is left out, and with it any tied group. Both still count in
    those two numbers.
    """
    result = []
    for group in groups:
        normalizer = sum(len(completion.ids) for completion in group.completions) * len(groups)
        branches = tuple(
            Branch(completion.ids, advantage / normalizer, completion.logprobs)
            for completion, advantage in zip(group.completions, advantages(group.rewards, tie_tolerance), strict=True)
            if advantage
        )
        if branches:
            result.append(Tree(group.completions[0].trunk, branches))
    return result
