"""The embeddings and the head, where each shard of a batch has a copy of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxvlm import decoder
from flaxvlm.params import map_weights
from flaxvlm.rotary import Rotary
from flaxvlm.sharding import make_mesh, replicate_per_shard

CONFIG = decoder.DecoderConfig(32, 1, 8, 8, 1, 1, 2, 1e-6, Rotary((1.0,), (0,)), tied=True)


@pytest.mark.parametrize("rows", [4, 3])
def test_copies_of_a_table_give_its_values_and_gradient(rows, monkeypatch):
    monkeypatch.setattr(decoder, "UNSORTED_IDS", 0)
    rng = np.random.default_rng(0)
    table, ids = rng.standard_normal((32, 8), np.float32), rng.integers(0, 32, (rows, 5))

    def holding(table):
        return map_weights(lambda path, p: table if "embed" in path else jnp.ones(p.shape), decoder.Decoder(CONFIG))

    def ours(table):
        return jnp.sin(holding(replicate_per_shard(table, rows, "vocab")).logits(holding(table).embed(ids))).sum()

    expected = jax.jit(jax.value_and_grad(lambda table: jnp.sin(table[ids] @ table.T).sum()))(table)
    with jax.set_mesh(make_mesh(1, 2, 2)):
        actual = jax.jit(jax.value_and_grad(ours))(table)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
