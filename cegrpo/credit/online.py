"""Online CE-GRPO: forks this step's own responses, so that there is no harvest and no prefix is stale."""

import itertools
from collections.abc import Sequence

from cegrpo.credit import grpo, prefixes
from cegrpo.credit.groups import Explorer, Group, Settings, Start


def credit(explore: Explorer, starts: Sequence[Start], settings: Settings) -> list[Group]:
    groups = explore(starts, settings.group_size, keep=True)
    wanted = round(len(groups) * settings.forks_per_prompt)
    groups += explore(_forks(explore, groups, settings)[:wanted], settings.group_size)
    return [grpo.compared(group, settings) for group in groups]


def _forks(explore: Explorer, groups: Sequence[Group], settings: Settings) -> list[Start]:
    """The distinct prefixes, cut as in a harvest. Each prompt has a turn, in random order, before any has another."""
    order = explore.rng.permutation(len(groups))
    responses = {
        (index, branch): prefixes.Response(groups[index].start.problem.id, c.ids, c.entropies, events)
        for branch in range(settings.group_size)
        for index in order
        if not (c := groups[index].completions[branch]).truncated and (events := prefixes.forkable(explore.events(c)))
    }
    cuts = prefixes.cut(list(responses.values()), settings.selector, settings.selection, explore.rng)
    by_prompt: dict[int, dict[tuple[int, ...], Start]] = {index: {} for index in order}
    for (index, branch), prefix in zip(responses, cuts, strict=True):
        if len(prefix.ids) <= settings.longest_prefix:
            by_prompt[index].setdefault(prefix.ids, groups[index].fork(branch, len(prefix.ids)))
    turns = itertools.zip_longest(*(own.values() for own in by_prompt.values()))
    return [fork for turn in turns for fork in turn if fork]
