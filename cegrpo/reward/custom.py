"""A user's own reward function."""

import inspect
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


def named(name: str) -> Any:
    """What `FILE.py:NAME` or `MODULE:NAME` names. This runs the user's code, which may raise anything."""
    place, _, attribute = name.rpartition(":")
    return runpy.run_path(place)[attribute] if place.endswith(".py") else pkgutil.resolve_name(name)


def finite(reward: Any, giver: str, problem: Any) -> float:
    """A user's reward as a float. One NaN would spoil the weights, so it stops the run."""
    if not hasattr(reward, "__float__") or not math.isfinite(reward):
        raise ValueError(f"{giver} gave {reward!r} for problem {problem.id}, not a finite number")
    return float(reward)


def load(name: str) -> RewardFunction:
    """The function that `FILE.py:FUNCTION` or `MODULE:FUNCTION` names, or the built-in reward for an empty name."""
    if not name:
        return total
    try:
        function = named(name)
        inspect.signature(function).bind("response", "problem", "score")
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(
            f"reward.function={name!r} must be FILE.py:NAME or MODULE:NAME, a function of (response, problem, score): "
            f"{type(error).__name__}: {error}"
        ) from error

    def checked(response: str, problem: Any, score: Score) -> float:
        return finite(function(response, problem, score), f"reward.function={name!r}", problem)

    return checked
