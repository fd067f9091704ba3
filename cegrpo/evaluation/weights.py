"""Tells weights apart where their folder's name, stage and step do not."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32


def fingerprint(weights: Any) -> str:
    """The same on any mesh, since sums of whole numbers do not depend on their order. Every host must call it."""
    return hashlib.sha256(np.asarray(_sums(jax.tree.leaves(weights)).addressable_data(0)).tobytes()).hexdigest()[:16]


@jax.jit
def _sums(leaves: list[Array]) -> UInt32[Array, " leaves"]:
    return jnp.stack([jax.lax.bitcast_convert_type(leaf.astype(jnp.float32), jnp.uint32).sum() for leaf in leaves])
