"""Qwen3-VL-8B with the paper's settings, which are the defaults.

data.root must hold sft.jsonl (with traces), rl.jsonl, validation.jsonl and test.jsonl. With data.prepared set, the
paper's mixes replace the first two. For the paper's baseline, trajectory GRPO,
add --config.rl.prefix_share=0 --config.rl.group_size=8.
"""

from typing import Any


def get_config() -> dict[str, Any]:
    sft = "multimath_geo=4974 multimath=4227 pgps9k=2618 unigeo=2313 formalgeo7k=1931 geosym=1183"
    sft += " geo170k=816 geoaux=240"
    rl = "geosym_hard=8450 pgps9k_pool=2000 geoqa_pool=1000"  # The paper gives their total, but not their shares.
    return {"model": {"source": "Qwen/Qwen3-VL-8B-Instruct"}, "data": {"mix": {"sft": sft.split(), "rl": rl.split()}}}


def sweep() -> list[dict[str, Any]]:
    """CE-GRPO, trajectory GRPO, and the ablations of the selector, all from one SFT model."""
    selectors = [{"harvest.selector": name} for name in ("random", "entropy", "structure")]
    return [{}, {"rl.prefix_share": 0.0, "rl.group_size": 8}, *selectors]
