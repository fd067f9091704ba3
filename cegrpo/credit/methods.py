"""The methods that `rl.method` names. To add one, write its `credit` function and list it here."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ml_collections import ConfigDict

from cegrpo.credit import gpo, grpo, grpo_ma, online, vineppo
from cegrpo.credit.groups import Explorer, Group, Settings, Start

Credit = Callable[[Explorer, Sequence[Start], Settings], list[Group]]


class Method(NamedTuple):
    """`fork_samples` is that key's default, as the method's authors chose it, or 0 if it makes no forks."""

    credit: Credit
    fork_samples: int = 0


class Sampling(NamedTuple):
    """One of a method's calls of its explorer, for `cegrpo fit` to compile."""

    name: str
    branches: int
    forks: bool
    keeps: bool


METHODS = {
    "grpo": Method(grpo.credit),
    "vineppo": Method(vineppo.credit, fork_samples=9),
    "gpo": Method(gpo.credit, fork_samples=4),
    "grpo_ma": Method(grpo_ma.credit, fork_samples=4),
}


def is_online(rl: ConfigDict) -> bool:
    return rl.method == "grpo" and rl.prefix_share > 0 and rl.prefixes == "online"


def needs_pool(rl: ConfigDict) -> bool:
    """Whether RL starts from a harvest."""
    return rl.method == "grpo" and rl.prefix_share > 0 and rl.prefixes != "online"


def credit(rl: ConfigDict) -> Credit:
    return online.credit if is_online(rl) else METHODS[rl.method].credit


def fork_samples(rl: ConfigDict) -> int:
    return rl.fork_samples or METHODS[rl.method].fork_samples


def prompts(rl: ConfigDict, groups: int) -> int:
    """The prompts that give so many groups. Online, the others are forks."""
    return max(round(groups * (1 - rl.prefix_share)), 1) if is_online(rl) else groups


def samplings(rl: ConfigDict) -> list[Sampling]:
    if not (METHODS[rl.method].fork_samples or is_online(rl)):
        return [Sampling("RL", rl.group_size, forks=False, keeps=False)]
    first = Sampling("RL", 1 if rl.method == "gpo" else rl.group_size, forks=False, keeps=True)
    sizes = {"grpo": {rl.group_size}, "gpo": {fork_samples(rl), rl.group_size}}.get(rl.method, {fork_samples(rl)})
    return [first, *(Sampling(f"forks of {size}", size, forks=True, keeps=False) for size in sorted(sizes))]


def resampled(groups: list[Group], more: Callable[[int, int], list[Group]], rounds: int) -> list[Group]:
    """DAPO's dynamic sampling: replaces tied groups with `more(round, count)`. They stay listed, with no share."""
    wanted = len(groups)
    for turn in range(1, rounds + 1):
        if (missing := wanted - sum(not group.tied for group in groups)) > 0:
            groups = groups + more(turn, missing)
    return [dataclasses.replace(group, share=0.0) if rounds and group.tied else group for group in groups]
