"""The whole method on the playground, in minutes on two CPU cores."""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "model": {"source": "playground", "max_image_tokens": 16},
        "prompt": {"max_tokens": 64},
        "response": {"max_tokens": 320},
        "data": {
            "sft": "playground:sft",
            "rl": "playground:rl",
            "validation": "playground:validation",
            "test": "playground:test",
            "limit": {"sft": 640, "rl": 400, "validation": 128, "test": 320},
            "filter_traces": False,  # The teacher's wrong habits are what RL is to correct.
        },
        "train": {"row_lengths": (384,), "tokens_per_device": 768, "remat": False},
        "sampler": {"slots": 32, "chunk": 32, "prefill_tokens": 1024},
        "sandbox": {"require_isolation": False},  # So that it runs on any laptop. What the kernel offers is still used.
        "sft": {"steps": 150, "batch_size": 12, "learning_rate": 1e-3, "validate_every": 150},
        "harvest": {"problems": 192},
        "rl": {"steps": 30, "batch_size": 32, "learning_rate": 1e-4, "temperature": 0.7, "validate_every": 10},
        "eval": {"blank_control": True},
    }


def sweep() -> list[dict[str, Any]]:
    """CE-GRPO, trajectory GRPO, and the two controls: prefixes alone, and shuffled rewards."""
    return [{}, {"rl.prefix_share": 0.0, "rl.group_size": 8}, {"rl.prefix_share": 1.0}, {"rl.shuffle_rewards": True}]
