"""The mesh, and the one table that maps logical axes to it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from flaxvlm.errors import ModelError

Axes = tuple[str | None, ...]

AXES = ("data", "fsdp", "tensor")
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "draws": ("data", "fsdp", "tensor"),  # Rows of logits, each whole on one device.
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
}


def make_mesh(data: int = 1, fsdp: int = -1, tensor: int = 1, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Arranges devices, by default all of them, along (data, fsdp, tensor). One size may be -1, for the rest.

    A host's devices stand together. So the tensor axis stays within a host, and a host holds whole rows of a batch.
    The sizes are those of one TPU slice. Further slices extend the data axis, as the links between them are slow.
    """
    devices = jax.devices() if devices is None else devices
    slices = slice_count(devices)
    try:
        data, fsdp, tensor = np.empty(len(devices) // slices).reshape(data, fsdp, tensor).shape
    except ValueError:
        raise ModelError(
            f"A mesh of data={data}, fsdp={fsdp}, tensor={tensor} does not fit {len(devices) // slices} device(s)"
        ) from None
    shape, hosts = (slices * data, fsdp, tensor), len({device.process_index for device in devices})
    if hosts == 1:
        return jax.make_mesh(shape, AXES, (AxisType.Auto,) * 3, devices=devices)
    if len(devices) // hosts % tensor:
        raise ModelError(f"A mesh's tensor={tensor} must divide the {len(devices) // hosts} device(s) of a host")
    return mesh_of(sorted(devices, key=lambda device: (_slice_of(device), device.process_index, device.id)), shape)


def slice_count(devices: Sequence[jax.Device]) -> int:
    return len({_slice_of(device) for device in devices})


def _slice_of(device: jax.Device) -> int:
    """Only a TPU of a multislice job says. A GPU's `slice_index` means its host."""
    return getattr(device, "slice_index", 0) if device.platform == "tpu" else 0


def mesh_of(devices: Sequence[jax.Device], shape: Sequence[int]) -> Mesh:
    """A mesh that keeps the devices' order. One program can span only meshes that share it."""
    return Mesh(np.array(devices).reshape(shape), AXES, (AxisType.Auto,) * 3)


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


def own_rows(array: jax.Array) -> np.ndarray:
    """This host's rows of an array that is split as a batch is."""
    shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
    return np.concatenate(jax.device_get([shards[start] for start in sorted(shards)]))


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


def replicate_per_shard(x: jax.Array, rows: int, *axes: str | None) -> jax.Array:
    """`x` along a new first axis, once for each shard of a batch of `rows`, or as it is if there is only one.

    So a weight is gathered once, however often it is then used. Its gradient adds up on each device, and is summed over
    them once.
    """
    count = row_shards(rows)
    return x if count == 1 else constrain(jax.lax.broadcast(x, (count,)), "batch", *axes)
