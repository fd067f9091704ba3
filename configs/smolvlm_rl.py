"""SmolVLM-256M, trained by RL alone on questions about the labels in real diagrams. It is sized for a CPU.

data.root holds Geometry3K's train, val and test. docs/results.md has the result.
"""

from typing import Any

SOURCE = "geometry3k_labels:{root}"


def get_config() -> dict[str, Any]:
    return {
        "task": "freeform",
        "model": {"source": "HuggingFaceTB/SmolVLM-256M-Instruct", "max_image_tokens": 64},
        "lora": {"rank": 16},
        "prompt": {"instruction": "Answer yes or no.", "max_tokens": 112},
        "response": {"max_tokens": 32},
        "reward": {"invalid": 0.0},
        "data": {"sft": "", "rl": SOURCE, "validation": SOURCE, "test": SOURCE},
        "train": {"row_lengths": (128, 192), "tokens_per_device": 128, "remat": False},  # A row holds one group.
        "sampler": {"slots": 32, "chunk": 8, "prefill_tokens": 512, "draft_tokens": 0},
        "sft": {"steps": 0},
        "rl": {
            "steps": 30,
            "batch_size": 8,
            "group_size": 8,
            "learning_rate": 2e-4,
            "warmup": 0.1,
            "temperature": 1.0,
            "prefix_share": 0.0,  # A few tokens have no event to fork at.
            "validate_every": 30,
            "save_every": 5,
        },
        "eval": {"blank_control": True},
    }


def sweep() -> list[dict[str, Any]]:
    """GRPO, and the control with shuffled rewards."""
    return [{}, {"rl.shuffle_rewards": True}]
