"""Attention in plain XLA, under the mask of `flaxvlm.attention`.

Each block of queries visits spans of keys, with a running softmax. The backward pass visits them again, and so no
scores are stored. A short row is cut into a few stripes, each with one span of all the keys that it may see: large,
independent matmuls, which keep every core busy. A long row is cut into tiles, and a loop visits those that the mask
does not leave empty, in memory that grows linearly.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

QUERY_BLOCK = 512  # The side of a tile. A stripe is half as high.
MOST_STRIPES = 8
NARROW, SMALL_TILE = 256, 64  # With fewer channels than this, a CPU gains more by skipping than by large matmuls.
SAVED = "attention"  # Names the output and the softmax's normalizer, for a policy of `jax.checkpoint`.
_HIDDEN = -1e30  # Finite, as a query may see none of a span.
_slice = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)

Queries = Float[Array, "blocks batch kv_heads size*group dim"]
Keys = Float[Array, "batch kv_heads length dim"]
PerKey = Int[Array, "batch length"]


class _Cut(NamedTuple):
    size: int  # Of a block of queries.
    tiled: bool
    causal: bool


def blocked(q: Array, k: Array, v: Array, end: Array, begin: Array | None) -> Array:
    """Plain XLA, for any device."""
    batch, length, heads, dim = q.shape
    narrow = jax.default_backend() == "cpu" and heads * dim < NARROW
    stripes = math.ceil(2 * length / QUERY_BLOCK)
    if stripes > (1 if narrow else MOST_STRIPES):
        cut = _Cut(min(SMALL_TILE, QUERY_BLOCK) if narrow else QUERY_BLOCK, tiled=True, causal=begin is None)
    else:
        cut = _Cut(math.ceil(length / stripes), tiled=False, causal=begin is None)

    padding = jnp.arange(length, length + -length % cut.size)[None].repeat(batch, 0)
    begin = jnp.broadcast_to(jnp.arange(length) if begin is None else begin, end.shape)
    begin, end = jnp.append(begin, padding, 1), jnp.append(end, padding + 1, 1)
    q, k, v = (jnp.pad(x, ((0, 0), (0, padding.shape[1]), (0, 0), (0, 0))) for x in (q, k, v))
    q = q.reshape(batch, -1, cut.size, k.shape[2], heads // k.shape[2], dim).transpose(1, 0, 3, 2, 4, 5)
    out = _attend(q.reshape(*q.shape[:3], -1, dim), k.swapaxes(1, 2), v.swapaxes(1, 2), begin, end, cut)
    return out.reshape(q.shape).transpose(1, 0, 3, 2, 4, 5).reshape(batch, -1, heads, dim)[:, :length]


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Queries, k: Keys, v: Keys, begin: PerKey, end: PerKey, cut: _Cut) -> Queries:
    return _forward(q, k, v, begin, end, cut)[0]


def _forward(q: Queries, k: Keys, v: Keys, begin: PerKey, end: PerKey, cut: _Cut) -> tuple[Queries, Any]:
    def visit(state: Any, scores: Array, k: Array, v: Array, at: Array) -> Any:
        out, most, total = state
        new_most = jnp.maximum(most, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_most), jnp.exp(most - new_most)
        return out * decay + _matmul(weights, v), new_most, total * decay + weights.sum(-1, keepdims=True)

    def block(_: None, over_keys: Callable[..., Any], q: Array) -> Any:
        column = jnp.zeros((*q.shape[:-1], 1))
        out, most, total = over_keys(visit, (jnp.zeros(q.shape), column + _HIDDEN, column))
        return None, ((out / total).astype(q.dtype), most + jnp.log(total))

    _, results = _over_queries(block, None, (q,), k, v, begin, end, cut)
    out, normalizer = (checkpoint_name(result, SAVED) for result in results)
    return out, (q, k, v, begin, end, out, normalizer)


def _backward(cut: _Cut, saved: Any, d_out: Queries) -> tuple[Queries, Keys, Keys, None, None]:
    """The gradients of keys and values are summed transposed, so that no matmul needs the scores transposed."""
    q, k, v, begin, end, out, normalizer = saved
    mean = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)

    def block(sums: Any, over_keys: Callable[..., Any], q: Array, d_out: Array, normalizer: Array, mean: Array) -> Any:
        q_t, d_out_t = jax.lax.optimization_barrier((q.mT, d_out.mT))  # Or XLA would fold these into the matmuls.

        def visit(state: Any, scores: Array, k: Array, v: Array, at: Array) -> Any:
            d_q, d_k, d_v = state
            weights = jnp.exp(scores - normalizer)
            d_scores = (weights * (_matmul(d_out, v.mT) - mean) * q.shape[-1] ** -0.5).astype(q.dtype)
            d_k = _add_at(d_k, _matmul(q_t, d_scores), at)
            d_v = _add_at(d_v, _matmul(d_out_t, weights.astype(q.dtype)), at)
            return d_q + _matmul(d_scores, k), d_k, d_v

        d_q, d_k, d_v = over_keys(visit, (jnp.zeros(q.shape), *sums))
        return (d_k, d_v), d_q.astype(q.dtype)

    zeros = jnp.zeros(k.mT.shape)
    (d_k, d_v), d_q = _over_queries(block, (zeros, zeros), (q, d_out, normalizer, mean), k, v, begin, end, cut)
    return d_q, d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None, None


_attend.defvjp(_forward, _backward)


def _over_queries(
    block: Callable[..., Any], carry: Any, arrays: Any, k: Keys, v: Keys, begin: PerKey, end: PerKey, cut: _Cut
) -> Any:
    """Scans `block(carry, over_keys, *arrays)` over the blocks of queries, which are the first of `arrays`.

    `over_keys(visit, state)` folds `visit(state, masked scores, keys, values, first key's index)` over their spans.
    """
    size, length = cut.size, end.shape[1]

    def span(q: Array, start: Any, at: Any, count: int) -> tuple[Array, Array, Array, Any]:
        take = functools.partial(_slice, start_index=at, slice_size=count)
        index = start + jnp.arange(q.shape[2])[:, None] // (q.shape[2] // size)
        visible = (take(begin[:, None, None], axis=3) <= index) & (index < take(end[:, None, None], axis=3))
        keys, values = take(k, axis=2), take(v, axis=2)
        return jnp.where(visible, _matmul(q, keys.mT) * q.shape[-1] ** -0.5, _HIDDEN), keys, values, at

    def stripe(carry: Any, start: int, own: Any) -> Any:
        spanned = span(own[0], start, 0, start + size if cut.causal else length)
        return block(carry, lambda visit, state: visit(state, *spanned), *own)

    def row_of_tiles(carry: Any, scanned: Any) -> Any:
        start, order, count, own = scanned

        def over_keys(visit: Callable[..., Any], state: Any) -> Any:
            return jax.lax.fori_loop(0, count, lambda i, s: visit(s, *span(own[0], start, order[i], size)), state)

        return block(carry, over_keys, *own)

    if cut.tiled:
        starts = jnp.arange(0, length, size)
        first = begin.reshape(len(end), -1, size).min((0, 2))
        last = end.reshape(len(end), -1, size).max((0, 2))
        seen = (first < starts[:, None] + size) & (starts[:, None] < last)
        return jax.lax.scan(row_of_tiles, carry, (starts, jnp.argsort(~seen) * size, seen.sum(1), arrays))
    results = []
    for index in range(length // size):
        carry, result = stripe(carry, index * size, [array[index] for array in arrays])
        results.append(result)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *results)


def _matmul(a: Array, b: Array) -> Array:
    """In the dtype of `b`, summed in float32."""
    return jnp.einsum("bhij,bhjk->bhik", a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _add_at(sums: Array, more: Array, at: Any) -> Array:
    more += _slice(sums, at, more.shape[3], 3)
    return jax.lax.dynamic_update_slice_in_dim(sums, more, at, 3, allow_negative_indices=False)
