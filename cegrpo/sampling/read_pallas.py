"""Reads the cache with a Pallas kernel for TPUs. Any other device interprets it, slowly.

The kernel's grid is a list of steps, each with a few filled pages of one trunk or of one branch. A group's steps stand
together, so its queries and its softmax stay on the chip while its pages stream past. Each function sees one device's
arrays.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool, Float, Int

from cegrpo.sampling.kv_cache import KVCache, PageTable
from cegrpo.sampling.softmax import Softmax, merge
from flaxvlm.attention.kernels import platform

STEP_BYTES, MOST_PAGES = 1 << 20, 4  # Of a step, which has a fixed cost however little it reads.
SUBLANES = 8  # With a multiple of this many float32 rows, the branches' queries stack into one matrix for free.
TRUNK = -1


class Plan(NamedTuple):
    """`pages` and `filled` are flat, as the chip's scalar memory would pad a short last axis."""

    steps: Int[Array, " 1"]
    group: Int[Array, " most_steps"]
    member: Int[Array, " most_steps"]  # Whose pages these are, or TRUNK.
    pages: Int[Array, " most_steps*step_pages"]
    filled: Int[Array, " most_steps*step_pages"]
    visited: Bool[Array, " groups"]


def plan(cache: KVCache, table: PageTable, live: Bool[Array, " slots"]) -> Plan:
    width, (groups, members) = _step_pages(cache), table.members.shape
    trunk_filled, own_filled = table.filled(live, cache.page_tokens)

    def by_step(array: Array) -> Array:
        """Each group's pages, cut into steps."""
        padding = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % width)]
        return jnp.pad(array, padding).reshape(groups, -1, width)

    trunks = by_step(table.trunk_pages), by_step(trunk_filled)
    own = by_step(table.own_pages[table.members]), by_step(own_filled[table.members] * (table.members >= 0)[..., None])
    pages, filled = (jnp.concatenate(parts, 1).reshape(-1, width) for parts in zip(trunks, own, strict=True))
    owners = np.repeat([TRUNK, *range(members)], [trunks[0].shape[1], *[own[0].shape[1] // members] * members])

    needed = filled[:, 0] > 0
    order = jnp.argsort(~needed, stable=True)
    pages, filled = pages[order], filled[order]
    # Where a step has a page too few, it names the one that was there in the step before. Pallas then fetches nothing.
    pages = jax.lax.associative_scan(lambda old, new: jnp.where(new < 0, old, new), jnp.where(filled > 0, pages, -1))
    pages = jnp.where(pages < 0, jnp.maximum(pages[0, 0], 0), pages)
    group, column = jnp.divmod(order, len(owners))
    steps, visited = jnp.maximum(needed.sum(), 1), needed.reshape(groups, -1).any(1)
    return Plan(steps[None], group, jnp.asarray(owners)[column], pages.ravel(), filled.ravel(), visited)


def read(
    cache: KVCache, table: PageTable, steps: Plan, layer: Int[Array, ""], queries: Float[Array, "slots kv_heads q dim"]
) -> Softmax:
    """Each slot's softmax over its trunk and its own pages."""
    width, count = _step_pages(cache), queries.shape[2]
    padded = jnp.pad(queries.astype(jnp.float32), ((0, 0), (0, 0), (0, -count % SUBLANES), (0, 0)))
    together = padded[table.members]
    shapes = [(*together.shape[:-1], columns) for columns in (1, 1, together.shape[-1])]

    def of_group(shape: tuple[int, ...]) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape[1:]), lambda step, layer, group, *_: (group[step], 0, 0, 0, 0))

    def page(index: int) -> pl.BlockSpec:
        def place(step: Array, layer: Any, group: Any, member: Any, pages: Any, filled: Any) -> tuple[Any, ...]:
            return layer[0], pages[step * width + index], 0, 0, 0

        return pl.BlockSpec((None, None, *cache.keys.shape[2:]), place)

    scalars = (layer[None], steps.group, steps.member, steps.pages, steps.filled)
    by_group = pl.pallas_call(
        _kernel,
        out_shape=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(steps.steps[0],),
            in_specs=[of_group(together.shape), [*map(page, range(width))], [*map(page, range(width))]],
            out_specs=[*map(of_group, shapes)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=platform() != "tpu",
        name="paged_attention",
    )(*scalars, together, [cache.keys] * width, [cache.values] * width)

    # The kernel never wrote the result of a group that has nothing to read.
    visited = steps.visited[table.group, None, None, None]
    by_slot = (array[table.group, table.member, :, :count] for array in by_group)
    return Softmax(*(jnp.where(visited, *pair) for pair in zip(by_slot, Softmax.empty(queries.shape), strict=True)))


def _step_pages(cache: KVCache) -> int:
    page_bytes = 2 * math.prod(cache.keys.shape[2:]) * cache.keys.dtype.itemsize
    return min(max(STEP_BYTES // page_bytes, 1), MOST_PAGES)


def _kernel(
    layer: Any, group: Any, member: Any, pages: Any, filled: Any, queries: Any, keys: Any, values: Any, *softmax: Any
) -> None:
    """One step. `queries` and the parts of `softmax` are [members, kv_heads, q, ...], and a page is [kv_heads, ...]."""
    step, width, (kv_heads, page_tokens, dim) = pl.program_id(0), len(keys), keys[0].shape

    @pl.when((step == 0) | (group[step] != group[jnp.maximum(step - 1, 0)]))
    def start_group() -> None:
        for ref, empty in zip(softmax, Softmax.empty(queries.shape), strict=True):
            ref[...] = empty

    def add_pages(readers: Any) -> None:
        column = jax.lax.broadcasted_iota(jnp.int32, (1, width * page_tokens), 1)
        end = jnp.zeros_like(column)
        for index in range(width):
            end = jnp.where(column >= index * page_tokens, index * page_tokens + filled[step * width + index], end)
        for head in range(kv_heads):
            k, v = (jnp.concatenate([ref[head] for ref in refs]) for refs in (keys, values))
            q = queries[readers, head]
            so_far = Softmax(*(ref[readers, head].reshape(-1, ref.shape[-1]) for ref in softmax))
            more = Softmax.over(q.reshape(-1, dim).astype(k.dtype), k, v, column < end)
            for ref, new in zip(softmax, merge([so_far, more]), strict=True):
                ref[readers, head] = new.reshape(*q.shape[:-1], ref.shape[-1])

    pl.when(member[step] == TRUNK)(lambda: add_pages(slice(None)))
    pl.when(member[step] != TRUNK)(lambda: add_pages(member[step]))
