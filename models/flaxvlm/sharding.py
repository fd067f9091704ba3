"""The mesh, and the one table that maps logical axes to it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str | None, ...]

AXES = ("data", "fsdp", "tensor")
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Arranges devices, by default all of them, along (data, fsdp, tensor). One size may be -1, for the rest.

    A host's devices stand together. So the tensor axis stays within a host, and a host holds whole rows of a batch.
    """
    devices = jax.devices() if devices is None else devices
    try:
        shape = np.empty(len(devices)).reshape(data, fsdp, tensor).shape
    except ValueError:
        raise ValueError(
            f"A mesh of data={data}, fsdp={fsdp}, tensor={tensor} does not fit {len(devices)} device(s)"
        ) from None
    hosts = len({device.process_index for device in devices})
    if hosts == 1:
        return jax.make_mesh(shape, AXES, (AxisType.Auto,) * 3, devices=devices)
    if len(devices) // hosts % shape[2]:
        raise ValueError(f"A mesh's tensor={shape[2]} must divide the {len(devices) // hosts} device(s) of a host")
    return mesh_of(sorted(devices, key=lambda device: (device.process_index, device.id)), shape)


def mesh_of(devices: Sequence[jax.Device], shape: Sequence[int]) -> Mesh:
    """A mesh that keeps the devices' order. One program can span only meshes that share it."""
    return Mesh(np.array(devices).reshape(shape), AXES, (AxisType.Auto,) * 3)


def host_devices(mesh: Mesh) -> list[jax.Device]:
    """This host's devices, in the mesh's order. Among devices that exist only to compile for, the last host's."""
    devices = list(mesh.devices.flat)
    # Without hardware, libtpu misnumbers the chips of a program for the host at a v5e or v6e slice's origin.
    real = devices[0].platform == jax.default_backend() or devices[0].platform == "cpu"
    host = jax.process_index() if real else devices[-1].process_index
    return [device for device in devices if device.process_index == host]


def shard_count(mesh: Mesh | AbstractMesh, axis: str) -> int:
    """The number of parts into which the mesh splits a logical axis."""
    return math.prod(mesh.shape[name] for name in RULES[axis])


def partition(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """Applies RULES to the leading dimensions. One that the mesh does not divide stays whole."""
    return PartitionSpec(
        *(
            _splitting(mesh, axis) if axis and size % shard_count(mesh, axis) == 0 else None
            for size, axis in zip(shape, axes, strict=False)
        )
    )


def by_rows(mesh: Mesh) -> NamedSharding:
    """Where a batch belongs."""
    return NamedSharding(mesh, PartitionSpec(_splitting(mesh, "batch")))


def _splitting(mesh: Mesh | AbstractMesh, axis: str) -> tuple[str, ...] | None:
    """Without axes of size 1, as JAX writes a program's outputs. Two spellings of a layout would compile twice."""
    return tuple(name for name in RULES[axis] if mesh.shape[name] > 1) or None


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Pins an activation's layout on the mesh that `jax.set_mesh` set, if any."""
    mesh = jax.sharding.get_abstract_mesh()
    return x if mesh.empty else jax.lax.with_sharding_constraint(x, partition(mesh, x.shape, axes))


def row_shards(rows: int) -> int:
    """The parts into which the mesh that `jax.set_mesh` set splits a batch."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if mesh.empty or rows % shard_count(mesh, "batch") else shard_count(mesh, "batch")


def copies(x: jax.Array, rows: int, *axes: str | None) -> jax.Array:
    """`x` along a new first axis, once for each shard of a batch of `rows`, or as it is if there is only one.

    So a weight is gathered once, however often it is then used. Its gradient adds up on each device, and is summed over
    them once.
    """
    count = row_shards(rows)
    return x if count == 1 else constrain(jax.lax.broadcast(x, (count,)), "batch", *axes)
