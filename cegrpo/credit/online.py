"""Online CE-GRPO: forks this step's own responses, so that there is no harvest and no prefix is stale."""

import itertools
from collections.abc import Sequence

from cegrpo.credit import prefixes
from cegrpo.credit.interface import MethodSettings, RolloutFn
from cegrpo.types import Group, Prompt


def credit(rollout: RolloutFn, prompts: Sequence[Prompt], settings: MethodSettings) -> list[Group]:
    groups = rollout(prompts, settings.group_size, keep=True)
    wanted = round(len(groups) * settings.forks_per_prompt)
    groups += rollout(_forks(rollout, groups, settings)[:wanted], settings.group_size)
    return [group.with_advantages(settings.advantages(group.rewards)) for group in groups]


def _forks(rollout: RolloutFn, groups: Sequence[Group], settings: MethodSettings) -> list[Prompt]:
    """The distinct prefixes, cut as in a harvest. Each prompt has a turn, in random order, before any has another."""
    order, responses = rollout.rng.permutation(len(groups)), {}
    for branch, index in itertools.product(range(settings.group_size), order):
        completion = groups[index].completions[branch]
        if response := prefixes.forkable(groups[index].prompt.problem, completion, rollout.events(completion)):
            responses[index, branch] = response

    cuts = prefixes.cut(list(responses.values()), settings.selection, rollout.rng)
    by_prompt: dict[int, dict[tuple[int, ...], Prompt]] = {index: {} for index in order}
    for (index, branch), prefix in zip(responses, cuts, strict=True):
        if len(prefix.ids) <= settings.longest_prefix:
            by_prompt[index].setdefault(prefix.ids, groups[index].fork(branch, len(prefix.ids)))
    turns = itertools.zip_longest(*(forks.values() for forks in by_prompt.values()))
    return [fork for turn in turns for fork in turn if fork]
