"""A user's own reward function."""

import math
import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

from cegrpo.reward.score import Score

# (whole response, its Problem, the built-in Score) -> reward
RewardFunction = Callable[[str, Any, Score], float]


def total(response: str, problem: Any, score: Score) -> float:
    """The built-in reward."""
    return score.total


def load(name: str) -> RewardFunction:
    """The function that `FILE.py:FUNCTION` or `MODULE:FUNCTION` names, or the built-in reward for an empty name."""
    if not name:
        return total
    place, _, attribute = name.rpartition(":")
    try:
        function = runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)
    except (OSError, ImportError, AttributeError, KeyError, ValueError) as error:
        raise ValueError(f"reward.function={name!r} is no FILE.py:FUNCTION or MODULE:FUNCTION: {error!r}") from error
    if not callable(function):
        raise ValueError(f"reward.function={name!r} is not a function")

    def checked(response: str, problem: Any, score: Score) -> float:
        reward = function(response, problem, score)
        if not hasattr(reward, "__float__") or not math.isfinite(reward):
            raise ValueError(f"reward.function={name!r} gave {reward!r} for problem {problem.id}, not a finite number")
        return float(reward)

    return checked
