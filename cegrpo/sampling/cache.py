"""The sampler's keys and values, and attention over them.

A table holds each trunk once. Each slot decodes one branch: it points at a trunk and has a suffix cache of its own.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from flaxvlm.model import AnyArray
from flaxvlm.sharding import constrain


class Cache(NamedTuple):
    keys: Float[Array, "layers rows kv_heads capacity dim"]
    values: Float[Array, "layers rows kv_heads capacity dim"]


class Table(NamedTuple):
    """Which slots read which trunks."""

    lengths: Int[AnyArray, " trunks"]  # 0 for a free row.
    readers: Int[AnyArray, "trunks branches"]  # The slot of each of a trunk's branches; any slot for one not running.
    trunk: Int[AnyArray, " slots"]
    branch: Int[AnyArray, " slots"]


class _Softmax(NamedTuple):
    """A float32 softmax-weighted sum, part of the way through its keys."""

    peak: Float[Array, "rows kv_heads queries 1"]
    total: Float[Array, "rows kv_heads queries 1"]
    weighted: Float[Array, "rows kv_heads queries dim"]

    def add(self, scores: Float[Array, "rows kv_heads queries keys"], values: Array) -> "_Softmax":
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        decay, weights = jnp.exp(self.peak - peak), jnp.exp(scores - peak)
        more = jnp.einsum("rhqk,rhkd->rhqd", weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return _Softmax(peak, self.total * decay + weights.sum(-1, keepdims=True), self.weighted * decay + more)


def block_size(capacity: int) -> int:
    """The entries read at a time. A cache's capacity is a multiple of this."""
    return 32 if capacity <= 512 else 256


def split_heads(cache: Cache) -> Cache:
    return Cache(*(constrain(array, None, None, "heads") for array in cache))


def attend(
    layer: Int[Array, ""],
    q: Float[Array, "slots 1 heads dim"],
    k: Float[Array, "slots 1 kv_heads dim"],
    v: Float[Array, "slots 1 kv_heads dim"],
    *,
    trunks: Cache,
    table: Table,
    suffixes: Cache,
    suffix_lengths: Int[Array, " slots"],
) -> Float[Array, "slots 1 heads dim"]:
    """One softmax over each slot's trunk, its suffix and its new token. A trunk is read once for all its branches."""
    slots, _, kv_heads, dim = k.shape
    rows, branches = table.readers.shape
    queries = q.reshape(slots, kv_heads, -1, dim)

    together = queries[table.readers].swapaxes(1, 2).reshape(rows, kv_heads, -1, dim)
    column = jnp.zeros((*together.shape[:3], 1))
    empty = _Softmax(column + jnp.finfo(jnp.float32).min, column, jnp.zeros(together.shape))
    shared = _read(empty, together, trunks, layer, table.lengths)
    own = _Softmax(
        *(x.reshape(rows, kv_heads, branches, -1, x.shape[-1])[table.trunk, :, table.branch] for x in shared)
    )

    own = _read(own, queries, suffixes, layer, suffix_lengths)
    own = own.add(_scores(queries, k.swapaxes(1, 2)), v.swapaxes(1, 2))
    return (own.weighted / own.total).astype(q.dtype).reshape(q.shape)


def _scores(queries: Array, keys: Array) -> Float[Array, "rows kv_heads queries keys"]:
    return jnp.einsum("rhqd,rhkd->rhqk", queries, keys, preferred_element_type=jnp.float32) * keys.shape[-1] ** -0.5


def _read(softmax: _Softmax, queries: Array, cache: Cache, layer: Array, lengths: Int[Array, " rows"]) -> _Softmax:
    """Adds each row's first `lengths` keys. It goes block by block, and so never reads the cache's unfilled part."""
    _, rows, kv_heads, capacity, dim = cache.keys.shape
    block = block_size(capacity)

    def add_block(index: Array, softmax: _Softmax) -> _Softmax:
        start = index * block
        keys, values = (
            jax.lax.dynamic_slice(array, (layer, 0, 0, start, 0), (1, rows, kv_heads, block, dim))[0] for array in cache
        )
        filled = start + jnp.arange(block) < lengths[:, None, None, None]
        return softmax.add(jnp.where(filled, _scores(queries, keys), -jnp.inf), values)

    return jax.lax.fori_loop(0, (lengths.max() + block - 1) // block, add_block, softmax)
