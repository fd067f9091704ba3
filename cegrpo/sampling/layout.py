"""Lays the weights out for decoding: split over a host's chips, and copied to each host.

Hosts then decode on their own. With the weights as they train, every token would gather them from the whole pod.
"""

import functools
import math

import jax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from flaxvlm.layers import cast, cast_dtype, fill, map_weights, select, sharding_of, shardings
from flaxvlm.model import LanguageModel
from flaxvlm.sharding import host_devices, mesh_of


def mesh_under(policy: LanguageModel) -> Mesh:
    return jax.tree.leaves(policy)[0].sharding.mesh


def decoding_meshes(policy: LanguageModel) -> tuple[Mesh, Mesh]:
    """The mesh of all copies, and that of this host's, which takes as many of its chips as can split the heads."""
    mesh, kv_heads = mesh_under(policy), policy.decoder.config.kv_heads
    own = host_devices(mesh)
    tensor = max(count for count in range(1, len(own) + 1) if kv_heads % count == len(own) % count == 0)
    return mesh_of(list(mesh.devices.flat), (-1, 1, tensor)), mesh_of(own[:tensor], (1, 1, tensor))


def moving(policy: LanguageModel, mesh: Mesh, dtype: DTypeLike) -> LanguageModel:
    """The weights that need a new copy. On one chip, the frozen base of a LoRA model needs none."""

    def moves(param: nnx.Param) -> bool:
        in_place = param.get_value().sharding.is_equivalent_to(sharding_of(param, mesh), len(param.shape))
        return not in_place or param.dtype != cast_dtype(param, dtype)

    return select(moves, policy)


@functools.partial(jax.jit, static_argnames=("source", "target", "dtype"))
def move(weights: LanguageModel, source: Mesh, target: Mesh, dtype: DTypeLike) -> LanguageModel:
    """Casts them where they lie, trades shards within each host, and then gathers across hosts.

    Asked for all of that at once, XLA would gather each weight whole on every chip.
    """
    copies, _, tensor = target.devices.shape
    traded = mesh_of(list(target.devices.flat), (math.gcd(source.shape["data"], copies), -1, tensor))
    weights = cast(weights, dtype)
    for mesh in (source, traded, target):
        weights = jax.lax.with_sharding_constraint(weights, shardings(weights, mesh))
    return weights


def for_decoding(policy: LanguageModel, dtype: DTypeLike) -> LanguageModel:
    """This host's own copy. All hosts call this together."""
    everywhere, here = decoding_meshes(policy)
    if jax.tree.leaves(weights := moving(policy, everywhere, dtype)):
        policy = fill(jax.block_until_ready(move(weights, mesh_under(policy), everywhere, dtype)), policy)

    def own(_: str, param: nnx.Param) -> jax.Array:
        shards = {shard.device: shard.data for shard in param.get_value().addressable_shards}
        parts = [shards[device] for device in here.devices.flat]
        return jax.make_array_from_single_device_arrays(param.shape, sharding_of(param, here), parts)

    return map_weights(own, policy)
