"""The text decoder: pre-norm layers with grouped-query attention and a gated MLP, stacked for a scan."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from flaxvlm.blocked import SAVED
from flaxvlm.layers import Linear, RMSNorm, Table
from flaxvlm.rotary import Rotary, Rotation
from flaxvlm.sharding import constrain

# (layer index, queries, keys, values) -> attended values. The caller decides what a query sees: a tree, or a cache.
Attend = Callable[[Array, Array, Array, Array], Array]
KeysValues = tuple[Float[Array, "layers batch length kv_heads dim"], Float[Array, "layers batch length kv_heads dim"]]

# Without remat, a layer keeps the results of its matmuls and of attention. What lies between is elementwise, and
# cheaper to fuse into the backward pass than to copy in and out of the scan's stack.
_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable, jax.checkpoint_policies.save_only_these_names(SAVED)
)


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    rotary: Rotary
    tied: bool


class SelfAttention(nnx.Module):
    def __init__(self, c: DecoderConfig) -> None:
        stack = (c.layers,)
        self.q_proj = Linear(c.width, c.heads * c.head_dim, ("heads", "embed"), stack)
        self.k_proj = Linear(c.width, c.kv_heads * c.head_dim, ("heads", "embed"), stack)
        self.v_proj = Linear(c.width, c.kv_heads * c.head_dim, ("heads", "embed"), stack)
        self.o_proj = Linear(c.heads * c.head_dim, c.width, ("embed", "heads"), stack)
        self.q_norm = RMSNorm(c.head_dim, c.epsilon, stack)
        self.k_norm = RMSNorm(c.head_dim, c.epsilon, stack)
        self.head_dim = c.head_dim

    def project(self, x: Float[Array, "batch length width"], rotate: Rotation) -> tuple[Array, Array, Array]:
        q, k, v = (
            constrain(linear(x).reshape(*x.shape[:2], -1, self.head_dim), "batch", None, "heads")
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        return rotate(self.q_norm(q)), rotate(self.k_norm(k)), v


class GatedMLP(nnx.Module):
    def __init__(self, c: DecoderConfig) -> None:
        stack = (c.layers,)
        self.gate_proj = Linear(c.width, c.mlp_width, ("mlp", "embed"), stack)
        self.up_proj = Linear(c.width, c.mlp_width, ("mlp", "embed"), stack)
        self.down_proj = Linear(c.mlp_width, c.width, ("embed", "mlp"), stack)

    def __call__(self, x: Float[Array, "batch length width"]) -> Float[Array, "batch length width"]:
        return self.down_proj(constrain(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x), "batch", None, "mlp"))


class Layer(nnx.Module):
    def __init__(self, c: DecoderConfig) -> None:
        self.input_layernorm = RMSNorm(c.width, c.epsilon, (c.layers,))
        self.self_attn = SelfAttention(c)
        self.post_attention_layernorm = RMSNorm(c.width, c.epsilon, (c.layers,))
        self.mlp = GatedMLP(c)

    def __call__(self, x: Array, rotate: Rotation, attend: Attend, index: Array) -> tuple[Array, tuple[Array, Array]]:
        q, k, v = self.self_attn.project(self.input_layernorm(x), rotate)
        x += self.self_attn.o_proj(attend(index, q, k, v).reshape(*x.shape[:2], -1))
        return x + self.mlp(self.post_attention_layernorm(x)), (k, v)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.config = config
        self.embed_tokens = Table(config.vocab_size, config.width, ("vocab", "embed"))
        self.layers = Layer(config)
        self.norm = RMSNorm(config.width, config.epsilon)
        self.lm_head = None if config.tied else Table(config.vocab_size, config.width, ("vocab", "embed"))

    def embed(self, ids: Int[Array, "batch length"]) -> Float[Array, "batch length width"]:
        table = self.embed_tokens
        x = table.weight[...][ids]
        return (x if table.adapter is None else x + table.adapter.rows(ids)).astype(self.norm.weight.dtype)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        positions: Int[Array, "batch length axes"],
        attend: Attend,
        after_layer: Callable[[Array, Array], Array] = lambda index, x: x,
        remat: bool = False,
    ) -> tuple[Float[Array, "batch length width"], KeysValues]:
        """Returns the final, normalized hidden states, and every layer's keys and values for these tokens."""
        rotate = self.config.rotary.at(positions)

        def step(x: Array, scanned: tuple[Layer, Array]) -> tuple[Array, tuple[Array, Array]]:
            layer, index = scanned
            x, keys_values = layer(x, rotate, attend, index)
            return constrain(after_layer(index, x), "batch"), keys_values

        body = jax.checkpoint(step, prevent_cse=False, policy=None if remat else _PRODUCTS)
        x, keys_values = jax.lax.scan(body, constrain(x, "batch"), (self.layers, jnp.arange(self.config.layers)))
        return self.norm(x), keys_values

    def logits(self, hidden: Float[Array, "batch length width"]) -> Float[Array, "batch length vocab"]:
        """In float32, whatever the weights' dtype."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        matrix = head.weight[...].astype(hidden.dtype)
        logits = jnp.einsum("td,vd->tv", jax.lax.collapse(hidden, 0, 2), matrix, preferred_element_type=jnp.float32)
        logits = logits.reshape(*hidden.shape[:2], -1)
        if head.adapter is not None:
            logits = head.adapter.add_to_logits(logits, hidden)
        return constrain(logits, "batch", None, "vocab")
