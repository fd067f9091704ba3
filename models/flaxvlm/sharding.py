"""The mesh, and the one table that maps logical axes to it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, PartitionSpec

Axes = tuple[str | None, ...]

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Arranges devices, by default all of them, along (data, fsdp, tensor). One size may be -1, for the rest."""
    devices = jax.devices() if devices is None else devices
    try:
        shape = np.empty(len(devices)).reshape(data, fsdp, tensor).shape
    except ValueError:
        raise ValueError(
            f"A mesh of data={data}, fsdp={fsdp}, tensor={tensor} does not fit {len(devices)} device(s)"
        ) from None
    return jax.make_mesh(shape, ("data", "fsdp", "tensor"), (AxisType.Auto,) * 3, devices=devices)


def shard_count(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """The number of parts into which the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in RULES[axis])


def partition(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Applies RULES to the leading dimensions. One that the mesh does not divide stays whole."""
    return PartitionSpec(
        *(
            RULES[axis] if axis and size % shard_count(mesh, axis) == 0 else None
            for size, axis in zip(shape, axes, strict=False)
        )
    )


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an activation's layout on the mesh that `jax.set_mesh` set, if any."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.empty else jax.lax.with_sharding_constraint(x, partition(mesh, x.shape, axes))
