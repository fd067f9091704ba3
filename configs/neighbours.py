"""Short runs of VinePPO, GPO and GRPO-MA on the playground, from the quickstart's SFT model."""

from typing import Any

from ml_collections import ConfigDict

import cegrpo


def get_config() -> ConfigDict:
    config = cegrpo.load_config("study")
    config.rl.update(prefix_share=0.0, fork_samples=2, batch_size=16, max_tokens=300_000, validate_every=1000)
    return config


def sweep() -> list[dict[str, Any]]:
    """Each validates only at its end, so that its last weights are the ones tested."""
    return [{"rl.method": method} for method in ("vineppo", "gpo", "grpo_ma")]
