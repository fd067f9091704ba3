"""Attention in which each key is visible to one interval of queries.

Key `k` is visible to query `q` when `begin[k] <= q < end[k]`. With `begin[k] = k` this is causal attention over trees
packed depth-first, where `end[k]` is the end of the subtree under `k`. With one interval for all of an image's patches
it is full attention inside that image. Every query must see a key, so padding sees itself.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from flaxvlm.attention import kernels
from flaxvlm.attention.xla import blocked
from flaxvlm.sharding import partition

FUSED = {"flash": kernels.flash, "splash": kernels.splash, "cudnn": kernels.cudnn}


def has_bfloat16(device: jax.Device) -> bool:
    """Whether a device multiplies in bfloat16 itself. CPUs and GPUs before Ampere, such as the T4, do not."""
    return float(device.compute_capability) >= 8 if _is_nvidia(device) else device.platform != "cpu"


def usable_kernels(device: jax.Device, dtype: DTypeLike) -> tuple[str, ...]:
    """The best comes first. A CPU interprets the TPU's kernels, slowly."""
    if device.platform == "tpu":
        return "splash", "flash", "xla"  # `flash` needs less memory, but only JAX's own kernel has run on a TPU.
    if _is_nvidia(device) and has_bfloat16(device) and jnp.dtype(dtype) == jnp.bfloat16:
        return "xla", "flash", "cudnn"  # Neither kernel has been compared with `xla` on a real GPU.
    return ("xla", "flash", "splash") if device.platform == "cpu" else ("xla",)


def best_kernel(device: jax.Device, dtype: DTypeLike) -> str:
    return usable_kernels(device, dtype)[0]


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
        return blocked(q, k, v, end, begin)
    fused, mesh = FUSED[kernel], jax.sharding.get_abstract_mesh()
    if not mesh.empty:  # The compiler cannot split a kernel, so each device is given its own rows and heads.
        heads, rows = partition(mesh, k.shape, ("batch", None, "heads")), partition(mesh, end.shape, ("batch",))
        fused = jax.shard_map(fused, in_specs=(heads, heads, heads, rows, rows), out_specs=heads, check_vma=False)
    if begin is None:
        begin = jnp.broadcast_to(jnp.arange(end.shape[1]), end.shape)
    return fused(q, k, v, begin, end)
