"""Group-relative advantages. CE-GRPO and trajectory GRPO share them, and differ in where a group's trunk ends."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from cegrpo.credit.groups import Explorer, Group, Settings, Start


def credit(explore: Explorer, starts: Sequence[Start], settings: Settings) -> list[Group]:
    return [compared(group, settings) for group in explore(starts, settings.group_size)]


def compared(group: Group, settings: Settings) -> Group:
    return group.credited(advantages(group.rewards, settings.tie_tolerance, settings.divide_by_std))


def advantages(
    rewards: Sequence[float], tie_tolerance: float, divide_by_std: bool = True
) -> Float[np.ndarray, " branches"]:
    """(R - mean) / (std + 1e-6), or exact zeros for a tie, so that rounding noise never becomes an advantage."""
    values = np.array(rewards, np.float64)
    if np.ptp(values) <= tie_tolerance:
        return np.zeros_like(values)
    return (values - values.mean()) / (values.std() + 1e-6 if divide_by_std else 1)
