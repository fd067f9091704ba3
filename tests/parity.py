"""Runs one padded batch through the port and through transformers."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from PIL import Image

import flaxvlm
from flaxvlm import vision
from flaxvlm.model import Inputs
from flaxvlm.params import cast
from flaxvlm.sharding import make_mesh

torch = pytest.importorskip("torch", reason="the reference model in transformers needs torch")

TOLERANCE = 1e-5
LENGTH, IMAGE_TOKENS = 56, 16
RNG = np.random.default_rng(0)
WIDE = Image.fromarray(RNG.integers(0, 256, (70, 250, 3), np.uint8))  # 2 x 8 tokens.
TALL = Image.fromarray(RNG.integers(0, 256, (150, 90, 4), np.uint8))  # 5 x 3 tokens, partly transparent.
ROWS = [("Find x.", WIDE), ("Is AB ∥ CD?", TALL), ("What is 2 + 2?", None)]


def reference(folder):
    """Runs ROWS through transformers alone: its template, tokenizer, image processor and model."""
    model, report = transformers.Qwen3VLForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)([WIDE, TALL], return_tensors="pt")
    counts = [*(images.image_grid_thw.prod(1) // 4).tolist(), 0]
    texts = []
    for (text, image), count in zip(ROWS, counts, strict=True):
        content = [{"type": "image"}] * (image is not None) + [{"type": "text", "text": text}]
        turn = [{"role": "user", "content": content}]
        turn = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        texts.append(turn.replace("<|image_pad|>", "<|image_pad|>" * count))
    batch = tokenizer(texts, padding="max_length", max_length=LENGTH, return_tensors="pt")
    ids, mask = batch.input_ids, batch.attention_mask
    kinds = (ids == model.config.image_token_id).int()
    with torch.no_grad():
        logits = model(input_ids=ids, attention_mask=mask, mm_token_type_ids=kinds, **images).logits.numpy()
    positions, _ = model.model.get_rope_index(ids, kinds, images.image_grid_thw, attention_mask=mask)
    return SimpleNamespace(
        model=model,
        ids=ids,
        images=images,
        logits=logits,
        real=mask.numpy() == 1,
        positions=positions.permute(1, 2, 0).numpy(),
    )


def forward(language, inputs):
    return language.decoder.logits(language(inputs)[0])


class Port:
    """Runs ROWS through the port, in stages that a fault can replace."""

    forward = staticmethod(jax.jit(forward))

    def __init__(self, model, processor, mesh):
        self.model, self.processor, self.mesh = model, processor, mesh

    @classmethod
    def load(cls, folder, mesh=None):
        mesh = mesh or make_mesh(devices=jax.devices()[:1])
        return cls(flaxvlm.load(folder, mesh), flaxvlm.load_processor(folder), mesh)

    def prompts(self):
        return [self.processor.prompt(text, image) for text, image in ROWS]

    def patches(self):
        return [prompt.patches for prompt in self.prompts()[:2]]

    def inputs(self, dtype=jnp.float32):
        shape = (len(ROWS), LENGTH)
        inputs = Inputs(
            ids=np.zeros(shape, np.int32),
            positions=np.zeros((*shape, 3), np.int32),
            end=np.tile(np.arange(1, LENGTH + 1, dtype=np.int32), (len(ROWS), 1)),
            image_slots=np.full(shape, -1, np.int32),
            features=np.zeros((len(ROWS), IMAGE_TOKENS, *self.model.tower.feature_shape), dtype),
        )
        for row, prompt in enumerate(self.prompts()):
            length = len(prompt.ids)
            inputs.ids[row, :length], inputs.positions[row, :length] = prompt.ids, prompt.positions
            inputs.end[row, :length] = length
            inputs.image_slots[row, prompt.image_at] = np.arange(len(prompt.image_at))
        for row, features in enumerate(vision.encode_images(self.model.tower, self.patches(), self.mesh, dtype)):
            inputs.features[row, : len(features)] = features
        return inputs

    def error(self, expected, dtype=jnp.float32):
        """The largest difference of any real token's logit, as a share of the largest logit."""
        inputs = self.inputs(dtype)
        with jax.set_mesh(self.mesh):
            logits = np.asarray(self.forward(cast(self.model.language, dtype), inputs))
        error = np.abs(logits - expected.logits)[expected.real].max() / np.abs(expected.logits[expected.real]).max()
        print(f"error {error:.1e}")
        return error
