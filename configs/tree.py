"""`paper`, with the arm that won docs/study.md in place of CE-GRPO: tree credit, with the prefix's weight halved.

A prompt then takes about as many tokens as it does in GRPO with groups of 8. We have not run this on these weights, and
the learning rate is the paper's.
"""

from typing import Any

from ml_collections import ConfigDict

import cegrpo


def get_config() -> ConfigDict:
    config = cegrpo.load_config("paper")
    config.rl.update(method="tree", prefix_weight=0.5)
    return config


def sweep() -> list[dict[str, Any]]:
    """Tree credit, its unbiased form, and trajectory GRPO, all from one SFT model."""
    grpo = {"rl.method": "grpo", "rl.prefix_weight": 1.0, "rl.prefix_share": 0.0, "rl.group_size": 8}
    return [{}, {"rl.prefix_weight": 1.0}, grpo]


def sweep_settings() -> dict[str, Any]:
    """Equal generated tokens, as in the sweep of `paper`."""
    return {"rl.max_tokens": 180_000_000, "rl.epochs": 4.0}
