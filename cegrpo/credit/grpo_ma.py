"""GRPO-MA (arXiv 2509.24494): several thoughts for a prompt, and several answers for each thought.

A thought is a response up to the end of its last event. An invalid response is all thought, and is worth its reward.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cegrpo.credit import grpo
from cegrpo.credit.groups import Explorer, Group, Settings, Start


def credit(explore: Explorer, starts: Sequence[Start], settings: Settings) -> list[Group]:
    thoughts = explore(starts, settings.group_size, keep=True)
    # A response's own answer is left out: it is known to be valid, and so is no fair sample.
    ends = [
        group.fork(branch, events[-1].end)
        for group in thoughts
        for branch, completion in enumerate(group.completions)
        if (events := explore.events(completion)) and events[-1].end < len(completion.ids)
    ]
    answers = explore(ends, settings.fork_samples)
    return [
        credited
        for group in thoughts
        for credited in _family(group, [a for a in answers if a.start.place[:-2] == group.start.place], settings)
    ]


def _family(thoughts: Group, answers: Sequence[Group], settings: Settings) -> list[Group]:
    """Compares a prompt's thoughts by their answers' mean, and all its answers with each other."""

    def compare(rewards: Sequence[float]) -> np.ndarray:
        return grpo.advantages(rewards, settings.tie_tolerance, settings.divide_by_std)

    values, lengths = list(thoughts.rewards), [len(completion.ids) for completion in thoughts.completions]
    for group in answers:
        branch, end = group.start.place[-2:]
        values[branch], lengths[branch] = float(np.mean(group.rewards)), end
    family = [dataclasses.replace(thoughts, credit=list(map(np.full, lengths, compare(values))))]
    if answers:
        advantages = compare([reward for group in answers for reward in group.rewards]).reshape(len(answers), -1)
        # Together, the answers weigh as much as the thoughts.
        family += [dataclasses.replace(g, share=1 / len(answers)) for g in map(Group.credited, answers, advantages)]
    return family
