"""The sizes of the published models, so that a run can be planned with no download."""

import re
from typing import Any

_TEXT_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_VISION_KEYS = ("depth", "hidden_size", "intermediate_size", "deepstack_visual_indexes")
_SMALL_TOWER, _LARGE_TOWER = (24, 1024, 4096, (5, 11, 17)), (27, 1152, 4304, (8, 16, 24))
_SIZES = {
    "2B": ((28, 2048, 6144, 16), _SMALL_TOWER, True),
    "4B": ((36, 2560, 9728, 32), _SMALL_TOWER, True),
    "8B": ((36, 4096, 12288, 32), _LARGE_TOWER, False),
    "32B": ((64, 5120, 25600, 64), _LARGE_TOWER, False),
}


def published_config(hub_id: str) -> dict[str, Any] | None:
    """As much of a published model's config.json as `build` reads."""
    match = re.fullmatch(rf"Qwen/Qwen3-VL-({'|'.join(_SIZES)})-Instruct", hub_id)
    if not match:
        return None
    text, vision, tied = _SIZES[match[1]]
    shared_text = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6}
    rope = {"rope_theta": 5_000_000, "mrope_section": (24, 20, 20)}
    patches = {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304}
    return {
        "model_type": "qwen3_vl",
        "tie_word_embeddings": tied,
        "text_config": dict(zip(_TEXT_KEYS, text, strict=True), **shared_text, rope_parameters=rope),
        "vision_config": dict(zip(_VISION_KEYS, vision, strict=True), **patches, num_heads=16, out_hidden_size=text[1]),
    }
