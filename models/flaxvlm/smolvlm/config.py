"""Reads SmolVLM's config.json."""

import dataclasses

from flaxvlm.decoder import DecoderConfig
from flaxvlm.errors import ModelError
from flaxvlm.settings import Json, decoder_config, require


@dataclasses.dataclass(frozen=True)
class VisionConfig:
    depth: int
    width: int
    mlp_width: int
    heads: int
    patch_size: int
    side: int  # Every image becomes `side` x `side` patches,
    merge: int  # and a token is `merge` x `merge` of them.
    epsilon: float


def text_config(config: Json) -> DecoderConfig:
    text = config["text_config"]
    require(text, "model_type", "llama")
    return decoder_config(config, axes=(0,) * (text["head_dim"] // 2), qk_norm=False)


def vision_config(config: Json) -> VisionConfig:
    vision = config["vision_config"]
    require(vision, "hidden_act", "gelu_pytorch_tanh")
    side = vision["image_size"] / vision["patch_size"]
    # transformers finds a patch's position from a rounded fraction of the side, which is exact only for these.
    if side not in (2**power for power in range(10)):
        raise ModelError(f"config.json has images of {side:g} patches a side, but only a power of two is supported")
    return VisionConfig(
        depth=vision["num_hidden_layers"],
        width=vision["hidden_size"],
        mlp_width=vision["intermediate_size"],
        heads=vision["num_attention_heads"],
        patch_size=vision["patch_size"],
        side=int(side),
        merge=config["scale_factor"],
        epsilon=vision["layer_norm_eps"],
    )


def published_config(hub_id: str) -> Json | None:
    """As much of the published config.json as `build` reads, so that a run can be planned with no download."""
    if hub_id != "HuggingFaceTB/SmolVLM-256M-Instruct":
        return None
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    text = {"num_key_value_heads": 3, "head_dim": 64, "vocab_size": 49280, "rms_norm_eps": 1e-5, "rope_theta": 100_000}
    vision = {"image_size": 512, "patch_size": 16, "layer_norm_eps": 1e-6}
    return {
        "scale_factor": 4,
        "text_config": dict(zip(keys, (30, 576, 1536, 9), strict=True), **text),
        "vision_config": dict(zip(keys, (12, 768, 3072, 12), strict=True), **vision),
    }
