"""A short comparison: five methods from the quickstart's SFT model, on one budget of generated tokens.

Its three seeds cannot rank them. docs/study.md has a comparison that can.
"""

from typing import Any

from ml_collections import ConfigDict

import cegrpo

METHODS: list[dict[str, Any]] = [
    {"rl.prefix_share": 0.0, "rl.learning_rate": 2e-4},
    {"rl.prefix_share": 0.0, "rl.group_size": 8, "rl.batch_size": 16},
    {"rl.prefixes": "frozen"},
    {"rl.prefixes": "online"},
    {"harvest.selector": "random"},
]


def get_config() -> ConfigDict:
    config = cegrpo.load_config("quickstart")
    config.rl.update(steps=1000, max_tokens=250_000, validate_every=3, save_every=50)
    config.eval.blank_control = False
    return config


def sweep() -> list[dict[str, Any]]:
    """Every method samples 128 responses a step, at the rate, of 1e-4 and 2e-4, that validated better on seed 0."""
    return [method | {"rl.seed": seed} for seed in (1, 2, 3) for method in METHODS]
