"""SmolVLM's vision tower, a SigLIP, and the projection that connects it to the decoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from flaxvlm.layers import Embedding, LayerNorm, Linear
from flaxvlm.patches import PatchEmbed, within_images
from flaxvlm.sharding import constrain
from flaxvlm.smolvlm.config import VisionConfig


class Patches(NamedTuple):
    """An image's patches, in an order that keeps together those of one token."""

    values: Float[ArrayLike, "... patches channels*size*size"]
    places: Int[ArrayLike, "... patches"]  # Counted in reading order.


class Block(nnx.Module):
    def __init__(self, c: VisionConfig) -> None:
        stack = (c.depth,)
        self.layer_norm1 = LayerNorm(c.width, c.epsilon, stack)
        self.q_proj = Linear(c.width, c.width, ("heads", "embed"), stack, bias=True)
        self.k_proj = Linear(c.width, c.width, ("heads", "embed"), stack, bias=True)
        self.v_proj = Linear(c.width, c.width, ("heads", "embed"), stack, bias=True)
        self.out_proj = Linear(c.width, c.width, ("embed", "heads"), stack, bias=True)
        self.layer_norm2 = LayerNorm(c.width, c.epsilon, stack)
        self.fc1 = Linear(c.width, c.mlp_width, ("mlp", "embed"), stack, bias=True)
        self.fc2 = Linear(c.mlp_width, c.width, ("embed", "mlp"), stack, bias=True)
        self.heads = c.heads

    def __call__(self, x: Float[Array, "batch patches width"], attend: Callable[..., Array]) -> Array:
        normed = self.layer_norm1(x)
        q, k, v = (
            proj(normed).reshape(*x.shape[:2], self.heads, -1) for proj in (self.q_proj, self.k_proj, self.v_proj)
        )
        x += self.out_proj(attend(q, k, v).reshape(x.shape))
        return x + self.fc2(jax.nn.gelu(self.fc1(self.layer_norm2(x)), approximate=True))


class Tower(nnx.Module):
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        self.patches_per_token = config.merge**2
        self.feature_shape = (1, config.width * config.merge**2)
        self.head_shape = (config.heads, config.width // config.heads)
        self.patch_embedding = PatchEmbed(config.width, (3, config.patch_size, config.patch_size))
        self.position_embedding = Embedding(config.side**2, config.width, (None, "embed"))
        self.blocks = Block(config)
        self.post_layernorm = LayerNorm(config.width, config.epsilon)
        self.kernel = "xla"

    def patch_shapes(self, rows: int, length: int) -> Patches:
        """The abstract input of a batch."""
        values: Any = jax.ShapeDtypeStruct((rows, length, 3 * self.config.patch_size**2), "f4")
        places: Any = jax.ShapeDtypeStruct((rows, length), "i4")
        return Patches(values, places)

    def __call__(self, patches: Patches, counts: Int[Array, " batch"]) -> Float[Array, "batch tokens 1 joined"]:
        values, places = map(jnp.asarray, patches)
        x = self.patch_embedding(values) + self.position_embedding.weight[...][places]
        attend = within_images(counts, x.shape[1], self.kernel)
        x, _ = jax.lax.scan(lambda x, block: (constrain(block(x, attend), "batch"), None), x, self.blocks)
        # In the patches' order, this reshape is the pixel shuffle.
        return self.post_layernorm(x).reshape(len(x), -1, *self.feature_shape)


class Connector(nnx.Module):
    def __init__(self, c: VisionConfig, out_width: int) -> None:
        self.proj = Linear(c.width * c.merge**2, out_width, ("embed", "mlp"))

    def __call__(self, features: Float[Array, "batch tokens 1 joined"]) -> Float[Array, "1 batch tokens width"]:
        return self.proj(features[:, :, 0])[None]
