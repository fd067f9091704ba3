"""Checks the port against transformers, on a user's own checkpoint and images. Only this needs PyTorch."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from PIL import Image

import flaxvlm
from cegrpo.rollout.encoder import PromptEncoder, messages_of
from cegrpo.runtime import startup
from cegrpo.runtime.errors import UserError
from cegrpo.sampling.rows import empty_row, stack, write_trunk
from cegrpo.stages.source import model_source, open_source
from cegrpo.tools.generate import greedy, trunk_of
from cegrpo.types import Problem, Trunk
from flaxvlm.hf import reference_processor
from flaxvlm.model import Inputs, LanguageModel
from flaxvlm.processing import Processor, to_rgb
from flaxvlm.sharding import make_mesh
from flaxvlm.tokenizer import Message


@dataclasses.dataclass(frozen=True)
class Answer:
    """A greedy response, and the logits from which each token of transformers' response is chosen."""

    prompt_ids: list[int]
    token_ids: list[int]
    logits: Float[np.ndarray, "tokens vocab"]


def verify(model: str, problem: Problem, tokens: int, tolerance: float) -> dict[str, Any]:
    """Both sides run in float32, one after the other, so that only one holds its weights at a time."""
    if not importlib.util.find_spec("torch"):
        raise UserError('transformers needs PyTorch to run a model: run `pip install torch "transformers>=5.27"`')
    startup.refuse_cpu_fallback()
    if open_source(model).checkpoints:
        raise UserError(f"{model} is a run, which transformers cannot load: verify its export")
    source, messages = model_source(model), messages_of(problem, "")
    processor = flaxvlm.load_processor(source)
    theirs = in_transformers(source, processor, messages, tokens)
    with jax.default_matmul_precision("highest"):
        ours = _here(source, processor, problem, tokens, theirs.token_ids)
    error = float(np.abs(ours.logits - theirs.logits).max())
    checks = {
        "same_prompt": ours.prompt_ids == theirs.prompt_ids,
        "close_logits": error <= tolerance,
        "same_tokens": ours.token_ids == theirs.token_ids,
    }
    return {
        "passed": all(checks.values()),
        **checks,
        "prompt_tokens": len(ours.prompt_ids),
        "tokens": len(ours.token_ids),
        "logit_error": error,
        "largest_logit": float(np.abs(theirs.logits).max()),
        "text": processor.tokenizer.decode(ours.token_ids),
        "reference_text": processor.tokenizer.decode(theirs.token_ids),
    }


def in_transformers(source: str | Path, processor: Processor, messages: Sequence[Message], tokens: int) -> Answer:
    """Its template, tokenizer, image processor and model. Of ours it takes the tokens that stop and that are banned."""
    import transformers

    inputs = reference_inputs(processor.folder, messages)
    output = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype="float32").generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=list(processor.tokenizer.stop_ids),
        suppress_tokens=np.flatnonzero(~processor.tokenizer.allowed).tolist(),
        output_logits=True,
        return_dict_in_generate=True,
    )
    prompt, logits = inputs["input_ids"][0].tolist(), np.concatenate([step.numpy() for step in output.logits])
    return Answer(prompt, output.sequences[0, len(prompt) :].tolist(), logits)


def reference_inputs(folder: Path, messages: Sequence[Message]) -> Any:
    """What transformers' own processor makes of a conversation."""

    def part_of(part: str | Image.Image) -> dict[str, str]:
        return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}

    theirs = reference_processor(folder)
    conversation = [{"role": role, "content": [part_of(part) for part in content]} for role, content in messages]
    text = theirs.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
    images = [to_rgb(part) for message in messages for part in message.content if not isinstance(part, str)]
    return theirs(text=[text], images=images or None, return_tensors="pt")


def _here(source: str | Path, processor: Processor, problem: Problem, tokens: int, forced: list[int]) -> Answer:
    """The tokens come from the sampler, and the logits from the pass over whole sequences that training uses."""
    mesh = make_mesh(1, 1, -1)
    model = flaxvlm.load(source, mesh)
    trunk = trunk_of(PromptEncoder(processor, model.tower, mesh, jnp.float32, ""), problem)
    completion = greedy(model.language, processor.tokenizer, trunk, tokens, jnp.float32)
    with jax.set_mesh(mesh):
        logits = _last_logits(model.language, _row(trunk.extend(np.array(forced, np.int32))), len(forced))
    return Answer(trunk.ids.tolist(), completion.ids.tolist(), np.asarray(logits))


def _row(trunk: Trunk) -> Inputs:
    """All but the last token."""
    row = empty_row(len(trunk) - 1, len(trunk.image_at), trunk)
    write_trunk(row, trunk)
    return stack([row])


@jax.jit(static_argnames="count")
def _last_logits(policy: LanguageModel, inputs: Inputs, count: int) -> Float[Array, "count vocab"]:
    return policy.decoder.logits(policy(inputs)[0][:, -count:])[0]
