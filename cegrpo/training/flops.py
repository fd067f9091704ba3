"""The work that a pass cannot avoid, and the rate at which a device could do it.

These are model FLOPs: two for each multiplication in a matmul, on real tokens and on the pairs of them that see each
other. Padding, repeated trunks and rematerialization are not counted. A policy may be abstract.
"""

import functools
import time
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from cegrpo.training.chips import chip_of
from cegrpo.types import Tree, Trunk
from flaxvlm.model import LanguageModel
from flaxvlm.params import is_matrix, select, trainable


def training(policy: LanguageModel, trees: Iterable[Tree]) -> int:
    """One forward and backward pass. The head counts where there is loss, and a frozen matrix has no gradient."""
    tokens = pairs = scored = images = 0
    for tree in trees:
        trunk = len(tree.trunk) - 1
        tokens, pairs, images = tokens + trunk, pairs + visible_pairs(0, trunk), images + len(tree.trunk.image_at)
        for branch, depth in tree.walk():
            tokens += len(branch.ids)
            pairs += visible_pairs(trunk + depth, len(branch.ids))
            scored += len(branch.ids) * bool(branch.weight or branch.scale)
    counts = (tokens, scored, images)
    return 2 * matmuls(policy, *counts) + matmuls(trainable(policy), *counts) + 3 * attention(policy, pairs)


def prefill(policy: LanguageModel, trunks: Iterable[Trunk]) -> int:
    """Of all but each trunk's last token, which is its branches' first input. The frozen tower is not counted."""
    sizes = [(len(trunk) - 1, visible_pairs(0, len(trunk) - 1), len(trunk.image_at)) for trunk in trunks]
    tokens, pairs, images = map(sum, zip((0, 0, 0), *sizes, strict=True))
    return matmuls(policy, tokens, 0, images) + attention(policy, pairs)


def decoding(policy: LanguageModel, completions: Iterable[tuple[int, int]]) -> int:
    """`completions` gives the length of each one's trunk, and its own."""
    sizes = [(length, visible_pairs(trunk - 1, length)) for trunk, length in completions]
    tokens, pairs = map(sum, zip((0, 0), *sizes, strict=True))
    return matmuls(policy, tokens, tokens, 0) + attention(policy, pairs)


def decode_bytes(policy: LanguageModel, cached_tokens: float, dtype: DTypeLike) -> float:
    """What one decode step must read: the layers, the head, and the live cache, in which a trunk counts once."""
    config = policy.decoder.config
    cache = cached_tokens * 2 * config.layers * config.kv_heads * config.head_dim
    return (matmuls(policy, 1, 1, 0) // 2 + cache) * jnp.dtype(dtype).itemsize


def peak(device: Any) -> float:
    """FLOPs a second: the datasheet's in bfloat16, or for a device not in `CHIPS` those of one large matmul."""
    chip = chip_of(device.device_kind)
    return chip.flops if chip else _measured(device)


@functools.cache
def _measured(device: Any) -> float:
    size, dtype = (1024, jnp.float32) if device.platform == "cpu" else (4096, jnp.float16)
    matrix, multiply, seconds = jax.device_put(np.ones((size, size), dtype), device), jax.jit(jnp.matmul), []
    for _ in range(6):
        start = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def visible_pairs(before: int, count: int) -> int:
    """Of a query and a key, for `count` tokens in a line that also see `before` others."""
    return count * before + count * (count + 1) // 2


def attention(policy: LanguageModel, pairs: int) -> int:
    config = policy.decoder.config
    return 4 * pairs * config.layers * config.heads * config.head_dim


def matmuls(policy: LanguageModel, tokens: int, scored: int, images: int) -> int:
    """One pass over the matrices that `policy` has."""
    decoder = policy.decoder
    head = decoder.embed_tokens if decoder.lm_head is None else decoder.lm_head
    uses = ((decoder.layers, tokens), (head, scored), (policy.connector, images))
    return 2 * sum(count * leaf.size for part, count in uses for leaf in jax.tree.leaves(select(is_matrix, part)))
