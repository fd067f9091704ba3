"""Each way to decode a token, against the model's own layers with dense attention over each slot's whole context."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import plain
from cegrpo.sampling import cache, forward, kernels, programs
from cegrpo.sampling.cache import Cache, Context, Table
from flaxvlm import lora
from flaxvlm.decoder import Layer
from flaxvlm.layers import cast, map_weights, placed, shardings
from flaxvlm.pretrained import published_model
from flaxvlm.sharding import make_mesh

TOKENS, POSITIONS = np.arange(6) * 7, np.arange(18).reshape(6, 3)
LIVE = np.array([True, True, False, True, True, True])


def context_of(config, dtype=np.float32):
    """Slots that share a trunk, a free row, a slot that has ended, and lengths around the ends of blocks."""
    rng = np.random.default_rng(0)

    def noise(rows, capacity):
        return Cache(
            *rng.normal(size=(2, config.layers, rows, config.kv_heads, capacity, config.head_dim)).astype(dtype)
        )

    readers = np.array([[3, 0], [0, 0], [1, 4], [5, 2]])
    table = Table(np.array([33, 0, 160, 1]), readers, np.array([0, 2, 3, 0, 2, 3]), np.array([1, 0, 1, 0, 1, 0]))
    return Context(noise(4, 160), table, noise(6, 64), np.array([0, 64, 0, 31, 32, 5]), LIVE)


@jax.jit
def dense(decoder, context):
    trunks, table, suffixes, lengths, _ = context

    def attend(layer, q, k, v):
        keys, values = (
            jnp.concatenate([trunk[layer, table.trunk].swapaxes(1, 2), suffix[layer].swapaxes(1, 2), new], 1)
            for trunk, suffix, new in zip(trunks, suffixes, (k, v), strict=True)
        )
        seen = [
            np.arange(160) < table.lengths[table.trunk, None],
            np.arange(64) < lengths[:, None],
            np.ones((6, 1), bool),
        ]
        return jax.nn.dot_product_attention(q, keys, values, mask=jnp.concatenate(seen, 1)[:, None, None])

    hidden, keys_values = decoder(decoder.embed(TOKENS[:, None]), POSITIONS[:, None], attend)
    return decoder.logits(hidden)[:, 0], keys_values


def assert_equals_dense(policy, way, views=None):
    context = context_of(policy.decoder.config)
    expected, (keys, values) = dense(policy.decoder, context)
    with jax.set_mesh(jax.tree.leaves(policy)[0].sharding.mesh):
        run = jax.jit(lambda *given: forward.forward(*given, way))  # Traced anew, with the test's own constants.
        logits, new = jax.device_get(run(policy.decoder, views or {}, TOKENS, POSITIONS, context))
    np.testing.assert_allclose(logits[LIVE], np.asarray(expected)[LIVE], atol=1e-4)
    np.testing.assert_allclose(np.array(new)[:, :, LIVE], np.array([keys, values])[:, :, LIVE], atol=1e-4)


def test_the_way_of_tpus(world):
    assert_equals_dense(world.policy, "xla")


def test_the_way_of_cpus_in_tiles_and_with_views_that_copy_nothing(world, monkeypatch):
    assert forward.views_of(world.policy) == {}
    monkeypatch.setattr(forward, "VIEW_BYTES", 0)
    monkeypatch.setattr(cache, "TILE_BYTES", 8 << 10)  # Two rows.
    views, stack = forward.views_of(world.policy), world.policy.decoder.layers.mlp.up_proj.weight.get_value()
    assert views["up"][3].unsafe_buffer_pointer() == stack.unsafe_buffer_pointer() + 3 * 80 * 48 * 4
    assert_equals_dense(world.policy, "cpu", views)


def test_views_do_not_change_when_their_weights_are_donated(world, monkeypatch):
    monkeypatch.setattr(forward, "VIEW_BYTES", 0)
    policy = copy.deepcopy(world.policy)
    weight = policy.decoder.layers.mlp.up_proj.weight
    weight.set_value(weight.get_value() + 0)
    view = forward.views_of(policy)["up"][0]
    before = np.array(view)
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(weight.get_value())[0], -before)
    np.testing.assert_array_equal(view, before)


def test_the_gpu_kernels_with_adapters_on_a_bfloat16_base(world, monkeypatch):
    monkeypatch.setattr(kernels, "INTERPRET", True)
    rng, mesh = np.random.default_rng(0), jax.tree.leaves(world.policy)[0].sharding.mesh

    def draw(path, param):
        values = rng.normal("norm" in path, 0.1, param.shape).astype(param.dtype)
        return jax.device_put(values, param.get_value().sharding)

    policy = map_weights(draw, placed(lora.adapted(placed(world.policy, mesh), 2, 4.0, (7, 14)), mesh))
    assert_equals_dense(policy, "triton")


def test_the_gpu_attention_with_heads_split_over_devices(world, monkeypatch):
    monkeypatch.setattr(kernels, "INTERPRET", True)
    mesh = make_mesh(fsdp=1, tensor=2, devices=jax.devices()[:2])
    assert_equals_dense(jax.device_put(world.policy, shardings(world.policy, mesh)), "triton")


@pytest.mark.parametrize("slots", [1, 40])
def test_the_gpu_product_over_several_parts_and_turns(slots, monkeypatch):
    monkeypatch.setattr(kernels, "INTERPRET", True)
    monkeypatch.setattr(kernels, "PROGRAMS", 6)
    rng = np.random.default_rng(0)
    x, stacks = rng.normal(size=(slots, 1536)), [rng.normal(size=(2, outputs, 1536)) for outputs in (128, 64)]
    for y, stack in zip(jax.jit(kernels.multiply)(x, stacks, 1), stacks, strict=True):
        np.testing.assert_allclose(y, x @ stack[1].T, atol=1e-3)


def test_the_gpu_kernels_lower_for_cuda_at_the_size_of_the_2b():
    decoder = published_model("Qwen/Qwen3-VL-2B-Instruct").language.decoder
    context = jax.eval_shape(lambda: context_of(dataclasses.replace(decoder.config, layers=1), jnp.bfloat16))
    run = jax.jit(
        lambda decoder, context: forward.forward(cast(decoder, jnp.bfloat16), {}, TOKENS, POSITIONS, context, "triton")
    )
    assert kernels.can_run(decoder.config, 16)
    assert run.trace(decoder, context).lower(lowering_platforms=("cuda",)).as_text().count("xla.gpu.triton") == 5


def test_a_prefill_that_stops_short_gives_the_same_cache(world):
    row = plain.sequence(world.trunks[0], np.arange(5))
    _, expected = jax.jit(lambda policy: policy(row))(world.policy)
    np.testing.assert_allclose(programs.prefill(world.policy, row, True), np.swapaxes(expected, 3, 4), atol=1e-5)
    assert isinstance(world.policy.decoder.layers, Layer)
