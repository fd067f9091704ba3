"""Runs a `BlockFn` over the blocks of a sparse matrix as one Pallas kernel, on a TPU or on a GPU.

Each block of the `own` arrays visits the blocks of the `other` arrays for which `mask` is not EMPTY, and carries a
running result. An array is either [batch, length, heads, dim] or [batch, heads, length], and a `BlockFn` sees one head
of one block: [block, dim] or [block]. Arrays may have different numbers of heads. A head is then paired with each of
those that are grouped with it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

Arrays = Sequence[Array]
EMPTY, PARTIAL, FULL = range(3)


@dataclasses.dataclass(frozen=True)
class BlockFn:
    """The arithmetic of a kernel.

    Attributes:
        start: (block, dim) -> the first carry, a tuple of float32 matrices.
        step: (carry, own, other, places) -> the next carry. `places` is None if the pair of blocks is FULL, and
            otherwise the own block's indices as a column and the other's as a row.
        finish: carry -> a block of each result.
    """

    name: str
    start: Callable[..., Any]
    step: Callable[..., Any]
    finish: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Triton:
    """For GPUs. Each own block is a program, which loops over the other blocks that it must visit."""

    own: int
    other: int
    warps: int = 4
    stages: int = 2
    interpret: bool = False

    def __call__(
        self, block_fn: BlockFn, mask: Int[Array, "batch own other"], own: Arrays, other: Arrays, results: Any
    ) -> Arrays:
        from jax.experimental.pallas import triton

        heads, group = _heads(own, other)
        dim = own[0].shape[-1]

        def block(ref: Any, index: Array, size: int, row: Array, head: Array) -> tuple[Any, ...]:
            span, head = pl.ds(index * size, size), _paired(ref.shape[-2], head, heads * group)
            return (row, span, head, slice(None)) if ref.ndim == 4 else (row, head, span)

        def kernel(order: Any, counts: Any, own_refs: Any, other_refs: Any, *outputs: Any) -> None:
            head, index, row = pl.program_id(0) * group, pl.program_id(1), pl.program_id(2)
            mine = [ref[block(ref, index, self.own, row, head)] for ref in own_refs]

            def visit(partial: bool, turn: Array, carry: Any) -> Any:
                other_index, member = order[row, index, jax.lax.div(turn, group)], jax.lax.rem(turn, group)
                theirs = [ref[block(ref, other_index, self.other, row, head + member)] for ref in other_refs]
                places = _places(index, self.own, other_index, self.other) if partial else None
                return block_fn.step(carry, mine, theirs, places)

            full, every = counts[row, index, 0] * group, counts[row, index, 1] * group
            carry = jax.lax.fori_loop(0, full, functools.partial(visit, False), block_fn.start(self.own, dim))
            carry = jax.lax.fori_loop(full, every, functools.partial(visit, True), carry)
            for ref, value in zip(outputs, block_fn.finish(carry), strict=True):
                ref[block(ref, index, self.own, row, head)] = value.astype(ref.dtype)

        order = jnp.argsort(-mask)  # FULL blocks first, and EMPTY ones last.
        counts = jnp.stack([(mask == FULL).sum(-1), (mask != EMPTY).sum(-1)], -1)
        return pl.pallas_call(
            kernel,
            results,
            grid=(heads, mask.shape[1], len(mask)),
            compiler_params=triton.CompilerParams(num_warps=self.warps, num_stages=self.stages),
            interpret=self.interpret,
            name=block_fn.name,
        )(order, counts, own, other)


@dataclasses.dataclass(frozen=True)
class Mosaic:
    """For TPUs. The grid runs through the pairs that are not EMPTY, and fetches each while it works on the last."""

    own: int
    other: int
    interpret: Any = False

    def __call__(
        self, block_fn: BlockFn, mask: Int[Array, "batch own other"], own: Arrays, other: Arrays, results: Any
    ) -> Arrays:
        from jax.experimental.pallas import tpu

        heads, group = _heads(own, other)
        dim = own[0].shape[-1]
        _, own_blocks, other_blocks = mask.shape
        kinds = mask.at[..., 0].max(mask.max(-1) == EMPTY).ravel()  # A block that is never visited is never written.
        pairs, count = jnp.argsort(kinds == EMPTY), (kinds != EMPTY).sum()

        def locate(pair: Array) -> tuple[Array, Array, Array]:
            line = jax.lax.div(pair, other_blocks)
            return jax.lax.div(line, own_blocks), jax.lax.rem(line, own_blocks), jax.lax.rem(pair, other_blocks)

        def spec(array: Any, is_own: bool) -> pl.BlockSpec:
            def place(head: Array, turn: Array, member: Array, pairs: Any, _: Any) -> tuple[Any, ...]:
                row, index, other_index = locate(pairs[turn])
                head = _paired(array.shape[-2], head * group + member, heads * group)
                at = index if is_own else other_index
                return (row, head, at, 0) if array.ndim == 4 else (row, head, 0, at)

            size = self.own if is_own else self.other
            return pl.BlockSpec((None, None, size, dim) if array.ndim == 4 else (None, None, 1, size), place)

        def read(refs: Any, arrays: Arrays) -> Arrays:
            return [ref[...] if array.ndim == 4 else ref[0] for ref, array in zip(refs, arrays, strict=True)]

        def write(refs: Any, values: Arrays) -> None:
            for ref, value in zip(refs, values, strict=True):
                ref[...] = value.reshape(ref.shape).astype(ref.dtype)

        def kernel(pairs: Any, kinds: Any, own_refs: Any, other_refs: Any, *refs: Any) -> None:
            outputs, carry = refs[: len(results)], refs[len(results) :]
            turn, member, last = pl.program_id(1), pl.program_id(2), pl.num_programs(1) - 1
            pair = pairs[turn]
            _, index, other_index = locate(pair)

            def ends_towards(neighbour: Array) -> Array:
                neighbours_line = jax.lax.div(pairs[jnp.clip(neighbour, 0, last)], other_blocks)
                moved = neighbours_line != jax.lax.div(pair, other_blocks)
                return moved | (neighbour < 0) | (neighbour > last)

            def visit(partial: bool) -> None:
                places = _places(index, self.own, other_index, self.other) if partial else None
                before = [ref[...] for ref in carry]
                write(carry, block_fn.step(before, read(own_refs, own), read(other_refs, other), places))

            pl.when(ends_towards(turn - 1) & (member == 0))(lambda: write(carry, block_fn.start(self.own, dim)))
            jax.lax.cond(kinds[pair] == FULL, lambda: visit(False), lambda: visit(True))
            done = ends_towards(turn + 1) & (member == group - 1)
            pl.when(done)(lambda: write(outputs, block_fn.finish([ref[...] for ref in carry])))

        def tiled(array: Array) -> Array:
            """The chip's tiles span the last two axes."""
            return array.swapaxes(1, 2) if array.ndim == 4 else array[:, :, None]

        grid = tpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(heads, count, group),
            in_specs=[tuple(spec(array, True) for array in own), tuple(spec(array, False) for array in other)],
            out_specs=[spec(result, True) for result in results],
            scratch_shapes=[tpu.VMEM(x.shape, x.dtype) for x in jax.eval_shape(lambda: block_fn.start(self.own, dim))],
        )
        outputs = pl.pallas_call(
            kernel,
            [jax.eval_shape(tiled, result) for result in results],
            grid_spec=grid,
            compiler_params=tpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
            interpret=self.interpret,
            name=block_fn.name,
        )(pairs, kinds, tuple(map(tiled, own)), tuple(map(tiled, other)))
        return [x.swapaxes(1, 2) if like.ndim == 4 else x[:, :, 0] for x, like in zip(outputs, results, strict=True)]


def _heads(own: Arrays, other: Arrays) -> tuple[int, int]:
    """The own side's heads, and how many of the other's go with each."""
    return own[0].shape[-2], max(other[0].shape[-2] // own[0].shape[-2], 1)


def _paired(heads: int, head: Array, most: int) -> Array:
    """Among `heads`, the one that goes with `head` of the `most` that any array has."""
    return jax.lax.div(head, most // heads)


def _places(index: Array, own: int, other_index: Array, other: int) -> tuple[Array, Array]:
    iota = functools.partial(jax.lax.broadcasted_iota, jnp.int32)
    return index * own + iota((own, 1), 0), other_index * other + iota((1, other), 1)
