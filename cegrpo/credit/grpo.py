"""GRPO, and with a pool of prefixes CE-GRPO: the two differ only in where a group's trunk ends."""

from collections.abc import Sequence

from cegrpo.credit.interface import MethodSettings, RolloutFn
from cegrpo.types import Group, Prompt


def credit(rollout: RolloutFn, prompts: Sequence[Prompt], settings: MethodSettings) -> list[Group]:
    groups = rollout(prompts, settings.group_size)
    return [group.with_advantages(settings.advantages(group.rewards)) for group in groups]
