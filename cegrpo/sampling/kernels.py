"""Decoding's two GPU kernels, in Pallas for Triton. Each takes a layer's number and reads that layer where it lies.

A kernel splits its sum into parts, to have a program for every multiprocessor, and XLA fuses the parts' sum into
whatever comes next.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array, Float, Int

from cegrpo.sampling.cache import Context, Softmax, block_size
from flaxvlm.decoder import DecoderConfig
from flaxvlm.encoding import bucket
from flaxvlm.sharding import partition

INTERPRET = False  # For tests, which have no GPU.
SMALLEST = 16  # The least side of a product in Triton.
OUTPUTS, INPUTS, STAGES, WARPS, PROGRAMS = 64, 128, 4, 4, 256
KEYS, PARTS, READ_STAGES, READ_WARPS = 64, 4, 2, 4


def can_run(config: DecoderConfig, slots: int) -> bool:
    """Blocks are powers of two. With many slots the products are no longer thin, and are better left to cuBLAS."""
    even = config.width % SMALLEST == config.mlp_width % SMALLEST == 0
    return even and config.head_dim == bucket(config.head_dim, SMALLEST) and slots <= 128


def multiply(
    x: Float[Array, "slots inputs"], stacks: Sequence[Float[Array, "layers _ inputs"]], layer: Int[Array, ""]
) -> list[Float[Array, "slots _"]]:
    """`x @ stack[layer].T` for each stack, in float32."""
    (slots, inputs), sizes = x.shape, [stack.shape[1] for stack in stacks]
    rows, edges = bucket(slots, SMALLEST), [0, *itertools.accumulate(sizes)]
    width, depth = math.gcd(OUTPUTS, *sizes), math.gcd(INPUTS if rows <= 32 else INPUTS // 2, inputs)
    parts = math.gcd(bucket(PROGRAMS * width // edges[-1]), inputs // depth)
    turns = inputs // depth // parts

    def kernel(layer_ref: Any, x_ref: Any, stack_refs: Any, out_ref: Any) -> None:
        layer, column, part = layer_ref[0], pl.program_id(0) * width, pl.program_id(1)
        real = (jnp.arange(rows) < slots)[:, None]

        def product(stack_ref: Any, edge: int) -> None:
            def add(turn: Array, total: Array) -> Array:
                span = pl.ds((part * turns + turn) * depth, depth)
                left = triton.load(x_ref.at[pl.ds(0, rows), span], mask=real, other=0)
                right = stack_ref[layer, pl.ds(column - edge, width), span].astype(left.dtype)
                return total + _times_transposed(left, right)

            total = jax.lax.fori_loop(0, turns, add, jnp.zeros((rows, width)))
            out_ref[part, :, pl.ds(column, width)] = total

        for stack_ref, start, stop in zip(stack_refs, edges, edges[1:], strict=False):
            pl.when((start <= column) & (column < stop))(functools.partial(product, stack_ref, start))

    out = jax.ShapeDtypeStruct((parts, rows, edges[-1]), jnp.float32)
    call = _call(f"multiply_{edges[-1]}x{inputs}", kernel, out, (edges[-1] // width, parts), WARPS, STAGES)
    out = call(layer[None], x, list(stacks))
    spans = itertools.pairwise(edges)
    return [functools.reduce(jnp.add, (out[part, :slots, a:b] for part in range(parts))) for a, b in spans]


def read(context: Context, layer: Int[Array, ""], queries: Float[Array, "slots kv_heads group dim"]) -> list[Softmax]:
    """A `cache.Read` that reads only what is filled. A trunk's branches meet its keys in the GPU's L2 cache."""
    table = context.table
    trunk_lengths = jnp.where(context.live, table.lengths[table.trunk], 0)
    books = jnp.stack([table.trunk, trunk_lengths, context.suffix_lengths])
    call, mesh = _read, jax.sharding.get_abstract_mesh()
    if mesh.size > 1:  # The compiler cannot split a kernel, so each device is given its own heads.
        heads = partition(mesh, queries.shape, (None, "heads"))
        stacked = jax.P(None, *heads)
        specs = (jax.P(), jax.P(), heads, stacked, stacked)
        call = jax.shard_map(_read, in_specs=specs, out_specs=stacked, check_vma=False)
    parts = call(layer[None], books, queries, context.trunks, context.suffixes)
    return [Softmax(*(x[part, :, :, : queries.shape[2]] for x in parts)) for part in range(PARTS)]


def _read(layer: Array, books: Array, queries: Array, *caches: Any) -> Softmax:
    slots, kv_heads, group, dim = queries.shape
    rows = bucket(group, SMALLEST)

    def kernel(layer_ref: Any, books_ref: Any, queries_ref: Any, cache_refs: Any, *out_refs: Any) -> None:
        layer, slot, head, part = layer_ref[0], pl.program_id(0), pl.program_id(1), pl.program_id(2)
        real = (jnp.arange(rows) < group)[:, None]
        own = triton.load(queries_ref.at[slot, head, pl.ds(0, rows), :], mask=real, other=0)

        def add_cache(softmax: Any, cache: Any, row: Array, length: Array) -> Any:
            block = min(KEYS, block_size(cache.keys.shape[3]))

            def add_block(turn: Array, softmax: Any) -> Any:
                start = (turn * PARTS + part) * block
                keys, values = (ref[layer, row, head, pl.ds(start, block), :] for ref in cache)
                filled = (start + jnp.arange(block) < length)[None]
                scores = jnp.where(filled, _times_transposed(own, keys) * dim**-0.5, -jnp.inf)
                peak = jnp.maximum(softmax[0], scores.max(1))
                decay, weights = jnp.exp(softmax[0] - peak), jnp.exp(scores - peak[:, None])
                more = jnp.dot(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
                return peak, softmax[1] * decay + weights.sum(1), softmax[2] * decay[:, None] + more

            turns = jax.lax.div(length - part * block + PARTS * block - 1, PARTS * block)
            return jax.lax.fori_loop(0, turns, add_block, softmax)

        softmax = (jnp.full(rows, jnp.finfo(jnp.float32).min), jnp.zeros(rows), jnp.zeros((rows, dim)))
        softmax = add_cache(softmax, cache_refs[0], books_ref[0, slot], books_ref[1, slot])
        peak, total, weighted = add_cache(softmax, cache_refs[1], slot, books_ref[2, slot])
        for ref, value in zip(out_refs, (peak[:, None], total[:, None], weighted), strict=True):
            triton.store(ref.at[part, slot, head], value, mask=real)

    out = [jax.ShapeDtypeStruct((PARTS, slots, kv_heads, rows, size), jnp.float32) for size in (1, 1, dim)]
    call = _call("read", kernel, out, (slots, kv_heads, PARTS), READ_WARPS, READ_STAGES)
    return Softmax(*call(layer, books, queries, caches))


def _times_transposed(left: Array, right: Array) -> Array:
    return jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _call(name: str, kernel: Any, out: Any, grid: tuple[int, ...], warps: int, stages: int) -> Any:
    settings = triton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(kernel, out, grid=grid, compiler_params=settings, interpret=INTERPRET, name=name)
