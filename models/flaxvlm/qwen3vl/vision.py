"""Qwen3-VL's vision tower, and the mergers that connect it to the decoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from flaxvlm.layers import Embedding, LayerNorm, Linear
from flaxvlm.patches import PatchEmbed, within_images
from flaxvlm.qwen3vl.config import VisionConfig
from flaxvlm.rotary import Rotation
from flaxvlm.sharding import constrain

EPSILON = 1e-6


class Patches(NamedTuple):
    """An image's patches, in an order that keeps together those of one token."""

    values: Float[ArrayLike, "... patches channels*frames*size*size"]
    positions: Int[ArrayLike, "... patches 2"]  # Row and column.
    table_rows: Int[ArrayLike, "... patches 4"]  # The learned positions around this patch,
    table_weights: Float[ArrayLike, "... patches 4"]  # and their bilinear weights.


class Block(nnx.Module):
    def __init__(self, c: VisionConfig) -> None:
        stack = (c.depth,)
        self.norm1 = LayerNorm(c.width, EPSILON, stack)
        self.qkv = Linear(c.width, 3 * c.width, (None, "embed"), stack, bias=True)
        self.proj = Linear(c.width, c.width, ("embed", "heads"), stack, bias=True)
        self.norm2 = LayerNorm(c.width, EPSILON, stack)
        self.linear_fc1 = Linear(c.width, c.mlp_width, ("mlp", "embed"), stack, bias=True)
        self.linear_fc2 = Linear(c.mlp_width, c.width, ("embed", "mlp"), stack, bias=True)
        self.heads = c.heads

    def __call__(self, x: Float[Array, "batch patches width"], rotate: Rotation, attend: Callable[..., Array]) -> Array:
        q, k, v = jnp.unstack(self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, self.heads, -1), axis=2)
        x += self.proj(attend(rotate(q), rotate(k), v).reshape(x.shape))
        return x + self.linear_fc2(jax.nn.gelu(self.linear_fc1(self.norm2(x)), approximate=True))


class Tower(nnx.Module):
    """The ViT. Its features are what the mergers read: the last block's output, then each DeepStack block's."""

    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        self.patches_per_token = config.merge**2
        self.feature_shape = (1 + len(config.deepstack_blocks), config.width * config.merge**2)
        self.head_shape = (config.heads, config.width // config.heads)
        self.patch_embed = PatchEmbed(config.width, (3, config.frames, config.patch_size, config.patch_size))
        self.pos_embed = Embedding(config.table_side**2, config.width, (None, "embed"))
        self.blocks = Block(config)
        self.kernel = "xla"

    def patch_shapes(self, rows: int, length: int) -> Patches:
        """The abstract input of a batch."""
        columns = ((3 * self.config.frames * self.config.patch_size**2, "f4"), (2, "i4"), (4, "i4"), (4, "f4"))
        shapes: list[Any] = [jax.ShapeDtypeStruct((rows, length, width), dtype) for width, dtype in columns]
        return Patches(*shapes)

    def __call__(self, patches: Patches, counts: Int[Array, " batch"]) -> Float[Array, "batch tokens streams width"]:
        values, positions, table_rows, table_weights = map(jnp.asarray, patches)
        x = self.patch_embed(values)
        x += (self.pos_embed.weight[...][table_rows] * table_weights[..., None]).sum(-2).astype(x.dtype)
        rotate = self.config.rotary.at(positions)
        attend = within_images(counts, x.shape[1], self.kernel)
        tapped = jnp.array([self.config.depth - 1, *self.config.deepstack_blocks])

        def step(carry: tuple[Array, Array], scanned: tuple[Block, Array]) -> tuple[tuple[Array, Array], None]:
            (x, taps), (block, number) = carry, scanned
            x = constrain(block(x, rotate, attend), "batch")
            tokens = x.reshape(*taps.shape[:2], 1, -1)
            return (x, jnp.where((tapped == number)[:, None], tokens, taps)), None

        taps = jnp.zeros((len(x), x.shape[1] // self.patches_per_token, *self.feature_shape), x.dtype)
        (_, taps), _ = jax.lax.scan(step, (x, taps), (self.blocks, jnp.arange(self.config.depth)))
        return taps


class Merger(nnx.Module):
    """Makes one token of neighbouring patches. It normalizes them in pieces of `norm_width`."""

    def __init__(self, c: VisionConfig, norm_width: int) -> None:
        joined = c.width * c.merge**2
        self.norm = LayerNorm(norm_width, EPSILON)
        self.linear_fc1 = Linear(joined, joined, ("mlp", "embed"), bias=True)
        self.linear_fc2 = Linear(joined, c.out_width, ("embed", "mlp"), bias=True)

    def __call__(self, x: Float[Array, "batch tokens joined"]) -> Float[Array, "batch tokens width"]:
        x = self.norm(x.reshape(*x.shape[:2], -1, self.norm.weight.shape[0])).reshape(x.shape)
        return self.linear_fc2(jax.nn.gelu(self.linear_fc1(x), approximate=False))


class Connector(nnx.Module):
    def __init__(self, c: VisionConfig) -> None:
        self.merger = Merger(c, c.width)
        self.deepstack_merger_list = nnx.List([Merger(c, c.width * c.merge**2) for _ in c.deepstack_blocks])

    def __call__(self, features: Float[Array, "batch tokens streams joined"]) -> Float[Array, "streams batch tokens d"]:
        mergers = [self.merger, *self.deepstack_merger_list]
        return jnp.stack([merger(features[:, :, stream]) for stream, merger in enumerate(mergers)])
