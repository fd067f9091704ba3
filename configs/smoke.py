"""Every stage on the playground, as briefly as still gives valid responses. It checks an installation."""

from typing import Any

from ml_collections import ConfigDict

import cegrpo


def get_config() -> ConfigDict:
    config = cegrpo.load_config("quickstart")
    config.data.limit.update(sft=128, rl=16, validation=16, test=16)
    config.sampler.update(slots=16, prefill_tokens=64)
    config.sft.update(steps=70, batch_size=3, learning_rate=1.5e-3)
    config.harvest.problems = 16
    config.rl.update(steps=2, batch_size=8)
    config.eval.blank_control = False
    return config


def sweep() -> list[dict[str, Any]]:
    """CE-GRPO and trajectory GRPO."""
    return [{}, {"rl.prefix_share": 0.0}]
