"""Every stage on Geometry3K's real diagrams, with the playground's base model. data.root holds train, val and test.

The warm-up traces come from the published annotations. A model this small learns their form, not their geometry.
"""

from typing import Any

from ml_collections import ConfigDict

import cegrpo


def get_config() -> ConfigDict:
    config = cegrpo.load_config("quickstart")
    config.data.update(
        sft="geometry3k:{root}/train",
        rl="",
        validation="geometry3k:{root}/val",
        test="geometry3k:{root}/test",
        filter_traces=True,
        max_trace_characters=750,  # This model loses count of a long program's lines.
    )
    config.data.limit.update(sft=None, rl=None, validation=64, test=None)
    config.prompt.max_tokens = 256
    config.response.max_tokens = 512
    config.train.update(row_lengths=(512, 768), tokens_per_device=512)
    config.sandbox.require_isolation = True
    config.sft.update(steps=600, batch_size=6, learning_rate=2e-3, validate_every=600, save_every=200)
    config.harvest.problems = 64
    config.rl.update(steps=8, batch_size=8, learning_rate=3e-5, temperature=0.6, validate_every=8)
    config.eval.blank_control = False
    return config


def sweep() -> list[dict[str, Any]]:
    """CE-GRPO and trajectory GRPO."""
    return [{}, {"rl.prefix_share": 0.0, "rl.group_size": 8}]
