"""GPO (arXiv 2509.16456): cuts a response before the step whose value changes most, and trains a new group there."""

from collections.abc import Sequence

import numpy as np

from cegrpo.credit import grpo, values
from cegrpo.credit.interface import MethodSettings, RolloutFn
from cegrpo.types import Group, Prompt


def credit(rollout: RolloutFn, prompts: Sequence[Prompt], settings: MethodSettings) -> list[Group]:
    originals = rollout(prompts, 1, keep=True)
    critical = [
        original.fork(0, steps.starts[np.abs(steps.changes).argmax()])
        for original, (steps,) in zip(originals, values.steps(rollout, originals, settings), strict=True)
    ]
    return grpo.credit(rollout, critical, settings)
