"""Model FLOPs against a count made from the weights' shapes and the packed mask."""

import types

import jax
import numpy as np
import pytest

from cegrpo.training import flops
from cegrpo.training.packing import BatchShape, pack
from cegrpo.types import Branch, Tree
from flaxvlm import lora


def sizes(policy):
    """Multiplications for a token in the layers, in the head and in the connector, and for a query with a key."""
    c = policy.decoder.config
    layers = c.layers * c.width * (2 * (c.heads + c.kv_heads) * c.head_dim + 3 * c.mlp_width)
    connector = sum(leaf.size for leaf in jax.tree.leaves(policy.connector) if leaf.ndim == 2)
    return layers, c.vocab_size * c.width, connector, 2 * c.layers * c.heads * c.head_dim


def test_training_counts_real_tokens_visible_pairs_and_the_head_where_there_is_loss(world):
    trunk, ids = world.trunks[0], np.arange(9, dtype=np.int32)
    trees = [Tree(trunk, (Branch(ids, 0.0, branches=(Branch(ids[:4], 1.0), Branch(ids[:7], -1.0))), Branch(ids, 2.0)))]
    tokens = len(trunk) - 1 + 29
    (batch,) = pack(trees, [BatchShape(1, tokens, 32)])
    pairs = (batch.inputs.end[0] - np.arange(tokens)).sum()
    layers, head, connector, pair = sizes(world.policy)
    matmuls = tokens * layers + 20 * head + len(trunk.image_at) * connector
    assert flops.training(world.policy, trees) == 6 * (matmuls + pairs * pair)
    frozen = flops.training(lora.adapted(world.policy, 1, 1), trees)
    assert 4 * matmuls < frozen - 6 * pairs * pair < 4.5 * matmuls


def test_sampling_a_tree_is_a_third_of_training_on_it(world):
    trunk, lengths = world.trunks[1], (5, 12)
    tree = Tree(trunk, tuple(Branch(np.arange(length), 1.0) for length in lengths))
    sampling = flops.prefill(world.policy, [trunk]) + flops.decoding(world.policy, [(len(trunk), n) for n in lengths])
    assert 3 * sampling == flops.training(world.policy, [tree])
    assert flops.prefill(world.policy, []) == flops.decoding(world.policy, []) == 0


def test_a_decode_step_reads_the_weights_and_the_cache(world):
    (layers, head, _, _), c = sizes(world.policy), world.policy.decoder.config
    cache = 100 * 2 * c.layers * c.kv_heads * c.head_dim
    assert flops.decode_bytes(world.policy, 100, "bfloat16") == 2 * (layers + head + cache)


@pytest.mark.parametrize(
    ("kind", "rate"),
    [("TPU v5 lite", 197), ("TPU v5", 459), ("TPU v6 lite", 918), ("NVIDIA H100 80GB HBM3", 989)],
)
def test_a_listed_device_has_its_datasheets_peak(kind, rate):
    assert flops.peak(types.SimpleNamespace(device_kind=kind)) == rate * 1e12


def test_any_other_devices_peak_is_that_of_its_fastest_matmul(monkeypatch):
    """Six products of 1,024 x 1,024, of which the fastest takes a second."""
    clock = iter([0, 9, 10, 12, 20, 21, 30, 33, 40, 42, 50, 55])
    monkeypatch.setattr(flops, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
    assert flops.peak(jax.devices()[3]) == 2 * 1024**3
