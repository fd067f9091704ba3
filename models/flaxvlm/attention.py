"""Attention in which each key is visible to one interval of queries.

Key `k` is visible to query `q` when `begin[k] <= q < end[k]`. With `begin[k] = k` this is causal attention over trees
packed depth-first, where `end[k]` is the end of the subtree under `k`. With one interval for all of an image's patches
it is full attention inside that image. Every query must see a key, so padding sees itself.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from flaxvlm import kernels
from flaxvlm.sharding import partition

FUSED = {"splash": kernels.splash, "cudnn": kernels.cudnn}
QUERY_BLOCK = 512
CAUSAL_PARTS = 4


def has_bfloat16(device: jax.Device) -> bool:
    """Whether a device multiplies in bfloat16 itself. CPUs and GPUs before Ampere, such as the T4, do not."""
    return float(device.compute_capability) >= 8 if _is_nvidia(device) else device.platform != "cpu"


def best_kernel(device: jax.Device, dtype: DTypeLike) -> str:
    if device.platform == "tpu":
        return "splash"
    return "cudnn" if _is_nvidia(device) and has_bfloat16(device) and jnp.dtype(dtype) == jnp.bfloat16 else "xla"


def _is_nvidia(device: jax.Device) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version


def attention(
    q: Float[Array, "batch length heads dim"],
    k: Float[Array, "batch length kv_heads dim"],
    v: Float[Array, "batch length kv_heads dim"],
    end: Int[Array, "batch length"],
    begin: Int[Array, "batch length"] | None = None,
    kernel: str = "xla",
) -> Float[Array, "batch length heads dim"]:
    """Grouped-query attention with a float32 softmax, causal unless `begin` is given."""
    if kernel == "xla":
        return _blocked(q, k, v, end, begin)
    fused, mesh = FUSED[kernel], jax.sharding.get_abstract_mesh()
    if not mesh.empty:  # The compiler cannot split a kernel, so each device is given its own rows and heads.
        heads, rows = partition(mesh, k.shape, ("batch", None, "heads")), partition(mesh, end.shape, ("batch",))
        fused = jax.shard_map(fused, in_specs=(heads, heads, heads, rows, rows), out_specs=heads, check_vma=False)
    return fused(q, k, v, jnp.broadcast_to(jnp.arange(end.shape[1]), end.shape) if begin is None else begin, end)


def _blocked(q: Array, k: Array, v: Array, end: Array, begin: Array | None) -> Array:
    """Plain XLA, for any device."""
    batch, length, heads, dim = q.shape
    group = heads // k.shape[2]
    q = q.reshape(batch, length, -1, group, dim).swapaxes(1, 2).reshape(batch, -1, length * group, dim)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    first = jnp.arange(length)[None] if begin is None else begin

    def attend(start: int | Array, count: int, keys: int) -> Float[Array, "batch kv_heads count*group dim"]:
        """The `count` queries from `start` on, over the first `keys` keys."""
        index = start + jnp.arange(count * group)[:, None] // group
        visible = (first[:, None, :keys] <= index) & (index < end[:, None, :keys])
        queries = jax.lax.dynamic_slice_in_dim(q, start * group, count * group, 2)
        scores = jnp.einsum("bhqd,bhkd->bhqk", queries, k[:, :, :keys], preferred_element_type=jnp.float32)
        scores = jnp.where(visible[:, None], scores * dim**-0.5, -jnp.inf)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        out = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v[:, :, :keys], preferred_element_type=jnp.float32)
        return (out / weights.sum(-1, keepdims=True)).astype(v.dtype)

    def attend_in_blocks(start: int, count: int, keys: int) -> Float[Array, "batch kv_heads count*group dim"]:
        """The same in memory that grows linearly."""
        if count <= QUERY_BLOCK:
            return attend(start, count, keys)
        block = math.gcd(count, QUERY_BLOCK)
        out = jax.lax.map(jax.checkpoint(lambda at: attend(at, block, keys)), jnp.arange(start, start + count, block))
        return jnp.moveaxis(out, 0, 2).reshape(batch, -1, count * group, dim)

    # No causal query sees a later key, so the early parts of a row need only the early keys.
    count = length // CAUSAL_PARTS if begin is None and length % (16 * CAUSAL_PARTS) == 0 else length
    out = jnp.concatenate([attend_in_blocks(start, count, start + count) for start in range(0, length, count)], 2)
    return out.reshape(batch, -1, length, group, dim).swapaxes(1, 2).reshape(batch, length, heads, dim)
