"""Stops a training stage that is not doing its job. All hosts see the same metrics, and so stop together."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cegrpo.credit import prefixes
from cegrpo.credit.interface import Method
from cegrpo.rollout.rollout import Rollout
from cegrpo.runtime.errors import UserError

IN_A_ROW = 3
PATIENCE = 10  # SFT's steps without an update. RL has a key for it.
_AFTER_NON_FINITE = (
    "The last checkpoint, if there is one, is from before. Look at the learning rate, and at any loss or optimizer "
    "of your own"
)
Row = Mapping[str, Any]
log = logging.getLogger(__name__)


class StageFailed(UserError):
    """Training is getting nowhere, though its settings and inputs were accepted."""


class Health:
    """Is shown the metrics of each step. `earlier` has those of the steps before a resume.

    Attributes:
        non_finite: The latest updates in a row that were skipped. While there are any, the weights are suspect.
    """

    def __init__(self, stage: str, patience: int, earlier: Sequence[Row] = ()) -> None:
        self._stage, self._patience = stage, patience
        self._has_learnt = any(map(_learnt, earlier))
        self._idle = list(itertools.takewhile(lambda row: not _learnt(row), reversed(earlier)))
        self.non_finite = 0

    def see(self, step: int, metrics: Row, last: bool) -> None:
        if skipped := metrics.get("non_finite", 0):
            log.warning("%s step %d: the gradient is not finite, so the weights stay as they were", self._stage, step)
        self.non_finite = skipped + (0 if metrics.get("updates", 1) else self.non_finite)
        self._idle = [] if _learnt(metrics) else [*self._idle, metrics]
        self._has_learnt = self._has_learnt or not self._idle
        stage, idle = self._stage, len(self._idle)
        if self.non_finite >= IN_A_ROW:
            raise StageFailed(
                f"{stage} stopped at step {step}, after {self.non_finite} updates in a row whose gradient was not "
                f"finite. {_AFTER_NON_FINITE}"
            )
        # Groups also tie when the model has learnt all that it can, but then its answers are not all wrong.
        collapsed = not self._has_learnt or _mean(self._idle, "reward/correct") < 0.1
        if (last and not self._has_learnt) or (idle >= self._patience and collapsed):
            when = f"in the last {idle} of {step} steps" if self._has_learnt else f"in {step} step(s)"
            more = ". To wait longer, raise rl.patience" if stage == "rl" and not last else ""
            raise StageFailed(f"{stage} has made no update {when}: {_why_idle(self._idle)}{more}")
        if last and self.non_finite:
            raise StageFailed(
                f"The gradient of {stage}'s last update was not finite, so its weights may be broken. "
                f"{_AFTER_NON_FINITE}. If one batch was at fault, a few more {stage}.steps will show it"
            )


class ForkWatch:
    """Stops a method that forks its own responses and finds no fork, since it would train as another method does."""

    def __init__(self, method: Method) -> None:
        self._method, self._without = method, 0

    def see(self, step: int, rollout: Rollout) -> None:
        """Call it before the update. A run that has forked before may miss a step or two by chance."""
        groups = [group for call in rollout.history for group in call]
        if not self._method.forks_its_own or any(group.prompt.prefix for group in groups):
            self._without = 0
            return
        self._without += 1
        causes = [prefixes.why_unforkable(c, rollout.events(c)) for group in groups for c in group.completions]
        if not self._method.selects_events:  # Only a selector's cut can come too late.
            causes = [prefixes.NO_THINK if cause == prefixes.TOO_LATE else cause for cause in causes]
        message = f"RL could make no fork in step {step}: {prefixes.explain(causes)}"
        if step == 1 or self._without >= IN_A_ROW:
            raise StageFailed(message)
        log.warning("%s", message)


def _learnt(row: Row) -> bool:
    """A KL term makes updates of tied groups too, but only to stay where the policy began."""
    return bool(row.get("updates", 1)) and row.get("grad_norm") != 0 and not (row.get("tied") == 1 and "kl" in row)


def _mean(rows: Sequence[Row], name: str) -> float:
    return float(np.mean([row[name] for row in rows if row.get(name) is not None] or [0]))


def _why_idle(rows: Sequence[Row]) -> str:
    mean = functools.partial(_mean, rows)
    if mean("non_finite"):
        return "its gradient was not finite"
    if not any("reward" in row for row in rows):
        return "none of its rows could be used, and skipped/ has the reasons"
    if mean("tied") < 1:
        return "its loss has no gradient"
    tied = f"the rewards of every group tied, at {mean('reward'):.3g} on average"
    if mean("truncated") > 0.5:
        return f"{tied}. {mean('truncated'):.0%} of the responses were cut short by response.max_tokens"
    if mean("reward/valid") < 0.5:
        return (
            f"{tied}. {1 - mean('reward/valid'):.0%} of the responses were invalid, and trees/ says why: teach the "
            "task's form by SFT, or train with task=freeform"
        )
    return f"{tied}. {mean('reward/correct'):.0%} of the answers were right: check the reward and the references"
