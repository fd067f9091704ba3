import jax
import numpy as np
import pytest

from cegrpo.sampling.logits import SamplingParams, choose, truncate


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.8), (20, 0.5), (0, 1e-6), (999, 0.95)])
def test_truncation_equals_sorting(top_k, top_p):
    logprobs = np.asarray(jax.nn.log_softmax(np.random.default_rng(0).normal(0, 2, (16, 256))))
    for row, kept in zip(logprobs, np.isfinite(truncate(logprobs, top_k, top_p)), strict=True):
        order = np.argsort(-row)[: top_k or None]
        probs = np.exp(row[order]) / np.exp(row[order]).sum()
        assert set(np.flatnonzero(kept)) == set(order[np.cumsum(probs) - probs < top_p])


@pytest.mark.parametrize(("top_k", "frequencies"), [(0, [0.5, 0.3, 0.15, 0.05]), (2, [0.625, 0.375, 0, 0])])
def test_draws_follow_the_distribution_and_logprobs_ignore_truncation(top_k, frequencies):
    ids, probs, draws = np.array([3, 130, 131, 300]), np.array([0.5, 0.3, 0.15, 0.05]), 4000
    logits = np.full(512, 9.0, np.float32)
    logits[ids] = 0.6 * np.log(probs)
    keys, allowed = jax.random.split(jax.random.key(0), draws), np.isin(np.arange(512), ids)
    decoding = SamplingParams(1, temperature=0.6, top_k=top_k, entropy_top_k=2)
    tokens, logprobs, entropies = jax.jit(choose, static_argnums=3)(
        np.tile(logits, (draws, 1)), keys, allowed, decoding
    )
    np.testing.assert_allclose([(tokens == token).mean() for token in ids], frequencies, atol=0.025)
    np.testing.assert_allclose(np.exp(logprobs), probs[np.searchsorted(ids, tokens)], rtol=1e-5)
    np.testing.assert_allclose(entropies, -0.5 * np.log(0.5) - 0.3 * np.log(0.3), rtol=1e-5)
