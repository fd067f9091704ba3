"""What sampling takes of a device's memory, and the slots and pages that fit in what there is."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from cegrpo.sampling.config import SamplerConfig
from flaxvlm.decoder import DecoderConfig

FEWEST_SLOTS = 16  # For harvests and tests, which have more to sample than a step.
MOST_SLOTS = 256  # From about here a pass is bound by its arithmetic, and more slots gain nothing.


def bytes_per_chip(tree: Any) -> int:
    """Of the abstract arrays in a tree. One with no sharding is whole on every chip."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct)]
    return sum(math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize for x in arrays)


def token_bytes(config: DecoderConfig, dtype: DTypeLike, tensor: int) -> int:
    """A token's keys and values, on each of a replica's `tensor` devices."""
    return 2 * config.layers * config.kv_heads * config.head_dim * jnp.dtype(dtype).itemsize // tensor


def prefill_bytes(config: DecoderConfig, dtype: DTypeLike, tensor: int, length: int) -> int:
    """An estimate of a prefill's temporaries: the row's keys and values twice, a layer's activations, and the mask."""
    activations = (4 * config.width + 3 * config.mlp_width // tensor) * jnp.dtype(dtype).itemsize
    return length * (2 * token_bytes(config, dtype, tensor) + activations + 2 * length)


def decode_bytes(config: DecoderConfig, dtype: DTypeLike, tensor: int, sizes: SamplerConfig) -> int:
    """An estimate of a pass's temporaries: a few copies of its float32 logits, and its keys and values."""
    per_token = 6 * 4 * config.vocab_size // tensor + 2 * token_bytes(config, dtype, tensor)
    return sizes.slots * sizes.queries * per_token


def fit_slots(sizes: SamplerConfig, config: DecoderConfig, dtype: DTypeLike, room: int, branches: int) -> SamplerConfig:
    """With a slot for each of a step's `branches`, as far as `room` bytes hold half the longest response for each."""
    tokens = _cache_tokens(dataclasses.replace(sizes, slots=1), config, dtype, room)
    slots = min(max(branches, FEWEST_SLOTS), MOST_SLOTS, 2 * tokens // sizes.response_tokens)
    return dataclasses.replace(sizes, slots=max(slots, 1))


def fit_pages(sizes: SamplerConfig, config: DecoderConfig, dtype: DTypeLike, room: int, kept: int) -> SamplerConfig:
    """With the pages that its slots and `kept` finished branches can fill, as far as `room` bytes hold them."""
    affordable = _cache_tokens(sizes, config, dtype, room) // sizes.page_tokens
    pages = min((sizes.slots + kept) * sizes.sequence_pages, affordable)
    return dataclasses.replace(sizes, pages=max(pages, sizes.sequence_pages))


def _cache_tokens(sizes: SamplerConfig, config: DecoderConfig, dtype: DTypeLike, room: int) -> int:
    tensor, longest = sizes.tensor or 1, sizes.prefill_length(max(sizes.longest, sizes.prefill_tokens))
    working = max(prefill_bytes(config, dtype, tensor, longest), decode_bytes(config, dtype, tensor, sizes))
    return (room - working) // token_bytes(config, dtype, tensor)
