"""One greedy response from a model folder, and the two defaults that a run shares with it."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import flaxvlm
from cegrpo.data.problem import DataError, Problem, Skipped
from cegrpo.playground import BASE_MODEL
from cegrpo.prompter import Prompter, instruction_of
from cegrpo.sampling.capacity import Capacity
from cegrpo.sampling.requests import Completion, Request
from cegrpo.sampling.sampler import Sampler
from cegrpo.sampling.tokens import Decoding
from cegrpo.trees import Trunk
from flaxvlm.attention import has_bfloat16
from flaxvlm.model import LanguageModel
from flaxvlm.sharding import make_mesh
from flaxvlm.tokenizer import Tokenizer


def model_source(name: str) -> str | Path:
    """A folder or hub id, or the built-in base model for `playground`."""
    return BASE_MODEL if name == "playground" else name


def compute_dtype(name: str = "auto", device: jax.Device | None = None) -> np.dtype:
    if name == "auto":
        name = "bfloat16" if has_bfloat16(device or jax.devices()[0]) else "float32"
    return jnp.dtype(name)


def greedy(policy: LanguageModel, tokenizer: Tokenizer, trunk: Trunk, tokens: int, dtype: DTypeLike) -> Completion:
    capacity = Capacity(len(trunk), tokens, len(trunk.image_at), slots=1, prefill_tokens=1)
    ((completion,),) = Sampler(policy, tokenizer, capacity, dtype).sample([Request(trunk)], Decoding(tokens))
    return completion


def generate(model: str, question: str, image: Path | None, plain: bool, max_new_tokens: int) -> dict[str, Any]:
    """`plain` leaves out the Code-CoT instruction."""
    source, dtype, mesh = model_source(model), compute_dtype(), make_mesh(1, 1, -1)
    processor = flaxvlm.load_processor(source)
    weights = flaxvlm.load(source, mesh, dtype)
    prompter = Prompter(processor, weights.tower, mesh, dtype, "" if plain else instruction_of(processor.folder))
    (trunk,) = prompter.trunks([Problem("given", image, question, answer="")])
    if isinstance(trunk, Skipped):
        raise DataError(trunk.reason)
    completion = greedy(weights.language, processor.tokenizer, trunk, max_new_tokens, dtype)
    return {
        "prompt_ids": trunk.ids.tolist(),
        "token_ids": completion.ids.tolist(),
        "logprobs": completion.logprobs.tolist(),
        "text": processor.tokenizer.decode(completion.ids),
    }
