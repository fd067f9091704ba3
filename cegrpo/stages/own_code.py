"""Tries the user's own code before hours go into SFT."""

import numpy as np
from ml_collections import ConfigDict

from cegrpo.credit.selectors import Candidate
from cegrpo.runtime.errors import ConfigError
from cegrpo.stages import settings
from cegrpo.tasks.task import Task
from cegrpo.training.losses import LOSSES, require_tokens_apart


def try_out(config: ConfigDict, task: Task) -> None:
    """Calls the selector, the advantage and the loss on made-up input, and refuses what they should not return."""
    if task.reward is not None and config.reward.function == "think_and_box":
        raise ConfigError(
            "reward.function=think_and_box would discard the task's own reward: set it empty. To keep the task's "
            "instruction too, set prompt.instruction=None"
        )
    method_settings, loss = settings.method_settings(config, task), settings.rl_loss(config)
    events = [Candidate(kind, "x = 1", 8 * n, 8 * n + 8, 0.5, 0.1 * n) for n, kind in enumerate(task.kinds, 1)]
    method_settings.selection.choose(events, np.random.default_rng(0))
    method_settings.advantages(np.linspace(0, 1, config.rl.group_size).tolist())
    if config.rl.loss not in LOSSES:
        require_tokens_apart(loss)
