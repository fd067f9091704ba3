"""The dense Qwen3-VL models. Private."""

import re
from typing import Any

from flaxvlm.decoder import Decoder
from flaxvlm.model import LanguageModel, Model
from flaxvlm.qwen3vl.config import decoder_config, vision_config
from flaxvlm.qwen3vl.processing import Processor
from flaxvlm.qwen3vl.sizes import published_config
from flaxvlm.qwen3vl.vision import Connector, Tower

__all__ = ["Processor", "build", "published_config", "tensor_name"]

# From the start of a weight's path to the start of its tensor's name. The first match counts; {} is the layer.
_NAMES = {
    r"language\.decoder\.lm_head": "lm_head",
    r"language\.decoder\.layers": "model.language_model.layers.{}",
    r"language\.decoder": "model.language_model",
    r"language\.connector": "model.visual",
    r"tower\.patch_embed": "model.visual.patch_embed.proj",
    r"tower\.blocks(?=\.qkv|\.proj)": "model.visual.blocks.{}.attn",
    r"tower\.blocks(?=\.linear)": "model.visual.blocks.{}.mlp",
    r"tower\.blocks": "model.visual.blocks.{}",
    r"tower": "model.visual",
}


def build(config: dict[str, Any]) -> Model:
    """The abstract model that a config.json describes."""
    vision = vision_config(config)
    return Model(Tower(vision), LanguageModel(Connector(vision), Decoder(decoder_config(config))))


def tensor_name(path: str) -> str:
    """The name of the weight at `path` in Hugging Face files."""
    return next(re.sub(pattern, name, path, count=1) for pattern, name in _NAMES.items() if re.match(pattern, path))
