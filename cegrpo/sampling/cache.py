"""The sampler's keys and values, and attention over them.

A table holds each trunk once. Each slot decodes one branch: it points at a trunk and has a suffix cache of its own.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flaxvlm.model import AnyArray
from flaxvlm.sharding import constrain

TILE_BYTES = 64 << 10  # Of keys. A CPU takes about as long to read fewer, and one row is copied by one core.


class Cache(NamedTuple):
    keys: Float[Array, "layers rows kv_heads capacity dim"]
    values: Float[Array, "layers rows kv_heads capacity dim"]


class Table(NamedTuple):
    """Which slots read which trunks."""

    lengths: Int[AnyArray, " trunks"]  # 0 for a free row.
    readers: Int[AnyArray, "trunks branches"]  # The slot of each of a trunk's branches; any slot for one not running.
    trunk: Int[AnyArray, " slots"]
    branch: Int[AnyArray, " slots"]


class Softmax(NamedTuple):
    """A float32 softmax-weighted sum over some of the keys."""

    peak: Float[Array, "... queries 1"]
    total: Float[Array, "... queries 1"]
    weighted: Float[Array, "... queries dim"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        column = jnp.zeros((*shape[:-1], 1))
        return cls(column + jnp.finfo(jnp.float32).min, column, jnp.zeros(shape))

    def add(self, queries: Array, keys: Array, values: Array, filled: Bool[Array, "... keys"]) -> "Softmax":
        scores = jnp.einsum("...qd,...kd->...qk", queries, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(filled, scores * keys.shape[-1] ** -0.5, -jnp.inf)
        peak = jnp.maximum(self.peak, scores.max(-1, keepdims=True))
        decay, weights = jnp.exp(self.peak - peak), jnp.exp(scores - peak)
        more = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return Softmax(peak, self.total * decay + weights.sum(-1, keepdims=True), self.weighted * decay + more)


class Context(NamedTuple):
    """All that the slots have seen before their new tokens."""

    trunks: Cache
    table: Table
    suffixes: Cache
    suffix_lengths: Int[Array, " slots"]  # 0 for a slot that is not live.
    live: Bool[Array, " slots"]


# Each slot's softmax over its context in one layer, in any number of parts.
Read = Callable[[Int[Array, ""], Float[Array, "slots kv_heads group dim"]], list[Softmax]]


def block_size(capacity: int) -> int:
    """The entries read at a time. A cache's capacity is a multiple of this."""
    return 32 if capacity <= 512 else 256


def split_heads(cache: Cache) -> Cache:
    return Cache(*(constrain(array, None, None, "heads") for array in cache))


def attend(
    read: Read,
    layer: Int[Array, ""],
    q: Float[Array, "slots 1 heads dim"],
    k: Float[Array, "slots 1 kv_heads dim"],
    v: Float[Array, "slots 1 kv_heads dim"],
) -> Float[Array, "slots 1 heads dim"]:
    """One softmax over each slot's trunk, its suffix and its new token."""
    slots, _, kv_heads, dim = k.shape
    queries = q.reshape(slots, kv_heads, -1, dim)
    key, value = (x.swapaxes(1, 2).astype(jnp.float32) for x in (k, v))
    score = (queries.astype(jnp.float32) * key).sum(-1, keepdims=True) * dim**-0.5
    parts = [*read(layer, queries), Softmax(score, jnp.ones_like(score), value)]
    peak = functools.reduce(jnp.maximum, (part.peak for part in parts))
    total = sum(jnp.exp(part.peak - peak) * part.total for part in parts)
    weighted = sum(jnp.exp(part.peak - peak) * part.weighted for part in parts)
    return jnp.asarray(weighted / total, q.dtype).reshape(q.shape)


def read_in_blocks(context: Context, tiled: bool) -> Read:
    """In plain XLA. A trunk is read once for all its branches."""
    table = context.table
    rows, branches = table.readers.shape
    read_trunks = _reader(context.trunks, table.lengths, tiled)
    read_suffixes = _reader(context.suffixes, context.suffix_lengths, tiled)

    def read(layer: Array, queries: Array) -> list[Softmax]:
        _, kv_heads, group, dim = queries.shape
        shared = read_trunks(layer, queries[table.readers].swapaxes(1, 2).reshape(rows, kv_heads, -1, dim))
        own = (x.reshape(rows, kv_heads, branches, group, -1)[table.trunk, :, table.branch] for x in shared)
        return [Softmax(*own), read_suffixes(layer, queries)]

    return read


def _reader(cache: Cache, lengths: Int[Array, " rows"], tiled: bool) -> Callable[[Array, Array], Softmax]:
    """Reads each row's first `lengths` entries, block by block, and stops where the longest row ends.

    If `tiled`, it takes a few rows of like length at a time, and so skips the free rows and the ends of short ones.
    That pays on a CPU, where a turn of a loop costs little and a byte costs much.
    """
    _, rows, kv_heads, capacity, dim = cache.keys.shape
    block = block_size(capacity)
    wanted = max(TILE_BYTES // (kv_heads * block * dim * cache.keys.dtype.itemsize), 2) if tiled else rows
    size = max(count for count in range(1, wanted + 1) if rows % count == 0)

    def read_rows(layer: Array, queries: Array, tile: Array | None = None) -> Softmax:
        ends = lengths if tile is None else lengths[tile]

        def take(array: Array, start: Array) -> Array:
            def part(row: Array | int, count: int) -> Array:
                return jax.lax.dynamic_slice(array, (layer, row, 0, start, 0), (1, count, kv_heads, block, dim))[0]

            return part(0, rows) if tile is None else jax.vmap(lambda row: part(row, 1)[0])(tile)

        def add_block(index: Array, softmax: Softmax) -> Softmax:
            filled = index * block + jnp.arange(block) < ends[:, None, None, None]
            keys, values = (take(array, index * block) for array in cache)
            if tiled and queries.shape[2] <= 4:  # Transposed as they are copied. So small a product does it slowly.
                keys = jax.lax.optimization_barrier(keys.mT).mT
            return softmax.add(queries, keys, values, filled)

        return jax.lax.fori_loop(0, (ends.max() + block - 1) // block, add_block, Softmax.empty(queries.shape))

    if size == rows:
        return read_rows
    order = jnp.argsort(-lengths)
    tiles, places, count = order.reshape(-1, size), jnp.argsort(order), (jnp.count_nonzero(lengths) + size - 1) // size

    def read_tiles(layer: Array, queries: Array) -> Softmax:
        def add_tile(index: Array, done: Softmax) -> Softmax:
            more = read_rows(layer, queries[tiles[index]], tiles[index])
            return jax.tree.map(lambda a, b: jax.lax.dynamic_update_slice_in_dim(a, b, index * size, 0), done, more)

        return Softmax(*(x[places] for x in jax.lax.fori_loop(0, count, add_tile, Softmax.empty(queries.shape))))

    return read_tiles
