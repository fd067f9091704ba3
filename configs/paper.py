"""Qwen3-VL-8B with the paper's settings, which are the defaults.

data.root must hold sft.jsonl (with traces), rl.jsonl, validation.jsonl and test.jsonl. For the paper's baseline,
trajectory GRPO, add --config.rl.prefix_share=0 --config.rl.group_size=8.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {"model": {"source": "Qwen/Qwen3-VL-8B-Instruct"}}


def sweep() -> list[dict[str, Any]]:
    """CE-GRPO, trajectory GRPO, and the ablations of the selector, all from one SFT model."""
    selectors = [{"harvest.selector": name} for name in ("random", "entropy", "structure")]
    return [{}, {"rl.prefix_share": 0.0, "rl.group_size": 8}, *selectors]
