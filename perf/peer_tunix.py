"""Tunix's sampler on the same decoder. It has neither vision model, so it reads an image's placeholders as text."""

import functools
import importlib
import importlib.util
import json
import sys
from typing import Any

import jax
import numpy as np
from flax import nnx

from perf.cases import TEMPERATURE, Job
from perf.timing import Result, measure

# The package's __init__ imports all its trainers, and with them much that the sampler does not need.
sys.modules["tunix"] = importlib.util.module_from_spec(importlib.util.find_spec("tunix"))  # type: ignore[arg-type]

from tunix.generate.sampler import CacheConfig, Sampler  # noqa: E402


class Numbers:
    """A tokenizer whose texts are lists of ids, since the sampler takes only strings."""

    encode, decode = staticmethod(json.loads), staticmethod(json.dumps)

    def bos_id(self) -> int:
        return 0

    def pad_id(self) -> int:
        return 0

    def eos_id(self) -> int:
        return -1  # Nothing ends a response.


def load(job: Job) -> Any:
    text = json.loads((job.decoder / "config.json").read_bytes())
    family = {"qwen3": "tunix.models.qwen3", "llama": "tunix.models.llama3"}[text["model_type"]]
    module: Any = importlib.import_module(f"{family}.model")
    # Tunix's models leave their config's base unused.
    module.apply_rope = functools.partial(module.apply_rope, rope_theta=text["rope_theta"])
    config = module.ModelConfig(
        num_layers=text["num_hidden_layers"],
        vocab_size=text["vocab_size"],
        embed_dim=text["hidden_size"],
        hidden_dim=text["intermediate_size"],
        num_heads=text["num_attention_heads"],
        head_dim=text["head_dim"],
        num_kv_heads=text["num_key_value_heads"],
        rope_theta=text["rope_theta"],
        norm_eps=text["rms_norm_eps"],
    )
    create = importlib.import_module(f"{family}.params").create_model_from_safe_tensors
    return create(str(job.decoder), config, dtype=jax.numpy.float32)


def sample(job: Job) -> Result:
    case, model, prompts = job.case, load(job), np.load(job.file("prompts.npz"))["ids"]
    texts = [json.dumps(ids) for ids in prompts.repeat(case.branches, 0).tolist()]
    lengths, config = np.repeat(case.lengths, case.branches).tolist(), model.config
    batches = [slice(start, start + case.batch) for start in range(0, case.responses, case.batch)]
    # Attention reads the whole cache, so each batch gets one that just holds its longest member.
    sizes = (config.num_layers, config.num_kv_heads, config.head_dim)
    samplers = [Sampler(model, Numbers(), CacheConfig(case.prompt + max(lengths[b]), *sizes)) for b in batches]

    def run() -> list[int]:
        read = written = 0
        for sampler, batch in zip(samplers, batches, strict=True):
            out = sampler(texts[batch], max(lengths[batch]), case.prompt, temperature=TEMPERATURE, top_p=1.0, seed=0)
            read += int(np.count_nonzero(out.padded_prompt_tokens))
            written += sum(map(min, map(len, out.tokens), lengths[batch]))
        return [read, written]

    result, tokens = measure(job, run)
    if not case.image:
        ours = np.load(job.file("sampled.npy"))
        logits = _logits(model, jax.numpy.append(prompts[-1], ours[:-1])[None])[0, -len(ours) :]
        result["check"] = jax.nn.log_softmax(logits / TEMPERATURE)[np.arange(len(ours)), ours].tolist()
    return result | {"tokens": tokens}


@nnx.jit
def _logits(model: Any, ids: jax.Array) -> jax.Array:
    length = ids.shape[1]
    return model(ids, np.arange(length)[None], None, np.tri(length, dtype=bool)[None])[0]
