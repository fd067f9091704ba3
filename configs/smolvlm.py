"""SmolVLM-256M, tuned in full on Geometry3K, sized for two CPU cores. data.root holds train, val and test."""

from ml_collections import ConfigDict

import cegrpo


def get_config() -> ConfigDict:
    config = cegrpo.load_config("geometry3k")
    config.model.update(source="HuggingFaceTB/SmolVLM-256M-Instruct", max_image_tokens=64)
    # The standard instruction is 811 of this model's tokens, and would more than double every example.
    config.prompt.instruction = "Redraw the diagram in <perception>, give a PLAN, reason in events, then <answer>."
    config.data.max_trace_characters = 700
    config.data.limit.update(sft=320, rl=64, validation=16, test=64)
    config.response.max_tokens = 448
    config.train.update(row_lengths=(1024, 2048), tokens_per_device=1024)
    config.sampler.update(slots=32, chunk=16, prefill_tokens=1024)
    config.sft.update(steps=56, batch_size=4, learning_rate=3e-4, validate_every=56, save_every=14)
    config.harvest.problems = 16
    config.rl.update(steps=4, batch_size=8, learning_rate=1e-5, validate_every=4, save_every=2)
    return config


def sweep() -> list[dict[str, float]]:
    """CE-GRPO and trajectory GRPO."""
    return [{}, {"rl.prefix_share": 0.0}]
