"""Reads the cache in plain XLA, for any device. It is the reference for the TPU's kernel.

The filled pages are listed, the trunks' apart from the branches' own, and a loop takes a block of a list at a time.
Each function sees one device's arrays.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from cegrpo.sampling.kv_cache import KVCache, PageTable
from cegrpo.sampling.softmax import LOWEST, Softmax, merge

FEWEST_TOKENS = 512  # In a block, so that a turn of the loop is worth its own cost.


class PageList(NamedTuple):
    """The last block is padded with the list's first page, as if it held no tokens."""

    blocks: Int[Array, " 1"]
    reader: Int[Array, "most_blocks block"]  # A group, or a slot.
    page: Int[Array, "most_blocks block"]
    filled: Int[Array, "most_blocks block"]


Plan = tuple[PageList, PageList]


def plan(cache: KVCache, table: PageTable, live: Bool[Array, " slots"]) -> Plan:
    """A block has a page for each slot, so that the turns of the loop do not grow with the batch."""
    trunk_filled, own_filled = table.filled(live, cache.page_tokens)
    block = max(len(live), FEWEST_TOKENS // cache.page_tokens)
    return _list_pages(table.trunk_pages, trunk_filled, block), _list_pages(table.own_pages, own_filled, block)


def read(
    cache: KVCache, table: PageTable, lists: Plan, layer: Int[Array, ""], queries: Float[Array, "slots kv_heads q dim"]
) -> Softmax:
    """Each slot's softmax over its trunk and its own pages. A group's queries go through its trunk together."""
    groups, members = table.members.shape
    _, kv_heads, count, dim = queries.shape
    together = queries[table.members].swapaxes(1, 2).reshape(groups, kv_heads, members * count, dim)
    by_group = _read_list(cache, lists[0], layer, together)
    by_slot = (x.reshape(groups, kv_heads, members, count, -1)[table.group, :, table.member] for x in by_group)
    return merge([Softmax(*by_slot), _read_list(cache, lists[1], layer, queries)])


def _list_pages(pages: Int[Array, "readers width"], filled: Int[Array, "readers width"], block: int) -> PageList:
    size, count = pages.size + -pages.size % block, jnp.count_nonzero(filled)
    reader, column = jnp.nonzero(filled, size=size)
    real = jnp.arange(size) < count
    page = pages[reader, column]
    columns = (reader, jnp.where(real, page, page[0]), filled[reader, column] * real)
    return PageList((count[None] + block - 1) // block, *(array.reshape(-1, block) for array in columns))


def _read_list(
    cache: KVCache, listed: PageList, layer: Array, queries: Float[Array, "readers kv_heads q dim"]
) -> Softmax:
    def add_block(index: Array, so_far: Softmax) -> Softmax:
        reader, page, filled = listed.reader[index], listed.page[index], listed.filled[index]
        seen = jnp.arange(cache.page_tokens) < filled[:, None, None, None]
        by_page = Softmax.over(queries[reader], cache.keys[layer, page], cache.values[layer, page], seen)

        # A reader may have several pages in the block. A product adds them up in a fixed order, unlike a scatter.
        belongs = jnp.arange(len(queries))[:, None] == reader
        peak = jnp.maximum(so_far.peak, jnp.where(belongs[..., None, None, None], by_page.peak, LOWEST).max(1))
        decay, scale = jnp.exp(so_far.peak - peak), jnp.exp(by_page.peak - peak[reader])
        total, weighted = (
            decay * old + jnp.tensordot(belongs.astype(jnp.float32), scale * new, 1, precision="highest")
            for old, new in ((so_far.total, by_page.total), (so_far.weighted, by_page.weighted))
        )
        return Softmax(peak, total, weighted)

    return jax.lax.fori_loop(0, listed.blocks[0], add_block, Softmax.empty(queries.shape))
