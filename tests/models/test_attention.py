import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxvlm import attention
from flaxvlm.attention import flash, kernels, xla
from flaxvlm.attention.blocks import EMPTY, FULL, PARTIAL, Mosaic, Triton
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
    monkeypatch.setattr(xla, "QUERY_BLOCK", block)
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


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["flash", "splash"])
def test_kernels_equal_dense_attention_on_packed_trees_over_a_mesh(kernel):
    with jax.set_mesh(make_mesh(1, 2, 2)):
        assert_equals_dense(functools.partial(attention.attention, kernel=kernel), forest(384))


@pytest.mark.slow
def test_splash_takes_images_of_any_length_and_the_towers_head_size():
    assert_equals_dense(functools.partial(attention.attention, kernel="splash"), images(200), dim=72)


def random_trees(length, rows=6):
    """Rows that fork at random, some of them often and deep, and then end in padding."""
    rng, ends = np.random.default_rng(0), np.tile(np.arange(1, length + 1), (rows, 1))

    def grow(end, start, stop, longest):
        while start < stop:
            last = rng.integers(start, stop) + 1
            fork = min(start + rng.integers(longest) + 1, last)
            end[start:fork] = last
            grow(end, fork, last, longest)
            start = last

    for row, end in enumerate(ends):
        grow(end, 0, length - 7 * row, 2 << row)
    return ends, np.tile(np.arange(length), (rows, 1))


def small(driver):
    """Blocks that are not square, and differ between the kernels."""
    drivers = (driver(*sizes, interpret=True) for sizes in ((16, 8), (8, 16), (16, 8)))
    plan = flash.Plan(*drivers, least_dim=16)
    return lambda q, k, v, end, begin: flash.attend(q, k, v, begin, end, plan)


@pytest.mark.parametrize(("driver", "dim"), [(Mosaic, 64), (Triton, 72)])
def test_flash_equals_dense_attention_on_deep_trees_and_images_of_any_length(driver, dim):
    intervals = tuple(map(np.concatenate, zip(random_trees(90), images(90), strict=True)))
    assert_equals_dense(small(driver), intervals, dim)


def test_blocks_are_empty_or_full_exactly_where_the_mask_is():
    end, begin = map(np.concatenate, zip(random_trees(96), images(96), strict=True))
    blocks = np.asarray(kernels.visible(begin, end)).reshape(-1, 6, 16, 12, 8)
    expected = np.select([blocks.all((2, 4)), blocks.any((2, 4))], [FULL, PARTIAL], EMPTY)
    assert set(expected.flat) == {EMPTY, PARTIAL, FULL}
    np.testing.assert_array_equal(flash.block_mask(begin, end, 16, 8), expected)


@pytest.mark.parametrize(
    "function",
    [small(Mosaic), small(Triton), functools.partial(attention.attention, kernel="splash")],
    ids=["flash on a TPU", "flash on a GPU", "splash"],
)
def test_a_block_that_the_mask_leaves_empty_is_never_read(function):
    """A masked key that was read would still spread its NaN, as a weight of 0 times NaN."""
    x, end, begin = np.ones((1, 256, 1, 8), np.float32), np.repeat([[128, 256]], 128, 1), np.arange(256)[None]
    poisoned = np.where(np.arange(256)[:, None, None] < 128, np.nan, x)
    assert np.isnan(jax.jit(dense)(x, x, poisoned, end, begin)[:, 128:]).all()
    np.testing.assert_allclose(jax.jit(function)(x, x, poisoned, end, begin)[:, 128:], 1, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")
@pytest.mark.parametrize(("platform", "lowering", "kind"), [("gpu", "cuda", "NVIDIA H100"), ("tpu", "tpu", "TPU v5")])
def test_flash_lowers_for_the_meshs_devices_and_holds_no_mask(platform, lowering, kind):
    x, end = jax.ShapeDtypeStruct((1, 4096, 2, 72), jnp.bfloat16), jax.ShapeDtypeStruct((1, 4096), jnp.int32)
    gradient = jax.grad(lambda q, k, v, end: attention.attention(q, k, v, end, kernel="flash").sum(), (0, 1, 2))
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(kind, 1, platform))
    with jax.sharding.use_abstract_mesh(mesh):
        text = jax.jit(gradient).trace(x, x, x, end).lower(lowering_platforms=(lowering,)).as_text()
    assert text.count("stablehlo.custom_call") == 3
    assert "4096x4096" not in text


def test_cudnn_lowers_for_cuda_to_its_fused_kernels_with_the_mask_as_their_bias(monkeypatch):
    """Only the installed cuDNN's version is made up. JAX's own checks of shapes, dtypes and layouts all run."""
    versions = types.SimpleNamespace(cudnn_get_version=lambda: 91100)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.cuda_versions", versions)
    q, kv = (jax.ShapeDtypeStruct((2, 256, heads, 128), jnp.bfloat16) for heads in (4, 2))
    end = jax.ShapeDtypeStruct((2, 256), jnp.int32)
    gradient = jax.grad(lambda q, k, v, end: attention.attention(q, k, v, end, kernel="cudnn").sum(), (0, 1, 2))
    text = jax.jit(gradient).trace(q, kv, kv, end).lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"__cudnn\$(\w+)", text)
    assert sorted(calls) == ["fmhaScaleBiasSoftmax", "fmhaScaleBiasSoftmaxBackward"]
    assert "tensor<2x1x256x256xbf16>" in text


@pytest.mark.parametrize("layout", [trees, images])
def test_the_mask_that_cudnn_would_get_is_right(layout, monkeypatch):
    """JAX's XLA form of the same function stands in for cuDNN, whose own arithmetic no test here can run."""
    original = jax.nn.dot_product_attention
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda *qkv, mask, implementation: original(*qkv, mask=mask))
    assert_equals_dense(functools.partial(attention.attention, kernel="cudnn"), layout(64))


@pytest.mark.parametrize(
    ("platform", "version", "capability", "bfloat16", "best"),
    [
        ("tpu", "", None, True, ("splash", "splash")),
        ("gpu", "cuda 12090", "9.0", True, ("xla", "xla")),
        ("gpu", "cuda 13000", "12.0", True, ("xla", "xla")),
        pytest.param("gpu", "cuda 12090", "7.5", False, ("xla", "xla"), id="T4"),
        ("gpu", "rocm 60000", "gfx942", True, ("xla", "xla")),
        ("cpu", "", None, False, ("xla", "xla")),
    ],
)
def test_the_kernel_follows_the_device(platform, version, capability, bfloat16, best):
    client = types.SimpleNamespace(platform_version=version)
    device = types.SimpleNamespace(platform=platform, compute_capability=capability, client=client)
    assert attention.has_bfloat16(device) == bfloat16
    assert tuple(attention.best_kernel(device, dtype) for dtype in (jnp.bfloat16, jnp.float32)) == best


@pytest.mark.slow
def test_the_memory_of_xla_attention_grows_linearly():
    def temporaries(length):
        x, end = jax.ShapeDtypeStruct((1, length, 2, 8), jnp.float32), jnp.full((1, length), length)
        gradient = jax.jit(jax.grad(lambda q, k, v: attention.attention(q, k, v, end).sum(), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16384) < 5 * temporaries(4096)
