"""Chains of sums, on a model that learns them from nothing in minutes. `chains:2` sets the steps, which are 8 without.

Each step of a chain can go wrong, and SFT leaves 40% of sampled responses right at any depth.
"""

from typing import Any

from cegrpo.playground.chains import depth_of


def get_config(steps: str = "8") -> dict[str, Any]:
    depth = depth_of(steps)
    prompt, response = 16 + 2 * depth, 64 + 8 * depth
    return {
        "task": "cegrpo.playground.chains:TASK",
        "model": {"source": "playground:small", "max_image_tokens": 4},
        "prompt": {"max_tokens": prompt},
        "response": {"max_tokens": response},
        "data": {
            **{split: f"playground:chains{depth}-{split}" for split in ("sft", "rl", "validation", "test")},
            "limit": {"rl": 256},
            "filter_traces": False,  # The teacher's slips are what RL is to correct.
        },
        "reward": {"invalid": 0.0},
        "train": {"row_lengths": (128, 256), "tokens_per_device": 1024, "remat": False},
        "sampler": {"slots": 64, "chunk": 64, "prefill_tokens": 1024, "draft_tokens": 0},
        "sft": {"steps": 1500, "batch_size": 16, "learning_rate": 5e-3, "validate_every": 500, "save_every": 500},
        "harvest": {"problems": 64},
        "rl": {"steps": 16, "batch_size": 32, "learning_rate": 5e-4, "temperature": 1.0, "validate_every": 4},
    }


def sweep() -> list[dict[str, Any]]:
    """CE-GRPO, trajectory GRPO and tree credit, with nothing tuned. docs/study.md has a fair comparison."""
    return [{}, {"rl.prefix_share": 0.0, "rl.group_size": 8, "rl.batch_size": 16}, {"rl.method": "tree"}]
