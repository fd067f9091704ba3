"""Monte Carlo values at a response's events, for VinePPO and GPO."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from cegrpo.credit.interface import MethodSettings, RolloutFn
from cegrpo.types import Group, Prompt


class Steps(NamedTuple):
    """A response's steps: the first runs up to its first event, and each event begins another.

    Attributes:
        starts: The first token of each.
        changes: The value after each, less the value before.
    """

    starts: list[int]
    changes: Float[np.ndarray, " steps"]


def steps(rollout: RolloutFn, groups: Sequence[Group], settings: MethodSettings) -> list[list[Steps]]:
    """For each branch of each group. A value is the mean reward of fresh completions; at the end it is the reward."""
    forks = [[_forks(rollout, group, branch) for branch in range(len(group.completions))] for group in groups]
    distinct = {fork.path: fork for group in forks for branch in group for fork in branch}
    probes = rollout([*distinct.values()], settings.fork_samples)
    values = {probe.prompt.path: np.mean(probe.rewards) for probe in probes}

    def measured(forks: list[Prompt], reward: float) -> Steps:
        changes = np.diff([*(values[fork.path] for fork in forks), reward])
        changes[np.abs(changes) <= settings.tie_tolerance] = 0
        return Steps([len(fork.prefix) for fork in forks], changes)

    return [list(map(measured, own, group.rewards)) for own, group in zip(forks, groups, strict=True)]


def _forks(rollout: RolloutFn, group: Group, branch: int) -> list[Prompt]:
    """The first is the prompt itself, whose value a group's branches share."""
    starts = sorted({span.start for span in rollout.events(group.completions[branch])} - {0})
    return [group.fork(0, 0), *(group.fork(branch, at) for at in starts)]
