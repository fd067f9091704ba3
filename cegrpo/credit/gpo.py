"""GPO (arXiv 2509.16456): cuts a response before the step whose value changes most, and trains a new group there."""

from collections.abc import Sequence

import numpy as np

from cegrpo.credit import grpo, values
from cegrpo.credit.interface import MethodSettings, Rollout
from cegrpo.types import Group, Prompt


def credit(rollout: Rollout, prompts: Sequence[Prompt], settings: MethodSettings) -> list[Group]:
    drafts = rollout(prompts, 1, keep=True)
    critical = [
        draft.fork(0, steps.starts[np.abs(steps.changes).argmax()])
        for draft, (steps,) in zip(drafts, values.steps(rollout, drafts, settings), strict=True)
    ]
    return grpo.credit(rollout, critical, settings)
