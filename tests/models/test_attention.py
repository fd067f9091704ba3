import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxvlm import attention
from flaxvlm.sharding import make_mesh


def dense(q, k, v, end, begin):
    index = jnp.arange(q.shape[1])
    begin = index[None] if begin is None else begin
    visible = (begin[:, None] <= index[:, None]) & (index[:, None] < end[:, None])
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)), v)


def trees(length):
    """A trunk with two branches and padding, and a plain sequence."""
    end = np.arange(1, length + 1)
    end[:9], end[9:21], end[21 : length - 5] = length - 5, 21, length - 5
    return np.stack([end, np.full(length, length)]), None


def images(length):
    """Two images of different sizes, and padding."""
    index, counts = np.arange(length), np.array([[length - 7], [13]])
    return np.where(index < counts, counts, index + 1), np.where(index < counts, 0, index)


@pytest.mark.parametrize(
    ("layout", "length", "block"),
    [
        pytest.param(trees, 37, 512, id="whole"),
        pytest.param(trees, 64, 512, id="causal parts"),
        pytest.param(trees, 64, 8, id="causal parts in blocks"),
        pytest.param(trees, 36, 8, id="blocks that do not divide the length"),
        pytest.param(images, 64, 512, id="intervals"),
        pytest.param(images, 64, 8, id="intervals in blocks"),
    ],
)
def test_values_and_gradients_equal_dense_attention(layout, length, block, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", block)
    assert_equals_dense(attention.attention, layout(length))


def assert_equals_dense(function, intervals, dim=8):
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (rng.standard_normal((*intervals[0].shape, heads, dim), np.float32) for heads in (4, 2, 2, 4))

    def run(function, q, k, v, intervals):
        out, backward = jax.vjp(lambda *qkv: function(*qkv, *intervals), q, k, v)
        return out, *backward(cotangent)

    results = (jax.jit(run, static_argnums=0)(f, 2 * q, k, v, intervals) for f in (function, dense))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=5e-5, equal_nan=False)


def forest(length):
    """Two trees, one of them two forks deep, that cross blocks of 128; and a row with whole blocks of padding."""
    first, second = np.arange(1, length + 1), np.arange(1, length + 1)
    for start, stop, end in (
        (0, 90, 300),
        (90, 140, 260),
        (140, 200, 200),
        (200, 260, 260),
        (260, 300, 300),
        (300, 370, 370),
    ):
        first[start:stop] = end
    second[:50] = 50
    return np.stack([first, second]), None


def test_splash_equals_dense_attention_on_packed_trees_over_a_mesh():
    with jax.set_mesh(make_mesh(1, 2, 2)):
        assert_equals_dense(functools.partial(attention.attention, kernel="splash"), forest(384))


def test_splash_takes_images_of_any_length_and_the_towers_head_size():
    assert_equals_dense(functools.partial(attention.attention, kernel="splash"), images(200), dim=72)


def test_splash_never_reads_a_block_that_the_mask_leaves_empty():
    """A masked key that was read would still spread its NaN, as a weight of 0 times NaN."""
    x = np.ones((1, 384, 1, 8), np.float32)
    poisoned, end = np.where(np.arange(384)[:, None, None] < 128, np.nan, x), np.repeat([[128, 384, 384]], 128, 1)
    assert np.isnan(attention.attention(x, x, poisoned, end)[:, 128:]).all()
    np.testing.assert_allclose(attention.attention(x, x, poisoned, end, kernel="splash")[:, 128:], 1, atol=1e-6)


@pytest.mark.parametrize("layout", [trees, images])
def test_cudnn_is_given_the_right_mask(layout, monkeypatch):
    """JAX's own XLA form of the same function stands in for the GPU's."""
    original = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *qkv, mask, implementation: original(*qkv, mask=mask))
    assert_equals_dense(functools.partial(attention.attention, kernel="cudnn"), layout(64))


@pytest.mark.parametrize(
    ("platform", "version", "capability", "bfloat16", "kernels"),
    [
        ("tpu", "", None, True, ("splash", "splash")),
        ("gpu", "cuda 12090", "9.0", True, ("cudnn", "xla")),
        ("gpu", "cuda 13000", "12.0", True, ("cudnn", "xla")),
        pytest.param("gpu", "cuda 12090", "7.5", False, ("xla", "xla"), id="T4"),
        ("gpu", "rocm 60000", "gfx942", True, ("xla", "xla")),
        ("cpu", "", None, False, ("xla", "xla")),
    ],
)
def test_the_kernel_follows_the_device(platform, version, capability, bfloat16, kernels):
    client = types.SimpleNamespace(platform_version=version)
    device = types.SimpleNamespace(platform=platform, compute_capability=capability, client=client)
    assert attention.has_bfloat16(device) == bfloat16
    assert tuple(attention.best_kernel(device, dtype) for dtype in (jnp.bfloat16, jnp.float32)) == kernels


def test_the_memory_of_xla_attention_grows_linearly():
    def temporaries(length):
        x, end = jax.ShapeDtypeStruct((1, length, 2, 8), jnp.float32), jnp.full((1, length), length)
        gradient = jax.jit(jax.grad(lambda q, k, v: attention.attention(q, k, v, end).sum(), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16384) < 5 * temporaries(4096)
