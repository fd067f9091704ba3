"""GRPO, and with a pool of prefixes CE-GRPO: the two differ only in where a group's trunk ends."""

from collections.abc import Sequence

from cegrpo.credit.interface import MethodSettings, RolloutFn
from cegrpo.types import Group, Prompt


def credit(rollout: RolloutFn, prompts: Sequence[Prompt], settings: MethodSettings) -> list[Group]:
    groups = rollout(prompts, settings.group_size)
    groups = [group.with_advantages(settings.advantages(group.rewards)) for group in groups]
    if settings.prefix_weight == 1:
        return groups
    return [group if group.prompt.prefix else _discounted(rollout, group, settings.prefix_weight) for group in groups]


def _discounted(rollout: RolloutFn, group: Group, weight: float) -> Group:
    """With that weight on what comes before each response's first think."""
    discounted = [advantages.copy() for advantages in group.token_advantages]
    for completion, advantages in zip(group.completions, discounted, strict=True):
        if openings := rollout.openings(completion):
            advantages[: openings[0]] *= weight
    return group.with_advantages(discounted)
