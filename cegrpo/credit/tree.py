"""Tree credit: each response is cut as its first think opens, and given more endings from there.

A prefix's advantage is its endings' mean reward against the other prefixes', and an ending's is its reward against its
siblings'. With a prefix weight of 1, the expected gradient is that of the expected reward. Three things keep it so:
whether and where a response is cut follows from the tokens before the cut alone, no baseline holds the reward that it
is set against, and nothing is divided by a figure that was sampled. As for any method, top-k, top-p and a second update
on one batch bring a bias of their own.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cegrpo.credit.advantages import Values, advantages_of, rloo
from cegrpo.credit.interface import MethodSettings, RolloutFn
from cegrpo.types import Group, Prompt


def credit(rollout: RolloutFn, prompts: Sequence[Prompt], settings: MethodSettings) -> list[Group]:
    groups = rollout(prompts, settings.group_size, keep=True)
    cuts = []
    for group in groups:
        for branch, completion in enumerate(group.completions):
            if openings := rollout.openings(completion):
                cuts.append(group.fork(branch, openings[0]))
    forks: dict[tuple[int, ...], dict[int, Group]] = {group.prompt.path: {} for group in groups}
    for fork in rollout(cuts, settings.fork_samples):
        *parent, branch, _ = fork.prompt.path
        forks[tuple(parent)][branch] = fork
    return [credited for group in groups for credited in _credit_tree(group, forks[group.prompt.path], settings)]


def _credit_tree(group: Group, forks: dict[int, Group], settings: MethodSettings) -> list[Group]:
    """`forks` are by branch. A response without one is all prefix, and is worth its own reward."""

    def against_the_others(rewards: Sequence[float]) -> Values:
        return advantages_of(rewards, rloo, settings.tie_tolerance)

    endings = [[reward] for reward in group.rewards]
    for branch, fork in forks.items():
        endings[branch] += fork.rewards
    of_prefixes = against_the_others([float(np.mean(rewards)) for rewards in endings])

    of_responses, credited_forks = [], []
    for branch, completion in enumerate(group.completions):
        advantages = np.full(len(completion.ids), of_prefixes[branch])
        if branch in forks:
            # Together, a prefix's endings count as much as one response's would.
            own, *others = against_the_others(endings[branch]) / len(endings[branch])
            cut = len(forks[branch].prompt.prefix)
            advantages[:cut] *= settings.prefix_weight
            advantages[cut:] = own
            credited_forks.append(forks[branch].with_advantages(others))
        of_responses.append(advantages)
    return [dataclasses.replace(group, token_advantages=of_responses), *credited_forks]
