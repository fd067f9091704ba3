"""What a user's reward may return: a number or a dict of them, at once or from an `async` function."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cegrpo.runtime import seams
from cegrpo.runtime.errors import UserError
from cegrpo.types import Problem, Score

# Of a whole response, its problem and the task's score.
RewardFunction = Callable[[str, Problem, Score], Any]
TOTALS = ("total", "overall")
BUILT_IN_TERMS = ("valid", "correct", "action_rate", "duplicate", "repetition", "leak")


class Reward(NamedTuple):
    """`terms` are logged, each as `reward/NAME`."""

    total: float
    terms: Mapping[str, float]


def score_total(response: str, problem: Problem, score: Score) -> float:
    return score.total


def load_reward(name: str) -> RewardFunction:
    """What `reward.function` names. With none, the reward is the task's."""
    return seams.load_function("reward.function", name, {"": score_total}, "response", "problem", "score")


async def as_reward(given: Any, giver: str, problem: Problem) -> Reward:
    """One NaN would spoil the weights, so anything but finite numbers stops the run."""
    if inspect.isawaitable(given):
        given = await given
    entries = dict(given) if isinstance(given, Mapping) else {"total": given}
    total = next((name for name in TOTALS if name in entries), None)
    if total is None:
        raise UserError(f"{giver} gave a dict of {', '.join(map(str, entries))}, which needs a `total` or an `overall`")
    for name, value in entries.items():
        if name in BUILT_IN_TERMS:
            raise UserError(f"{giver} gave an entry {name!r}, but reward/{name} is a built-in metric: rename it")
        if not hasattr(value, "__float__") or not math.isfinite(value):
            what = repr(value) if name == total else f"{name}={value!r}"
            raise UserError(f"{giver} gave {what:.200} for problem {problem.id}, not a finite number")
    return Reward(float(entries.pop(total)), {str(name): float(value) for name, value in entries.items()})
