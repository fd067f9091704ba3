"""Qwen3-VL-2B with LoRA on one 16 GB chip. data.root holds the same four files as for `paper`.

The lengths and batches are cut to fit, and the learning rates are those usual for adapters. None has been tuned.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    return {
        "model": {"source": "Qwen/Qwen3-VL-2B-Instruct", "max_image_tokens": 256},
        "lora": {"rank": 16, "tokens": ("<think>", "</think>")},  # The Instruct model never learned those two.
        "prompt": {"max_tokens": 1024},
        "response": {"max_tokens": 2048},
        "train": {"row_lengths": (2048, 3072), "tokens_per_device": 2048},
        "sampler": {"prefill_tokens": 1024},
        "sft": {"batch_size": 8, "learning_rate": 2e-4, "save_every": 10},
        "harvest": {"problems": 200},
        "rl": {"batch_size": 8, "learning_rate": 2e-5, "save_every": 1},
    }


def sweep() -> list[dict[str, Any]]:
    """RL's learning rate, from one SFT model and one harvest."""
    return [{"rl.learning_rate": rate} for rate in (5e-6, 2e-5, 8e-5)]
