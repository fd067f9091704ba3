"""GPO (arXiv 2509.16456): cuts a response before the step whose value changes most, and trains a new group there."""

from collections.abc import Sequence

import numpy as np

from cegrpo.credit import grpo, values
from cegrpo.credit.groups import Explorer, Group, Settings, Start


def credit(explore: Explorer, starts: Sequence[Start], settings: Settings) -> list[Group]:
    drafts = explore(starts, 1, keep=True)
    critical = [
        draft.fork(0, steps.starts[np.abs(steps.changes).argmax()])
        for draft, (steps,) in zip(drafts, values.steps(explore, drafts, settings), strict=True)
    ]
    return grpo.credit(explore, critical, settings)
