"""One new token of each slot through the decoder: `flaxvlm.decoder`'s arithmetic, arranged for very few rows.

Its time is that of reading the weights. In a scan, CPUs and GPUs copy each layer's matrices out of their stacks before
they multiply, which triples that, so each has a way here to multiply by a matrix where it lies.
"""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from cegrpo.sampling.cache import Context, Read, attend, read_in_blocks
from flaxvlm.decoder import Decoder, KeysValues, Layer
from flaxvlm.layers import Linear
from flaxvlm.model import LanguageModel
from flaxvlm.sharding import constrain

Way = Literal["xla", "cpu", "triton"]
Views = dict[str, list[Array]]  # By a matrix's name, that of each layer.
VIEW_BYTES = 1 << 20  # Up to here, a layer's copy stays in the CPU's cache and costs little.


def best_way(policy: LanguageModel, mesh: Mesh, slots: int) -> Way:
    """A GPU that runs no fused attention in training, or is told not to, runs no kernel here either."""
    platform = mesh.devices.flat[0].platform
    if platform == "gpu" and policy.kernel != "xla":
        from cegrpo.sampling import kernels

        return "triton" if kernels.can_run(policy.decoder.config, slots) else "xla"
    return "cpu" if platform == "cpu" else "xla"


def views_of(policy: LanguageModel) -> Views:
    """On one CPU, each layer's matrices as arrays of their own, in the memory of their stacks. Otherwise none."""
    stacks = {name: linear.weight.get_value() for name, linear in _linears(policy.decoder.layers).items()}
    first, *others = stacks["q"].sharding.device_set
    small = sum(stack.size * stack.dtype.itemsize // len(stack) for stack in stacks.values()) <= VIEW_BYTES
    if first.platform != "cpu" or others or small or stacks["q"].dtype != jnp.float32:
        return {}
    return jax.device_put({name: list(jax.device_get(stack)) for name, stack in stacks.items()}, first, may_alias=True)


def forward(
    decoder: Decoder,
    views: Views,
    tokens: Int[Array, " slots"],
    positions: Int[Array, "slots axes"],
    context: Context,
    way: Way,
) -> tuple[Float[Array, "slots vocab"], KeysValues]:
    """The logits, and every layer's keys and values for these tokens."""
    config, rotate = decoder.config, decoder.config.rotary.at(positions[:, None])
    if way == "triton":
        from cegrpo.sampling import kernels

        read: Read = functools.partial(kernels.read, context)
    else:
        read = read_in_blocks(context, tiled=way == "cpu")
    stacks = _linears(decoder.layers)

    def through(x: Array, scanned: tuple[Layer, Array]) -> tuple[Array, tuple[Array, Array]]:
        layer, index = scanned

        def apply(x: Array, *names: str) -> Sequence[Array]:
            linears = [_linears(layer)[name] for name in names]
            if way == "triton" and jax.sharding.get_abstract_mesh().size <= 1:
                ys = kernels.multiply(x[:, 0], [stacks[name].weight[...] for name in names], index)
            elif views:
                ys = jax.lax.switch(
                    index, [functools.partial(_from_views, views, names, i) for i in range(config.layers)], x
                )
            elif way == "cpu":
                ys = [_from_left(linear.weight[...], x) for linear in linears]
            else:
                return [linear(x) for linear in linears]
            ys = [y[:, None].astype(x.dtype) for y in ys]
            return [y if own.adapter is None else y + own.adapter(x) for y, own in zip(ys, linears, strict=True)]

        projected = apply(layer.input_layernorm(x), "q", "k", "v")
        q, k, v = (constrain(y.reshape(len(y), 1, -1, config.head_dim), "batch", None, "heads") for y in projected)
        q, k = rotate(layer.self_attn.q_norm(q)), rotate(layer.self_attn.k_norm(k))
        x += apply(attend(read, index, q, k, v).reshape(len(x), 1, -1), "o")[0]
        gate, up = apply(layer.post_attention_layernorm(x), "gate", "up")
        x += apply(constrain(jax.nn.silu(gate) * up, "batch", None, "mlp"), "down")[0]
        return constrain(x, "batch"), (k, v)

    x = constrain(decoder.embed(tokens[:, None]), "batch")
    x, keys_values = jax.lax.scan(through, x, (decoder.layers, jnp.arange(config.layers)))
    hidden, head = decoder.norm(x), decoder.embed_tokens if decoder.lm_head is None else decoder.lm_head
    if way == "cpu" and head.adapter is None:
        return _from_left(head.weight[...], hidden), keys_values
    return decoder.logits(hidden)[:, 0], keys_values


def _linears(layer: Layer) -> dict[str, Linear]:
    modules = ((layer.self_attn, ("q", "k", "v", "o")), (layer.mlp, ("gate", "up", "down")))
    return {name: getattr(module, f"{name}_proj") for module, names in modules for name in names}


def _from_views(views: Views, names: Sequence[str], layer: int, x: Array) -> list[Array]:
    return [_from_left(views[name][layer], x) for name in names]


def _from_left(matrix: Float[Array, "outputs inputs"], x: Float[Array, "slots 1 inputs"]) -> Array:
    """`x @ matrix.T`. A CPU repacks the right operand of every product, so that had better be the small one."""
    columns = jax.lax.optimization_barrier(x[:, 0].T)  # The barriers keep XLA from swapping the operands back.
    return jax.lax.optimization_barrier(
        jnp.matmul(matrix.astype(x.dtype), columns, preferred_element_type=jnp.float32)
    ).T
