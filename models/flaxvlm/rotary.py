"""Rotary position embeddings over one or several position axes."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


class Rotation(NamedTuple):
    cos: Float[Array, "... 1 half"]
    sin: Float[Array, "... 1 half"]

    def __call__(self, x: Float[Array, "... heads dim"]) -> Float[Array, "... heads dim"]:
        """Turns each pair of dimensions (i, i + dim / 2), in float32."""
        a, b = jnp.split(x.astype(jnp.float32), 2, -1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Rotary:
    """For each pair of dimensions, its frequency and the position axis that turns it."""

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]

    def at(self, positions: Int[Array, "... axes"]) -> Rotation:
        # Elementwise, because a TPU's default matmul would round the angles to bfloat16.
        angles = positions[..., None, np.array(self.axes)].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles), jnp.sin(angles))


def frequencies(base: float, count: int) -> tuple[float, ...]:
    """`base ** (-i / count)` for each i, rounded as transformers rounds it."""
    return tuple((1 / np.float32(base) ** (np.arange(count, dtype=np.float32) / count)).tolist())
