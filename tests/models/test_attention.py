import jax
import jax.numpy as jnp
import numpy as np
import pytest

from flaxvlm import attention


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
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (rng.standard_normal((2, length, heads, 8), np.float32) for heads in (6, 2, 2, 6))

    def run(function, q, k, v, intervals):
        out, backward = jax.vjp(lambda *qkv: function(*qkv, *intervals), q, k, v)
        return out, *backward(cotangent)

    results = (jax.jit(run, static_argnums=0)(f, 2 * q, k, v, layout(length)) for f in (attention.attention, dense))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-5, equal_nan=False)
