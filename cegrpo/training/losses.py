"""Log-probabilities of a batch's targets, and the two objectives. Weights hold all normalization, so losses add up."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from cegrpo.sampling.tokens import log_softmax
from cegrpo.training.packing import Batch
from flaxvlm.model import LanguageModel

LOGITS_PER_ROW = 1 << 27  # Half a gigabyte of float32 at a time.

PerToken = Float[Array, "rows length"]


def target_logprobs(
    policy: LanguageModel, batch: Batch, allowed: Bool[Array, " vocab"], temperature: float | Array, remat: bool = False
) -> PerToken:
    """Each target's log-probability as the sampler defines it, and 0 where there is no weight."""
    hidden, _ = policy(batch.inputs, remat)
    hidden = jnp.take_along_axis(hidden, batch.at[..., None], 1)
    weighted = jnp.asarray(batch.weights != 0)

    def score(hidden: Array, targets: Array, weighted: Array) -> Array:
        logprobs = log_softmax(policy.decoder.logits(hidden), allowed, temperature)
        # A masked sum, unlike a gather, needs no more than a scalar from each shard of the vocabulary.
        return jnp.where((jnp.arange(len(allowed)) == targets[..., None]) & weighted[..., None], logprobs, 0).sum(-1)

    rows, length = weighted.shape
    if length * len(allowed) <= LOGITS_PER_ROW:
        return score(hidden, jnp.asarray(batch.targets), weighted)

    @jax.checkpoint
    def score_if_weighted(chunk: tuple[Array, Array, Array]) -> Array:
        return jax.lax.cond(chunk[2].any(), score, lambda *_: jnp.zeros(chunk[2].shape), *chunk)

    size = math.gcd(length, 1 << (LOGITS_PER_ROW // len(allowed)).bit_length() - 1)
    chunks = tuple(x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in (hidden, batch.targets, weighted))
    return jax.lax.map(score_if_weighted, chunks).swapaxes(0, 1).reshape(rows, length)


def likelihood_loss(logprobs: PerToken, weights: PerToken) -> Float[Array, ""]:
    return -(weights * logprobs).sum()


def clipped_loss(
    logprobs: PerToken, old_logprobs: PerToken, weights: PerToken, low: float | Array, high: float | Array
) -> tuple[Float[Array, ""], Bool[Array, "rows length"]]:
    """Minus the clipped surrogate, and where the clip binds. A weight is an advantage over a positive normalizer."""
    ratio = jnp.exp(jnp.where(weights != 0, logprobs - old_logprobs, 0))  # Masked first: 0 * inf would be NaN.
    free, clipped = ratio * weights, jnp.clip(ratio, 1 - low, 1 + high) * weights
    binds = clipped < free
    return -jnp.where(binds, clipped, free).sum(), binds
