"""Flash attention under the mask of `flaxvlm.attention`, for TPUs and GPUs.

The mask is worked out from `begin` and `end` a block at a time, and a block that it leaves empty is never read. Scores
are in base 2. There are three kernels: the values, the queries' gradient, and that of the keys and values.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from flaxvlm.attention.blocks import Arrays, BlockFn, Mosaic, Triton
from flaxvlm.attention.xla import SAVED

_HIDDEN = -1e30  # Finite, as a query may see nothing in its first blocks. Its first visible key wipes what they left.


class Plan(NamedTuple):
    """How each kernel runs, and the smallest head that they take."""

    forward: Mosaic | Triton
    queries: Mosaic | Triton
    keys: Mosaic | Triton
    least_dim: int


def plan_for(platform: str, dtype: DTypeLike, interpret: bool = False) -> Plan:
    """Float32 gets small blocks: large ones take minutes to compile for a TPU, and overflow a GPU's shared memory."""
    wide = jnp.dtype(dtype).itemsize > 2
    if platform == "gpu":
        driver = Triton(32, 32, interpret=interpret) if wide else Triton(64, 64, interpret=interpret)
        return Plan(driver, driver, driver, 16)
    square = Mosaic(128, 128, interpret) if wide else Mosaic(512, 512, interpret)
    return Plan(square, square, square, 128)


def attend(q: Array, k: Array, v: Array, begin: Array, end: Array, plan: Plan) -> Array:
    """Pads the rows to whole blocks, with tokens that see themselves, and the heads to a power of two."""
    _, length, _, dim = q.shape
    block = max(max(driver.own, driver.other) for driver in (plan.forward, plan.queries, plan.keys))
    extra = -length % block
    wider = max(1 << (dim - 1).bit_length(), plan.least_dim) - dim
    q, k, v = (jnp.pad(x, ((0, 0), (0, extra), (0, 0), (0, wider))) for x in (q, k, v))
    padding = jnp.broadcast_to(jnp.arange(length, length + extra), (len(q), extra))
    begin, end = jnp.append(begin, padding, 1)[:, None], jnp.append(end, padding + 1, 1)[:, None]
    return _attend(plan, dim**-0.5, q, k, v, begin, end)[:, :length, :, :dim]


def block_mask(begin: Array, end: Array, queries: int, keys: int) -> Int[Array, "batch query_blocks key_blocks"]:
    """For blocks of these sizes, whether the mask is EMPTY (0), PARTIAL (1) or FULL (2)."""
    first = jnp.arange(0, end.shape[-1], queries)[:, None]
    begin, end = (x.reshape(len(x), 1, -1, keys) for x in (begin, end))
    some = (begin.min(-1) < first + queries) & (first < end.max(-1))
    every = (begin.max(-1) <= first) & (first + queries <= end.min(-1))
    return some.astype(jnp.int32) + every


def _forward(plan: Plan, scale: float, q: Array, k: Array, v: Array, begin: Array, end: Array) -> tuple[Array, Arrays]:
    def start(block: int, dim: int) -> Arrays:
        return jnp.full((block, 1), _HIDDEN, jnp.float32), *_zeros(block, 1, dim)

    def step(carry: Arrays, own: Arrays, other: Arrays, places: Any) -> Arrays:
        (earlier, total, out), (q,), (k, v, begin, end) = carry, own, other
        mask = None if places is None else (begin[None], places[0], end[None])
        scores = _scores(q, k, scale, mask)
        top = jnp.maximum(earlier, scores.max(1, keepdims=True))
        weights, fade = jnp.exp2(scores - top), jnp.exp2(earlier - top)
        return top, fade * total + weights.sum(1, keepdims=True), fade * out + _dot(weights, v)

    def finish(carry: Arrays) -> Arrays:
        top, total, out = carry
        return out * (1 / total), (top + jnp.log(total) * math.log2(math.e)).squeeze(1)

    per_query = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1]), jnp.float32)
    block_fn = BlockFn("flash_forward", start, step, finish)
    mask = block_mask(begin, end, plan.forward.own, plan.forward.other)
    results = plan.forward(block_fn, mask, (q,), (k, v, begin, end), [_like(q), per_query])
    out, log_total = (checkpoint_name(result, SAVED) for result in results)
    return out, (q, k, v, begin, end, out, log_total)


def _backward(plan: Plan, scale: float, saved: Arrays, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v, begin, end, out, log_total = saved
    mean = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2)  # Of the weights' gradient, under the weights.
    queries, keys = (q, d_out, log_total, mean), (k, v, begin, end)

    def to_queries(carry: Arrays, own: Arrays, other: Arrays, places: Any) -> Arrays:
        (q, d_out, log_total, mean), (k, v, begin, end) = own, other
        mask = None if places is None else (begin[None], places[0], end[None])
        weights = jnp.exp2(_scores(q, k, scale, mask) - log_total[:, None])
        return (carry[0] + _dot(weights * (_pairwise(d_out, v) - mean[:, None]), k),)

    def to_keys(carry: Arrays, own: Arrays, other: Arrays, places: Any) -> Arrays:
        """The same transposed, with a row for each key."""
        (k, v, begin, end), (q, d_out, log_total, mean) = own, other
        mask = None if places is None else (begin[:, None], places[1], end[:, None])
        weights = jnp.exp2(_scores(k, q, scale, mask) - log_total[None])
        d_v = carry[1] + _dot(weights, d_out)
        return carry[0] + _dot(weights * (_pairwise(v, d_out) - mean[None]), q), d_v

    def scale_first(carry: Arrays) -> Arrays:
        """The gradients of queries and keys have the scores' scale, and that of the values has none."""
        return carry[0] * scale, *carry[1:]

    block_fn = BlockFn("flash_queries", lambda block, dim: _zeros(block, dim), to_queries, scale_first)
    mask = block_mask(begin, end, plan.queries.own, plan.queries.other)
    (d_q,) = plan.queries(block_fn, mask, queries, keys, [_like(q)])
    block_fn = BlockFn("flash_keys", lambda block, dim: _zeros(block, dim, dim), to_keys, scale_first)
    mask = block_mask(begin, end, plan.keys.other, plan.keys.own).swapaxes(1, 2)
    d_k, d_v = plan.keys(block_fn, mask, keys, queries, [_like(k), _like(v)])
    return d_q, d_k, d_v, None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(plan: Plan, scale: float, q: Array, k: Array, v: Array, begin: Array, end: Array) -> Array:
    return _forward(plan, scale, q, k, v, begin, end)[0]


_attend.defvjp(_forward, _backward)


def _scores(rows: Array, columns: Array, scale: float, mask: Arrays | None) -> Array:
    scores = _pairwise(rows, columns) * (scale * math.log2(math.e))
    if mask is None:
        return scores
    begin, query, end = mask
    return jnp.where((begin <= query) & (query < end), scores, _HIDDEN)


def _pairwise(rows: Array, columns: Array) -> Array:
    return jax.lax.dot_general(rows, columns, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _dot(weights: Array, values: Array) -> Array:
    return jnp.dot(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)


def _zeros(block: int, *widths: int) -> Arrays:
    return tuple(jnp.zeros((block, width), jnp.float32) for width in widths)


def _like(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
