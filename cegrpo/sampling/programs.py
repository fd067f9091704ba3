"""The sampler's compiled programs. Those that write to a cache are given it to update in place."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, UInt32

from cegrpo.sampling.cache import Cache, Context, Table, block_size, split_heads
from cegrpo.sampling.forward import Views, Way, forward
from cegrpo.sampling.tokens import Decoding, choose
from flaxvlm.decoder import Attend, Layer
from flaxvlm.model import AnyArray, Inputs, LanguageModel
from flaxvlm.rotary import Rotation


class Slots(NamedTuple):
    """Where each slot's branch stands."""

    token: Int[AnyArray, " slots"]  # The next input.
    position: Int[AnyArray, "slots axes"]  # Its position, which after an image is less than its index.
    generated: Int[AnyArray, " slots"]  # Also the length of its suffix.
    limit: Int[AnyArray, " slots"]
    live: Bool[AnyArray, " slots"]
    key: UInt32[AnyArray, "slots 2"]


class Chunk(NamedTuple):
    """A slot's part of this is as long as the number of tokens that it generated meanwhile."""

    ids: Int[AnyArray, "steps slots"]
    logprobs: Float[AnyArray, "steps slots"]
    entropies: Float[AnyArray, "steps slots"]


@functools.partial(jax.jit, static_argnames=("rows", "capacity"))
def empty_cache(policy: LanguageModel, rows: int, capacity: int) -> Cache:
    config = policy.decoder.config
    shape = (config.layers, rows, config.kv_heads, capacity + -capacity % block_size(capacity), config.head_dim)
    zeros = jnp.zeros(shape, policy.decoder.norm.weight.dtype)
    return split_heads(Cache(zeros, zeros))


@functools.partial(jax.jit, static_argnames="stop_short")
def prefill(policy: LanguageModel, inputs: Inputs, stop_short: bool = False) -> Cache:
    """With `stop_short`, the last layer gives its keys and values and skips the rest, which nothing reads.

    That takes a branch in the scan, which is free only on a CPU, and longer to compile.
    """

    def short(layer: Layer, x: Array, rotate: Rotation, attend: Attend, index: Array) -> tuple[Array, Any]:
        return jax.lax.cond(
            index == policy.decoder.config.layers - 1,
            lambda: (x, layer.self_attn.project(layer.input_layernorm(x), rotate)[1:]),
            lambda: layer(x, rotate, attend, index),
        )

    if stop_short:  # This policy is the trace's own copy.
        layers: Any = jax.tree_util.Partial(short, policy.decoder.layers)
        policy.decoder.layers = nnx.data(layers)
    _, (keys, values) = policy(inputs)
    return split_heads(Cache(keys.swapaxes(2, 3), values.swapaxes(2, 3)))


@functools.partial(jax.jit, donate_argnames="trunks")
def insert(trunks: Cache, row: int, source: Cache, source_row: int) -> Cache:
    """Copies as much as fits of a row of `source` into the table."""

    def copy(table: Array, array: Array) -> Array:
        part = jax.lax.dynamic_slice_in_dim(array, source_row, 1, 1)[:, :, :, : table.shape[3]]
        return jax.lax.dynamic_update_slice(table, part, (0, row, 0, 0, 0))

    return split_heads(jax.tree.map(copy, trunks, source))


@functools.partial(jax.jit, donate_argnames="target")
def splice(target: Cache, source: Cache, places: Int[Array, " 5"]) -> Cache:
    """Copies a run of entries. `places` are its row and start in `target`, the same in `source`, and its length."""
    row, at, source_row, start, count = places
    layers, _, kv_heads, capacity, dim = target.keys.shape
    block = min(capacity, source.keys.shape[3], 256)

    def copy_block(index: Array, target: Cache) -> Cache:
        # A block must lie inside both caches, so near an end it starts early, and its entries are rolled into place.
        to = jnp.minimum(at + index * block, capacity - block)
        wanted = to - at + start
        taken = jnp.clip(wanted, 0, source.keys.shape[3] - block)
        place = to - at + jnp.arange(block)[:, None]

        def copy(array: Array, other: Array) -> Array:
            old = jax.lax.dynamic_slice(array, (0, row, 0, to, 0), (layers, 1, kv_heads, block, dim))
            new = jnp.roll(jax.lax.dynamic_slice(other, (0, source_row, 0, taken, 0), old.shape), taken - wanted, 3)
            part = jnp.where((place >= 0) & (place < count), new, old)
            return jax.lax.dynamic_update_slice(array, part, (0, row, 0, to, 0))

        return split_heads(jax.tree.map(copy, target, source))

    return jax.lax.fori_loop(0, (count + block - 1) // block, copy_block, target)


def _write(cache: Array, entries: Float[Array, "layers slots kv_heads dim"], at: Int[Array, " slots"]) -> Array:
    """Scatters single vectors. For one scatter of whole columns, the TPU's compiler would transpose the cache first."""

    def put(vectors: Array, vector: Array, index: Array) -> Array:
        return vectors.at[index].set(vector, mode="drop")

    return jax.vmap(jax.vmap(jax.vmap(put)))(cache, entries, jnp.broadcast_to(at[:, None], entries.shape[:3]))


@functools.partial(jax.jit, static_argnames=("decoding", "steps", "way"), donate_argnames="suffixes")
def decode(
    policy: LanguageModel,
    trunks: Cache,
    table: Table,
    suffixes: Cache,
    slots: Slots,
    allowed: Bool[Array, " vocab"],
    stops: Bool[Array, " vocab"],
    floor: Int[Array, ""],
    views: Views,
    decoding: Decoding,
    steps: int,
    way: Way,
) -> tuple[Cache, Slots, Chunk]:
    """Advances every live slot by `steps` tokens, or until it ends. Stops early once only `floor` slots are live."""

    def advance(state: tuple[Array, Cache, Slots, Chunk]) -> tuple[Array, Cache, Slots, Chunk]:
        step, suffixes, slots, chunk = state
        context = Context(trunks, table, suffixes, jnp.where(slots.live, slots.generated, 0), slots.live)
        logits, new = forward(policy.decoder, views, slots.token, slots.position, context, way)
        # One write for all layers, after the scan, so that the scan only reads the cache and XLA never copies it.
        at = jnp.where(slots.live, slots.generated, suffixes.keys.shape[3])
        suffixes = Cache(*(_write(cache, entry[:, :, 0], at) for cache, entry in zip(suffixes, new, strict=True)))
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.key, impl="threefry2x32"), slots.generated)
        chosen = Chunk(*choose(logits, keys, allowed, decoding))
        generated = slots.generated + slots.live
        live = slots.live & (generated < slots.limit) & ~stops[chosen.ids]
        slots = slots._replace(token=chosen.ids, position=slots.position + 1, generated=generated, live=live)
        return step + 1, split_heads(suffixes), slots, jax.tree.map(lambda a, b: a.at[step].set(b), chunk, chosen)

    chunk = Chunk(*(jnp.zeros((steps, len(slots.token)), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32)))
    state = (jnp.int32(0), suffixes, slots, chunk)
    _, suffixes, slots, chunk = jax.lax.while_loop(lambda s: (s[0] < steps) & (s[2].live.sum() > floor), advance, state)
    return suffixes, slots, chunk
