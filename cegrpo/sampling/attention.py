"""Attention while decoding: a slot's new tokens see its trunk, its own pages, and each other."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from cegrpo.sampling import read_pallas, read_xla
from cegrpo.sampling.kv_cache import KVCache, PageTable, specs
from cegrpo.sampling.softmax import Softmax, merge
from flaxvlm.decoder import Attend

READERS = {"xla": read_xla, "pallas": read_pallas}


def paged_attention(cache: KVCache, table: PageTable, live: Bool[Array, " slots"], kernel: str) -> Attend:
    """The decoder's `attend` for one pass. Each device reads its own replica's pages, for its own heads."""
    reader, (pool, rows) = READERS[kernel], specs(cache)
    plan = jax.shard_map(reader.plan, in_specs=(pool, rows, rows), out_specs=rows, check_vma=False)(cache, table, live)
    heads = PartitionSpec(pool[1], pool[2])
    read = jax.shard_map(
        reader.read, in_specs=(pool, rows, rows, PartitionSpec(), heads), out_specs=heads, check_vma=False
    )

    def attend(
        layer: Int[Array, ""],
        q: Float[Array, "slots queries heads dim"],
        k: Float[Array, "slots queries kv_heads dim"],
        v: Float[Array, "slots queries kv_heads dim"],
    ) -> Float[Array, "slots queries heads dim"]:
        slots, count, kv_heads, dim = k.shape
        queries = q.reshape(slots, count, kv_heads, -1, dim).swapaxes(1, 2).reshape(slots, kv_heads, -1, dim)
        causal = jnp.repeat(jnp.tri(count, dtype=bool), q.shape[2] // kv_heads, axis=0)
        new = Softmax.over(queries, k.swapaxes(1, 2), v.swapaxes(1, 2), causal)
        whole = merge([read(cache, table, plan, layer, queries), new])
        out = (whole.weighted / whole.total).astype(q.dtype)
        return out.reshape(slots, kv_heads, count, -1, dim).swapaxes(1, 2).reshape(q.shape)

    return attend
