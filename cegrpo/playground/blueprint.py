"""The base model before training: a tiny Qwen3-VL's config files, its tokenizer and its first weights."""

import json
import string
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import tokenizers
from flax import nnx
from tokenizers import pre_tokenizers

from cegrpo.playground import INSTRUCTION, pretrain_data, teacher
from cegrpo.playground.diagrams import PIXELS
from flaxvlm import qwen3vl
from flaxvlm.model import Model
from flaxvlm.params import map_weights

VOCAB_SIZE = 896
SPECIAL = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"]
# Numbers and names of points stand alone, and no token spans a line's end or a tag's edge.
WORDS = r"\d+| ?[A-Z]+(?![a-z])|</?[a-z]+[^<>\n]*>\n?|(?:(?! ?[A-Z]+(?![a-z]))[^\d\n<])+\n?|\n"
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)

CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "tie_word_embeddings": True,
    "image_token_id": SPECIAL.index("image_pad"),
    "video_token_id": SPECIAL.index("video_pad"),
    "vision_start_token_id": SPECIAL.index("vision_start"),
    "vision_end_token_id": SPECIAL.index("vision_end"),
    "text_config": {
        "model_type": "qwen3_vl_text",
        "dtype": "float32",
        "vocab_size": VOCAB_SIZE,
        "num_hidden_layers": 4,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]},
        "tie_word_embeddings": True,
    },
    "vision_config": {
        "model_type": "qwen3_vl",
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 2,
        "in_channels": 3,
        "patch_size": 16,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 64,
        "deepstack_visual_indexes": [0],
        "out_hidden_size": 128,
    },
}
FILES = {
    "generation_config.json": {"eos_token_id": [SPECIAL.index("im_end"), 0], "pad_token_id": 0},
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
    },
    "preprocessor_config.json": {
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 64**2, "longest_edge": PIXELS**2},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [1.0] * 3,  # White paper is zero, so the tower sees only ink and learns sooner.
        "image_std": [0.5] * 3,
    },
}


def write_files(folder: Path, rng: np.random.Generator) -> None:
    note = {"format": 1, "instruction": INSTRUCTION}
    (folder / "cegrpo.json").write_text(json.dumps(note, indent=2) + "\n", encoding="utf-8")
    write_folder(folder, CONFIG, train_tokenizer(_texts(rng), WORDS, VOCAB_SIZE))


def write_folder(folder: Path, config: dict[str, Any], tokenizer: tokenizers.Tokenizer) -> None:
    """Everything of a Hugging Face folder but the weights."""
    for name, content in {"config.json": config, **FILES}.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    tokenizer.save(str(folder / "tokenizer.json"))


def initial_model(rng: np.random.Generator, config: dict[str, Any] = CONFIG) -> Model:
    def initial(path: str, param: nnx.Param) -> jnp.ndarray:
        if path.endswith("bias") or "norm" in path:
            return jnp.full(param.shape, 0 if path.endswith("bias") else 1, jnp.float32)
        fan_in = np.prod(param.shape[1 + param.stacked :])
        return jnp.asarray(rng.normal(0, 0.7 * fan_in**-0.5, param.shape), jnp.float32)

    return map_weights(initial, qwen3vl.build(config))


def _texts(rng: np.random.Generator) -> list[str]:
    """For the tokenizer. They have the protocol's tags, though the base model never meets them."""
    texts = [f"{number}" for number in range(100)] * 200 + [f" {letter}" for letter in string.ascii_uppercase] * 200
    for _ in range(1000):
        puzzle = pretrain_data.training_puzzle(rng)
        texts += ["user\n", "assistant\n", f"{puzzle.question}\n{INSTRUCTION}"]
        texts.append(teacher.trace(puzzle, teacher.attempt(puzzle, rng)))
        for write in (
            pretrain_data.caption,
            pretrain_data.sums,
            pretrain_data.plain_solution,
            pretrain_data.drawn_solution,
            pretrain_data.sketch,
        ):
            lesson = write(rng)
            texts += [lesson.request, lesson.reply]
    return texts


def train_tokenizer(texts: list[str], words: str, size: int) -> tokenizers.Tokenizer:
    """A byte-level BPE, none of whose tokens spans two matches of `words`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[f"<|{name}|>" for name in SPECIAL],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
