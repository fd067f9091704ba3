"""Fused attention on accelerators, under the mask of `flaxvlm.attention`. Each kernel sees one device's arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flaxvlm.attention.flash import attend, plan_for

SPLASH_BLOCK = 512  # In float32 at the highest precision, that takes minutes to compile, so it gets the smallest.
_LANES = 128  # Splash's blocks are multiples of this.

Heads = Float[Array, "batch length heads dim"]
PerKey = Int[Array, "batch length"]


def visible(begin: Int[Array, "... length"], end: Int[Array, "... length"]) -> Bool[Array, "... queries keys"]:
    query = jnp.arange(end.shape[-1])[:, None]
    return (begin[..., None, :] <= query) & (query < end[..., None, :])


def flash(q: Heads, k: Heads, v: Heads, begin: PerKey, end: PerKey) -> Heads:
    """Our own kernel, for TPUs and GPUs. It stores no mask, and skips each block that the mask leaves empty."""
    return attend(q, k, v, begin, end, plan_for(platform(), q.dtype, interpret=platform() == "cpu"))


def splash(q: Heads, k: Heads, v: Heads, begin: PerKey, end: PerKey) -> Heads:
    """JAX's kernel for TPUs. It skips empty blocks too, but stores each row's mask whole."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    length = q.shape[1]
    padding = jnp.arange(length, length + -length % _LANES)
    size = math.gcd(length + len(padding), _LANES if q.dtype == jnp.float32 else SPLASH_BLOCK)
    names = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    sizes: dict[str, Any] = dict.fromkeys(names, size)

    def attend_row(row: tuple[Array, ...]) -> Array:
        *heads, begin, end = row
        mask = visible(jnp.append(begin, padding), jnp.append(end, padding + 1))
        kernel = splash_attention.make_splash_mha_single_device(
            mask[None], block_sizes=splash_attention.BlockSizes(**sizes), interpret=platform() != "tpu"
        )
        # JAX 0.12's builder turns this flag into an array, on which its kernel cannot branch.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        out: Any = kernel(*(jnp.pad(x.swapaxes(0, 1), ((0, 0), (0, len(padding)), (0, 0))) for x in heads))
        return out[:, :length].swapaxes(0, 1)

    scaled = (q.astype(jnp.float32) * q.shape[-1] ** -0.5).astype(q.dtype)  # Splash does not scale.
    return jax.vmap(attend_row)((scaled, k, v, begin, end))


def cudnn(q: Heads, k: Heads, v: Heads, begin: PerKey, end: PerKey) -> Heads:
    """NVIDIA's kernel, from Ampere on and in half precision. It reads the mask whole, and skips nothing."""
    return jax.nn.dot_product_attention(q, k, v, mask=visible(begin, end)[:, None], implementation="cudnn")


def platform() -> str:
    """The mesh's, which is not the backend's while compiling for devices that are not there."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return device.platform if device else jax.default_backend()
