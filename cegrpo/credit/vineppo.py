"""VinePPO (arXiv 2410.01679): a step's advantage is the change in value across it. Only the response is trained."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cegrpo.credit import values
from cegrpo.credit.interface import MethodSettings, RolloutFn
from cegrpo.types import Group, Prompt


def credit(rollout: RolloutFn, prompts: Sequence[Prompt], settings: MethodSettings) -> list[Group]:
    groups = rollout(prompts, settings.group_size, keep=True)
    return list(map(_by_token, groups, values.steps(rollout, groups, settings)))


def _by_token(group: Group, branches: Sequence[values.Steps]) -> Group:
    advantages = [
        np.repeat(steps.changes, np.diff([*steps.starts, len(completion.ids)]))
        for completion, steps in zip(group.completions, branches, strict=True)
    ]
    return dataclasses.replace(group, token_advantages=advantages)
