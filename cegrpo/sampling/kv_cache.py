"""The keys and values on the devices: one pool of pages for each replica, and the table of who reads which.

A page holds a run of one sequence's tokens, in every layer. Keys are stored after their rotation, so the order in which
pages are read does not matter. A branch therefore starts a page of its own instead of filling up its trunk's last one,
and no page is ever copied. Page and slot numbers count within a replica.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from flaxvlm.decoder import DecoderConfig, KeysValues
from flaxvlm.model import AnyArray
from flaxvlm.sharding import constrain, partition, shard_count

NO_PAGE = 1 << 30  # What is written here is dropped.


class KVCache(NamedTuple):
    keys: Float[Array, "layers pages kv_heads page_tokens dim"]
    values: Float[Array, "layers pages kv_heads page_tokens dim"]

    @property
    def page_tokens(self) -> int:
        return self.keys.shape[3]


class PageTable(NamedTuple):
    """A group's slots all read its trunk's pages, and each also reads its own."""

    trunk_pages: Int[AnyArray, "groups trunk_pages"]
    trunk_filled: Int[AnyArray, "groups trunk_pages"]  # The tokens in each page. Pages with none come last.
    members: Int[AnyArray, "groups members"]  # Slots, or -1.
    group: Int[AnyArray, " slots"]
    member: Int[AnyArray, " slots"]
    own_pages: Int[AnyArray, "slots own_pages"]
    own_length: Int[AnyArray, " slots"]

    def filled(
        self, live: Bool[Array, " slots"], page_tokens: int
    ) -> tuple[Int[Array, "groups trunk_pages"], Int[Array, "slots own_pages"]]:
        """The tokens to read in each page of one replica: none where only finished branches would read them."""
        wanted = ((self.members >= 0) & live[self.members]).any(1)
        own = jnp.clip(self.own_length[:, None] - page_tokens * jnp.arange(self.own_pages.shape[1]), 0, page_tokens)
        return self.trunk_filled * wanted[:, None], own * live[:, None]


@functools.partial(jax.jit, static_argnames=("config", "pages", "page_tokens", "dtype"))
def empty_cache(config: DecoderConfig, pages: int, page_tokens: int, dtype: DTypeLike) -> KVCache:
    """With `pages` for each replica of the mesh that `jax.set_mesh` set."""
    replicas = shard_count(jax.sharding.get_abstract_mesh(), "batch")
    zeros = jnp.zeros((config.layers, replicas * pages, config.kv_heads, page_tokens, config.head_dim), dtype)
    return KVCache(*[constrain(zeros, None, "batch", "heads")] * 2)


def write_pages(cache: KVCache, new: KeysValues, pages: Int[Array, "replicas row_pages"]) -> KVCache:
    """Stores one prefilled row for each replica, a page at a time."""

    def write(pool: Array, row: Array, pages: Array) -> Array:
        layers, _, kv_heads, page_tokens, dim = pool.shape
        entries = row.reshape(layers, -1, page_tokens, kv_heads, dim).swapaxes(2, 3)
        return pool.at[jnp.arange(layers)[:, None], pages].set(entries, mode="drop")

    return _write(write, cache, new, pages)


def write_tokens(cache: KVCache, new: KeysValues, table: PageTable, kept: Bool[Array, "slots queries"]) -> KVCache:
    """Appends the `kept` ones of each slot's new tokens to its own pages."""

    def write(pool: Array, entries: Array, table: PageTable, kept: Array) -> Array:
        layers, _, kv_heads, page_tokens, _ = pool.shape
        column, offset = jnp.divmod(table.own_length[:, None] + jnp.arange(kept.shape[1]), page_tokens)
        page = jnp.where(kept, jnp.take_along_axis(table.own_pages, column, 1, mode="clip"), NO_PAGE)
        # Single vectors. To scatter larger windows, the TPU's compiler would first transpose the whole pool.
        layer, head = jnp.arange(layers)[:, None, None, None], jnp.arange(kv_heads)
        return pool.at[layer, page[..., None], head, offset[..., None]].set(entries, mode="drop")

    return _write(write, cache, new, table, kept)


def _write(write: Callable[..., Array], cache: KVCache, new: KeysValues, *places: Any) -> KVCache:
    pool, rows = specs(cache)
    entries = PartitionSpec(None, pool[1], None, pool[2])
    on_each = jax.shard_map(write, in_specs=(pool, entries, *[rows] * len(places)), out_specs=pool, check_vma=False)
    return KVCache(*(on_each(array, entry, *places) for array, entry in zip(cache, new, strict=True)))


def specs(cache: KVCache) -> tuple[PartitionSpec, PartitionSpec]:
    """How the pool is split among the devices, and how anything is that has rows for each replica."""
    pool = partition(jax.sharding.get_abstract_mesh(), cache.keys.shape, (None, "batch", "heads"))
    return pool, PartitionSpec(pool[1])
