"""Reads the JSON files beside a checkpoint's weights, in the parts that all families write alike."""

import json
from pathlib import Path
from typing import Any

from flaxvlm.decoder import DecoderConfig
from flaxvlm.errors import ModelError, ModelNotFoundError
from flaxvlm.rotary import Rotary, frequencies

Json = dict[str, Any]


def require(section: Json, key: str, value: Any) -> None:
    if section.get(key, value) != value:
        raise ModelError(f"config.json has {key}={section[key]!r}, but only {value!r} is supported")


def rope_settings(text: Json) -> Json:
    """As transformers 4 or 5 writes them. Scaled positions are refused."""
    rope = {"rope_theta": text.get("rope_theta")} | (text.get("rope_parameters") or text.get("rope_scaling") or {})
    require(rope, "rope_type", "default")
    if rope.get("type") != "mrope":  # The older name of rope_type, under which "mrope" means no scaling too.
        require(rope, "type", "default")
    if rope["rope_theta"] is None:
        raise ModelError("config.json states no rope_theta, and versions of transformers differ on its default")
    return rope


def decoder_config(config: Json, axes: tuple[int, ...], qk_norm: bool) -> DecoderConfig:
    """`axes` has the position axis of each rotary frequency."""
    text = config["text_config"]
    require(text, "hidden_act", "silu")
    require(text, "attention_bias", False)
    require(text, "mlp_bias", False)
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        layers=text["num_hidden_layers"],
        width=text["hidden_size"],
        mlp_width=text["intermediate_size"],
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        head_dim=text["head_dim"],
        epsilon=text["rms_norm_eps"],
        rotary=Rotary(frequencies(rope_settings(text)["rope_theta"], len(axes)), axes),
        tied=config.get("tie_word_embeddings", False),  # The flag in text_config does not decide.
        qk_norm=qk_norm,
    )


def image_settings(folder: Path) -> tuple[dict[str, Json], list[Json]]:
    """The processor's files by name, and each copy in them of the image settings. The first copy counts."""
    names = ("processor_config.json", "preprocessor_config.json")
    files = {name: json.loads((folder / name).read_bytes()) for name in names if (folder / name).exists()}
    copies = list(filter(None, [files.get(names[0], {}).get("image_processor"), files.get(names[1])]))
    if not copies:
        raise ModelNotFoundError(f"{folder} has no {names[1]}")
    return files, copies


def stop_ids(folder: Path) -> list[int]:
    file = folder / "generation_config.json"
    stop = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
    return [stop] if isinstance(stop, int) else stop or []
