"""Reads Qwen3-VL's config.json, as transformers 4.57 and 5 write it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from flaxvlm.decoder import DecoderConfig
from flaxvlm.rotary import Rotary, frequencies


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    depth: int
    width: int
    mlp_width: int
    heads: int
    patch_size: int
    frames: int  # A still image is repeated this often inside each patch.
    merge: int  # A token is `merge` x `merge` patches.
    table_side: int  # Of the square table of learned positions.
    deepstack_blocks: tuple[int, ...]
    out_width: int
    rotary: Rotary


def decoder_config(config: dict[str, Any]) -> DecoderConfig:
    text = config["text_config"]
    rope = {"rope_theta": text.get("rope_theta")} | (text.get("rope_parameters") or text["rope_scaling"])
    _require(text, "hidden_act", "silu")
    _require(text, "attention_bias", False)
    _require(rope, "rope_type", "default")
    if rope.get("type") != "mrope":  # The older name of rope_type, under which "mrope" means no scaling too.
        _require(rope, "type", "default")
    _require(rope, "mrope_interleaved", True)
    if rope["rope_theta"] is None:
        raise ValueError("config.json states no rope_theta, and versions of transformers differ on its default")
    half = text["head_dim"] // 2
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        layers=text["num_hidden_layers"],
        width=text["hidden_size"],
        mlp_width=text["intermediate_size"],
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        head_dim=text["head_dim"],
        epsilon=text["rms_norm_eps"],
        rotary=Rotary(frequencies(rope["rope_theta"], half), interleaved_axes(half, rope["mrope_section"])),
        tied=config.get("tie_word_embeddings", False),  # The flag in text_config does not decide.
    )


def interleaved_axes(count: int, sections: Sequence[int]) -> tuple[int, ...]:
    """M-RoPE: frequencies take time, height and width in turn, and time alone once a section is used up."""
    return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(count))


def vision_config(config: dict[str, Any]) -> VisionConfig:
    vision = config["vision_config"]
    _require(vision, "hidden_act", "gelu_pytorch_tanh")
    quarter = vision["hidden_size"] // vision["num_heads"] // 4
    base = (vision.get("rope_parameters") or {}).get("rope_theta", 10_000)
    return VisionConfig(
        depth=vision["depth"],
        width=vision["hidden_size"],
        mlp_width=vision["intermediate_size"],
        heads=vision["num_heads"],
        patch_size=vision["patch_size"],
        frames=vision["temporal_patch_size"],
        merge=vision["spatial_merge_size"],
        table_side=round(vision["num_position_embeddings"] ** 0.5),
        deepstack_blocks=tuple(vision["deepstack_visual_indexes"]),
        out_width=vision["out_hidden_size"],
        rotary=Rotary(frequencies(base, quarter) * 2, (0,) * quarter + (1,) * quarter),
    )


def _require(section: dict[str, Any], key: str, value: Any) -> None:
    if section.get(key, value) != value:
        raise ValueError(f"config.json has {key}={section[key]!r}, but only {value!r} is supported")
