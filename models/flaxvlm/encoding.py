"""Runs the vision tower on images of any sizes, in a few compiled shapes."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Float

from flaxvlm.layers import cast
from flaxvlm.sharding import by_rows, shard_count

PATCHES_PER_DEVICE = 1024


def bucket(size: int, smallest: int = 1) -> int:
    """The least power of two that holds `size` and `smallest`."""
    return 1 << (max(size, smallest, 1) - 1).bit_length()


def buckets(largest: int, smallest: int) -> list[int]:
    """All that `bucket` gives for sizes up to `largest`."""
    return [1 << bits for bits in range(bucket(smallest).bit_length() - 1, bucket(largest, smallest).bit_length())]


def fewest_patches(tower: Any, max_tokens: int) -> int:
    """The smallest bucket, chosen so that images of up to `max_tokens` need at most four."""
    return max(bucket(max_tokens * tower.patches_per_token) // 8, 64)


def batch_rows(mesh: Mesh, length: int) -> int:
    return max(PATCHES_PER_DEVICE // length, 1) * shard_count(mesh, "batch")


def encode_images(
    tower: Any, images: Sequence[Any], mesh: Mesh, dtype: DTypeLike, max_tokens: int = 0
) -> list[Float[np.ndarray, "tokens streams width"]]:
    """The features of each of `images`, which are `Prompt.patches`. The mesh's devices are this host's."""
    counts = [len(image[0]) for image in images]
    by_length = collections.defaultdict(list)
    for index, count in enumerate(counts):
        by_length[bucket(count, fewest_patches(tower, max_tokens))].append(index)

    features: dict[int, np.ndarray] = {}
    for length, indices in by_length.items():
        rows = batch_rows(mesh, length)
        for start in range(0, len(indices), rows):
            batch = indices[start : start + rows]
            patches = jax.tree.map(functools.partial(_stack, rows, length), *(images[i] for i in batch))
            real = np.array([counts[i] for i in batch] + [0] * (rows - len(batch)), np.int32)
            with jax.set_mesh(mesh):
                out = jax.device_get(run_tower(tower, *jax.device_put((patches, real), by_rows(mesh)), dtype))
            features |= {i: out[row, : counts[i] // tower.patches_per_token].copy() for row, i in enumerate(batch)}
    return [features[index] for index in range(len(images))]


def _stack(rows: int, length: int, *arrays: np.ndarray) -> np.ndarray:
    out = np.zeros((rows, length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in enumerate(arrays):
        out[row, : len(array)] = array
    return out


@functools.partial(jax.jit, static_argnames="dtype")
def run_tower(tower: Any, patches: Any, counts: jax.Array, dtype: DTypeLike) -> jax.Array:
    return cast(tower, dtype)(patches, counts)
