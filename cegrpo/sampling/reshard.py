"""Lays the weights out for decoding: on the same devices as in training, as replicas by tensor shards.

With the weights as they train, every token would gather them from the whole slice.
"""

import functools
import math
from typing import Any

import jax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from cegrpo.runtime.errors import UserError
from flaxvlm.model import LanguageModel
from flaxvlm.params import cast, cast_dtype, merge, select, sharding_of, shardings, unstack
from flaxvlm.sharding import mesh_of, slice_count

LARGEST_REPLICA = 8  # Beyond this, the all-reduces cost more than the smaller shards save.


def mesh_under(policy: LanguageModel) -> Mesh:
    return jax.tree.leaves(policy)[0].sharding.mesh


def replica_size(mesh: Mesh, kv_heads: int, wanted: int | None = None) -> int:
    """The devices of a replica, each with whole heads. It may span the hosts of a TPU slice, but not those of GPUs."""
    devices = list(mesh.devices.flat)
    linked = mesh.size // slice_count(devices)
    possible = [size for size in range(1, linked + 1) if kv_heads % size == linked % size == 0]
    if wanted is None:
        on_host = sum(device.process_index == devices[0].process_index for device in devices)
        near = [size for size in possible if devices[0].platform != "gpu" or on_host % size == 0]
        return max(size for size in near if size <= LARGEST_REPLICA)
    if wanted not in possible:
        raise UserError(
            f"sampler.tensor={wanted} must divide both the model's {kv_heads} KV heads and the {linked} device(s)"
        )
    return wanted


def decoding_mesh(policy: LanguageModel, tensor: int | None = None) -> Mesh:
    mesh = mesh_under(policy)
    return mesh_of(list(mesh.devices.flat), (-1, 1, replica_size(mesh, policy.decoder.config.kv_heads, tensor)))


def reshard_for_decoding(policy: LanguageModel, mesh: Mesh, dtype: DTypeLike) -> LanguageModel:
    """All hosts call this together."""
    laid_out = assemble(reshard(moving(policy, mesh, dtype), mesh_under(policy), mesh, dtype), policy)
    return jax.tree.map(_relabelled, laid_out, shardings(laid_out, mesh))


def moving(policy: LanguageModel, mesh: Mesh, dtype: DTypeLike) -> LanguageModel:
    """The weights that need a new copy. On one chip, the frozen base of a LoRA model needs none."""

    def moves(param: nnx.Param) -> bool:
        in_place = param.get_value().sharding.is_equivalent_to(sharding_of(param, mesh), len(param.shape))
        return not in_place or param.dtype != cast_dtype(param, dtype) or (param.stacked and _unstacks(policy))

    return select(moves, policy)


@functools.partial(jax.jit, static_argnames=("source", "target", "dtype"))
def reshard(weights: LanguageModel, source: Mesh, target: Mesh, dtype: DTypeLike) -> LanguageModel:
    """Casts them where they lie, trades shards within each replica, and then gathers across replicas.

    Asked for all of that at once, XLA would gather each weight whole on every chip.
    """
    replicas, _, tensor = target.devices.shape
    traded = mesh_of(list(target.devices.flat), (math.gcd(source.shape["data"], replicas), -1, tensor))
    weights = cast(weights, dtype)
    for mesh in (source, traded):
        weights = jax.lax.with_sharding_constraint(weights, shardings(weights, mesh))
    if _unstacks(weights):
        weights = _with_layers(weights, nnx.List(unstack(weights.decoder.layers)))
    return jax.lax.with_sharding_constraint(weights, shardings(weights, target))


def assemble(moved: LanguageModel, policy: LanguageModel) -> LanguageModel:
    """What `reshard` gave, with the weights that stayed where they were."""
    return merge(moved, _with_layers(policy, moved.decoder.layers) if _unstacks(policy) else policy)


def _relabelled(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """The same buffers. One that lies alike on both meshes may still name training's, which makes another program."""
    if array.sharding == sharding:
        return array
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def _unstacks(policy: LanguageModel) -> bool:
    """A scan would copy each matrix out of its stack in every pass. A frozen base stays stacked, and is held once."""
    return not policy.decoder.norm.weight.frozen


def _with_layers(policy: LanguageModel, layers: Any) -> LanguageModel:
    policy = jax.tree.map(lambda array: array, policy)
    policy.decoder.layers = layers
    return policy
