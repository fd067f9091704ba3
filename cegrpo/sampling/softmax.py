"""A softmax-weighted sum that is taken over the keys a part at a time, in float32."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

LOWEST = float(jnp.finfo(jnp.float32).min)  # The peak over no keys. Being finite, it can be subtracted.


class Softmax(NamedTuple):
    """Over the keys so far: the highest score, and the sums of `exp(score - peak)` and of that times the value."""

    peak: Float[Array, "... queries 1"]
    total: Float[Array, "... queries 1"]
    weighted: Float[Array, "... queries dim"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        """For queries of this shape."""
        column = (*shape[:-1], 1)
        return cls(jnp.full(column, LOWEST, jnp.float32), jnp.zeros(column, jnp.float32), jnp.zeros(shape, jnp.float32))

    @classmethod
    def over(
        cls,
        queries: Float[Array, "... queries dim"],
        keys: Float[Array, "... keys dim"],
        values: Float[Array, "... keys dim"],
        seen: Bool[Array, "... #queries keys"],
    ) -> "Softmax":
        scores = jnp.einsum("...qd,...kd->...qk", queries, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(seen, scores * keys.shape[-1] ** -0.5, -jnp.inf)
        peak = jnp.maximum(scores.max(-1, keepdims=True), LOWEST)
        weights = jnp.exp(scores - peak)
        weighted = jnp.matmul(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
        return cls(peak, weights.sum(-1, keepdims=True), weighted)


def merge(parts: Sequence[Softmax]) -> Softmax:
    """The softmax over all the parts' keys."""
    peak = functools.reduce(jnp.maximum, (part.peak for part in parts))
    decays = [jnp.exp(part.peak - peak) for part in parts]
    total = functools.reduce(jnp.add, (decay * part.total for decay, part in zip(decays, parts, strict=True)))
    weighted = functools.reduce(jnp.add, (decay * part.weighted for decay, part in zip(decays, parts, strict=True)))
    return Softmax(peak, total, weighted)
