"""From one group's rewards to its advantages."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from cegrpo.runtime.errors import UserError

Values = Float[np.ndarray, " branches"]
Advantage = Callable[[Values], Any]


def grpo(rewards: Values) -> Values:
    return centred(rewards) / (rewards.std() + 1e-6)


def centred(rewards: Values) -> Values:
    """Dr. GRPO's, which `rl.divide_by_std=False` chooses."""
    return rewards - rewards.mean()


def rloo(rewards: Values) -> Values:
    """Each reward less the mean of the others."""
    return centred(rewards) * len(rewards) / max(len(rewards) - 1, 1)


ADVANTAGES: dict[str, Advantage] = {"grpo": grpo, "rloo": rloo}


def advantages_of(rewards: Sequence[float], function: Advantage = grpo, tie_tolerance: float = 1e-6) -> Values:
    """What `function` gives, checked. Rounding noise never becomes an advantage: rewards that tie are made equal."""
    values = np.array(rewards, np.float64)
    tied = np.ptp(values) <= tie_tolerance
    if tied:
        values[:] = values[0]
    advantages = np.array(function(values), np.float64)
    if advantages.shape != values.shape or not np.isfinite(advantages).all():
        raise UserError(f"rl.advantage gave {advantages} for the rewards {[*rewards]}, not a finite number for each")
    if tied:  # Even the mean of equal numbers is rounded.
        advantages[np.abs(advantages) < 1e-6 * max(abs(values[0]), 1)] = 0
    return advantages
