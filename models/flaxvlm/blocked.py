"""Attention in plain XLA, under the mask of `flaxvlm.attention`."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

QUERY_BLOCK = 512
CAUSAL_PARTS = 4


def blocked(q: Array, k: Array, v: Array, end: Array, begin: Array | None) -> Array:
    """Plain XLA, for any device."""
    batch, length, heads, dim = q.shape
    group = heads // k.shape[2]
    q = q.reshape(batch, length, -1, group, dim).swapaxes(1, 2).reshape(batch, -1, length * group, dim)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    first = jnp.arange(length)[None] if begin is None else begin

    def attend(start: int | Array, count: int, keys: int) -> Float[Array, "batch kv_heads count*group dim"]:
        """The `count` queries from `start` on, over the first `keys` keys."""
        index = start + jnp.arange(count * group)[:, None] // group
        visible = (first[:, None, :keys] <= index) & (index < end[:, None, :keys])
        queries = jax.lax.dynamic_slice_in_dim(q, start * group, count * group, 2)
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, k[:, :, :keys], preferred_element_type=jnp.float32)
        scores = jnp.where(visible[:, None], scores * dim**-0.5, -jnp.inf)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        out = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[:, :, :keys], preferred_element_type=jnp.float32)
        return (out / weights.sum(-1, keepdims=True)).astype(v.dtype)

    def attend_in_blocks(start: int, count: int, keys: int) -> Float[Array, "batch kv_heads count*group dim"]:
        """The same in memory that grows linearly."""
        if count <= QUERY_BLOCK:
            return attend(start, count, keys)
        block = math.gcd(count, QUERY_BLOCK)
        out = jax.lax.map(jax.checkpoint(lambda at: attend(at, block, keys)), jnp.arange(start, start + count, block))
        return jnp.moveaxis(out, 0, 2).reshape(batch, -1, count * group, dim)

    # No causal query sees a later key, so the early parts of a row need only the early keys.
    count = length // CAUSAL_PARTS if begin is None and length % (16 * CAUSAL_PARTS) == 0 else length
    out = jnp.concatenate([attend_in_blocks(start, count, start + count) for start in range(0, length, count)], 2)
    return out.reshape(batch, -1, length, group, dim).swapaxes(1, 2).reshape(batch, length, heads, dim)
