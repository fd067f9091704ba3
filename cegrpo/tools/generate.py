"""One greedy response from a model folder."""

from pathlib import Path
from typing import Any

from jax.typing import DTypeLike

import flaxvlm
from cegrpo.rollout.encoder import PromptEncoder, instruction_of
from cegrpo.runtime.errors import DataError
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.logits import SamplingParams
from cegrpo.sampling.sampler import Sampler
from cegrpo.stages.setup import compute_dtype, model_source
from cegrpo.types import Completion, Problem, Request, Skipped, Trunk
from flaxvlm.model import LanguageModel
from flaxvlm.sharding import make_mesh
from flaxvlm.tokenizer import Tokenizer


def greedy(policy: LanguageModel, tokenizer: Tokenizer, trunk: Trunk, tokens: int, dtype: DTypeLike) -> Completion:
    sizes = SamplerConfig(len(trunk), tokens, len(trunk.image_at), slots=1, prefill_tokens=1)
    ((completion,),) = Sampler(policy, tokenizer, sizes, dtype).sample([Request(trunk)], SamplingParams(tokens))
    return completion


def generate(model: str, question: str, image: Path | None, plain: bool, max_new_tokens: int) -> dict[str, Any]:
    """`plain` leaves out the Code-CoT instruction."""
    source, dtype, mesh = model_source(model), compute_dtype(), make_mesh(1, 1, -1)
    processor = flaxvlm.load_processor(source)
    weights = flaxvlm.load(source, mesh, dtype)
    prompter = PromptEncoder(processor, weights.tower, mesh, dtype, "" if plain else instruction_of(processor.folder))
    (trunk,) = prompter.encode([Problem("given", image, question, answer="")])
    if isinstance(trunk, Skipped):
        raise DataError(trunk.reason)
    completion = greedy(weights.language, processor.tokenizer, trunk, max_new_tokens, dtype)
    return {
        "prompt_ids": trunk.ids.tolist(),
        "token_ids": completion.ids.tolist(),
        "logprobs": completion.logprobs.tolist(),
        "text": processor.tokenizer.decode(completion.ids),
    }
