"""XLA attention in stripes and in tiles, against a softmax over the whole mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxvlm.attention import xla

# Two trees, the first of them two forks deep, and padding; and one short sequence.
END = np.array(
    [[*np.repeat([30, 26, 20, 26, 30, 41], [9, 5, 6, 6, 4, 11]), 42, 43], [*[12] * 12, *range(13, 44)]], np.int32
)
IMAGES = tuple(np.where(np.arange(43) < [[36], [13]], *x) for x in (([[36], [13]], np.arange(1, 44)), (0, range(43))))


def whole(q, k, v, end, begin):
    index = jnp.arange(q.shape[1])
    visible = ((index[None] if begin is None else begin)[:, None] <= index[:, None]) & (index[:, None] < end[:, None])
    return jax.nn.dot_product_attention(q, k, v, mask=visible[:, None])


def run(function, q, k, v, cotangent, intervals):
    def both_ways(q, k, v, intervals):
        out, backward = jax.vjp(lambda *qkv: function(*qkv, *intervals), q, k, v)
        return out, *backward(cotangent.astype(out.dtype))

    return jax.jit(both_ways)(q, k, v, intervals)


@pytest.mark.parametrize(
    ("block", "dim", "intervals", "dtype", "tolerance"),
    [
        pytest.param(32, 64, (END, None), jnp.float32, 5e-5, id="stripes"),
        pytest.param(44, 64, IMAGES, jnp.float32, 5e-5, id="stripes of images"),
        pytest.param(8, 64, (END, None), jnp.bfloat16, 0.15, id="tiles in bfloat16"),
    ],
)
def test_values_and_gradients_equal_those_of_the_whole_mask(block, dim, intervals, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(xla, "QUERY_BLOCK", block)
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (rng.standard_normal((2, 43, heads, dim), np.float32) for heads in (4, 2, 2, 4))
    got = run(xla.blocked, *(x.astype(dtype) for x in (2 * q, k, v)), cotangent, intervals)
    for actual, expected in zip(got, run(whole, 2 * q, k, v, cotangent, intervals), strict=True):
        assert actual.dtype == dtype
        np.testing.assert_allclose(np.asarray(actual, np.float32), expected, atol=tolerance, equal_nan=False)


def test_a_tile_that_the_mask_leaves_empty_is_never_read(monkeypatch):
    """A masked value that was read would still spread its NaN, as a weight of 0 times NaN."""
    monkeypatch.setattr(xla, "QUERY_BLOCK", 8)
    x, end = np.ones((1, 24, 1, 8), np.float32), np.repeat([[24, 16, 24]], 8, 1)  # A trunk and two branches.
    poisoned = np.where(end[..., None, None] == 16, np.nan, x)
    out, d_q, _, _ = run(xla.blocked, x, x, poisoned, x, (end, None))
    for array in (out, d_q):
        np.testing.assert_array_equal(np.isnan(array).any((2, 3)), end == 16)
