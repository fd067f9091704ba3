"""The methods that `rl.method` names."""

import dataclasses
from collections.abc import Callable

from cegrpo.credit import gpo, grpo, grpo_ma, online, tree, vineppo
from cegrpo.credit.interface import Method
from cegrpo.runtime import seams
from cegrpo.runtime.errors import ConfigError
from cegrpo.types import Group

__all__ = ["METHODS", "Method", "load_method", "online_prompts", "resampled"]

_OWN_ADVANTAGE = ("rl.advantage", "rl.divide_by_std")
_GRPO_ONLY = ("rl.resample_rounds", "rl.prefix_weight")
METHODS = {
    "grpo": Method(grpo.credit),
    "tree": Method(
        tree.credit, uses_pool=False, fork_samples=3, ignores=(*_OWN_ADVANTAGE, "rl.resample_rounds"), normalizer="tree"
    ),
    "vineppo": Method(vineppo.credit, uses_pool=False, fork_samples=9, ignores=(*_OWN_ADVANTAGE, *_GRPO_ONLY)),
    "gpo": Method(gpo.credit, uses_pool=False, fork_samples=4, ignores=_GRPO_ONLY, other_sizes=(1,)),
    "grpo_ma": Method(grpo_ma.credit, uses_pool=False, fork_samples=4, ignores=_GRPO_ONLY),
}


def load_method(name: str, prefixes: str, prefix_share: float) -> Method:
    """The method as it runs under these settings of `rl`. Other code asks it, and not them, what it needs."""
    found = seams.load("rl.method", name, METHODS)
    method = found if isinstance(found, Method) else Method(found)
    if not seams.takes(method.function, "rollout", "prompts", "settings"):
        raise ConfigError(f"rl.method={name} must be a function of (rollout, prompts, settings), or a cegrpo.Method")
    if prefix_share == 0:
        return dataclasses.replace(method, uses_pool=False)
    if prefixes == "online":
        return Method(online.credit, uses_pool=False, ignores=("rl.prefix_weight",), online_share=prefix_share)
    return method


def online_prompts(groups: int, online_share: float) -> int:
    """The prompts that give so many groups, of which the others are forks."""
    return max(round(groups * (1 - online_share)), 1)


def resampled(groups: list[Group], more: Callable[[int, int], list[Group]], rounds: int) -> list[Group]:
    """DAPO's dynamic sampling: replaces tied groups with `more(round, count)`. They stay listed, with no weight."""
    if not rounds:
        return groups
    wanted = len(groups)
    for turn in range(1, rounds + 1):
        missing = wanted - sum(not group.tied for group in groups)
        if missing > 0:
            groups = groups + more(turn, missing)
    return [dataclasses.replace(group, weight=0.0) if group.tied else group for group in groups]
