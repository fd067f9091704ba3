"""The sampler's compiled programs. Those that write to a cache are given it to update in place."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from cegrpo.sampling.cache import Cache, Table, attend, block_size, split_heads
from cegrpo.sampling.tokens import Decoding, choose
from flaxvlm.model import AnyArray, Inputs, LanguageModel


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


@jax.jit
def prefill(policy: LanguageModel, inputs: Inputs) -> Cache:
    _, (keys, values) = policy(inputs)
    return split_heads(Cache(keys.swapaxes(2, 3), values.swapaxes(2, 3)))


@functools.partial(jax.jit, donate_argnames="trunks")
def insert(trunks: Cache, row: int, source: Cache, source_row: int) -> Cache:
    """Copies as much as fits of a row of `source` into the table."""

    def copy(table: Array, array: Array) -> Array:
        part = jax.lax.dynamic_slice_in_dim(array, source_row, 1, 1)[:, :, :, : table.shape[3]]
        return jax.lax.dynamic_update_slice(table, part, (0, row, 0, 0, 0))

    return split_heads(jax.tree.map(copy, trunks, source))


@functools.partial(jax.jit, static_argnames="capacity")
def join(trunks: Cache, row: int, length: int, suffixes: Cache, slot: int, capacity: int) -> Cache:
    """A cache of one row: the first `length` entries of a trunk, and then a slot's suffix."""
    index = jnp.arange(capacity)

    def joined(trunk: Array, suffix: Array) -> Array:
        head = jnp.take(trunk[:, row], index, 2, mode="clip")
        tail = jnp.take(suffix[:, slot], index - length, 2, mode="clip")
        return jnp.where(index[:, None] < length, head, tail)[:, None]

    return split_heads(jax.tree.map(joined, trunks, suffixes))


def _write(cache: Array, entries: Float[Array, "layers slots kv_heads dim"], at: Int[Array, " slots"]) -> Array:
    """Scatters single vectors. For one scatter of whole columns, the TPU's compiler would transpose the cache first."""

    def put(vectors: Array, vector: Array, index: Array) -> Array:
        return vectors.at[index].set(vector, mode="drop")

    return jax.vmap(jax.vmap(jax.vmap(put)))(cache, entries, jnp.broadcast_to(at[:, None], entries.shape[:3]))


@functools.partial(jax.jit, static_argnames=("decoding", "steps"), donate_argnames="suffixes")
def decode(
    policy: LanguageModel,
    trunks: Cache,
    table: Table,
    suffixes: Cache,
    slots: Slots,
    allowed: Bool[Array, " vocab"],
    stops: Bool[Array, " vocab"],
    decoding: Decoding,
    steps: int,
) -> tuple[Cache, Slots, Chunk]:
    """Advances every live slot by `steps` tokens, or until it ends."""
    decoder = policy.decoder

    def advance(state: tuple[Array, Cache, Slots, Chunk]) -> tuple[Array, Cache, Slots, Chunk]:
        step, suffixes, slots, chunk = state
        lengths = jnp.where(slots.live, slots.generated, 0)
        read = functools.partial(attend, trunks=trunks, table=table, suffixes=suffixes, suffix_lengths=lengths)
        hidden, new = decoder(decoder.embed(slots.token[:, None]), slots.position[:, None], read)
        # One write for all layers, after the scan, so that the scan only reads the cache and XLA never copies it.
        at = jnp.where(slots.live, slots.generated, suffixes.keys.shape[3])
        suffixes = Cache(*(_write(cache, entry[:, :, 0], at) for cache, entry in zip(suffixes, new, strict=True)))
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(slots.key, impl="threefry2x32"), slots.generated)
        chosen = Chunk(*choose(decoder.logits(hidden)[:, 0], keys, allowed, decoding))
        generated = slots.generated + slots.live
        live = slots.live & (generated < slots.limit) & ~stops[chosen.ids]
        slots = slots._replace(token=chosen.ids, position=slots.position + 1, generated=generated, live=live)
        return step + 1, split_heads(suffixes), slots, jax.tree.map(lambda a, b: a.at[step].set(b), chunk, chosen)

    chunk = Chunk(*(jnp.zeros((steps, len(slots.token)), dtype) for dtype in (jnp.int32, jnp.float32, jnp.float32)))
    state = (jnp.int32(0), suffixes, slots, chunk)
    _, suffixes, slots, chunk = jax.lax.while_loop(lambda s: (s[0] < steps) & s[2].live.any(), advance, state)
    return suffixes, slots, chunk
