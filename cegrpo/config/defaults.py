"""Every config key, with its default. Where the paper has a setting, that is the default."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from cegrpo.reward.score import RewardWeights


def defaults() -> ConfigDict:
    """A locked config: setting a key that it lacks is an error. docs/configs.md explains each key."""
    config = ConfigDict(
        {
            "seed": 0,
            "task": "",
            "model": {
                "source": "Qwen/Qwen3-VL-8B-Instruct",
                "dtype": "auto",
                "attention": "auto",
                "max_image_tokens": 1024,
            },
            "lora": {"rank": 0, "alpha": 32.0, "tokens": ()},
            "prompt": {"instruction": placeholder(str), "max_tokens": 8192},
            "response": {"max_tokens": 8192},
            "data": {
                "root": "",
                "sft": "{root}/sft.jsonl",
                "rl": "{root}/rl.jsonl",
                "validation": "{root}/validation.jsonl",
                "test": "{root}/test.jsonl",
                "prepared": "",
                "mix": {"sft": (), "rl": ()},
                "rl_share": 0.25,
                "limit": {split: placeholder(int) for split in ("sft", "rl", "validation", "test")},
                "theorems": "",
                "filter_traces": True,
                "max_trace_characters": placeholder(int),
            },
            "mesh": {"data": 1, "fsdp": -1, "tensor": 1},
            "hosts": {"timeout_seconds": 1800.0},
            "train": {"row_lengths": (2048, 4096, 8192, 16384), "tokens_per_device": 4096, "remat": True},
            "optimizer": {"b1": 0.9, "b2": 0.999, "epsilon": 1e-8, "weight_decay": 0.0, "max_grad_norm": 1.0},
            "sampler": {
                "slots": placeholder(int),
                "pages": placeholder(int),
                "tensor": placeholder(int),
                "chunk": 64,
                "prefill_tokens": 4096,
                "kept_tokens": placeholder(int),
                "draft_tokens": 3,
                "kernel": "auto",
            },
            "sandbox": {"workers": 0, "cpu_seconds": 2.0, "memory_mb": 512, "require_isolation": True},
            "reward": {"function": "", **dataclasses.asdict(RewardWeights())},
            "sft": _training(epochs=3.0, learning_rate=1e-5, schedule="cosine", warmup=0.03, save_every=50),
            "harvest": {
                "problems": 2000,
                "responses": 2,
                "selector": "paper",
                "margin": 1.0,
                "explore": 0.15,
                "entropy_top_k": 20,
                "max_prefix_share": 0.75,
            },
            "rl": _training(epochs=1.0, learning_rate=1e-6, schedule="constant", warmup=0.0, save_every=10)
            | {
                "seed": placeholder(int),
                "max_tokens": placeholder(int),
                "method": "grpo",
                "group_size": 4,
                "fork_samples": placeholder(int),
                "prefixes": "frozen",
                "refresh_every": 50,
                "prefix_share": 0.5,
                "max_prefix_repeats": 4,
                "temperature": 0.6,
                "top_k": 0,
                "top_p": 1.0,
                "clip_low": 0.2,
                "clip_high": 0.28,
                "updates_per_batch": 1,
                "resample_rounds": 0,
                "normalizer": "group",
                "divide_by_std": True,
                "kl": 0.0,
                "correction_cap": 0.0,
                "tie_tolerance": 1e-6,
                "shuffle_rewards": False,
                "saved_trees": 4,
            },
            "eval": {"blank_control": False},
            "wandb": {"project": ""},
        }
    )
    return config.lock()


def _training(**own: Any) -> dict[str, Any]:
    return {"steps": placeholder(int), "batch_size": 64, "validate_every": 50, "profile_steps": (), **own}
