"""What a step minimizes, from each token's log-probability. Weights hold all normalization, so losses add up."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from cegrpo.training.packing import Batch
from flaxvlm.model import AnyArray

PerToken = Float[Array, "rows length"]


@dataclasses.dataclass(frozen=True)
class Objective:
    """Weighted likelihood, or with `clip` (below and above 1) the clipped surrogate.

    Attributes:
        kl: The coefficient of the KL divergence from a reference policy.
        correction_cap: Unless 0, each token's surrogate is multiplied by its probability under the trainer's old
            policy over that under the sampler's, up to this cap.
    """

    temperature: float = 1.0
    clip: tuple[float, float] | None = None
    kl: float = 0.0
    correction_cap: float = 0.0

    def terms(self, first: bool) -> "Terms":
        low, high = self.clip or (1, 1)
        options = (np.float32(option) if option else None for option in (self.kl, self.correction_cap))
        return Terms(np.float32(self.temperature), np.float32(low), np.float32(high), np.bool_(first), *options)


class Terms(NamedTuple):
    """An objective as arrays, so that SFT and RL share one program. An option that is off is None, and no part of it.

    In a batch's `first` update the old policy is the current one. The ratio is then 1, and the surrogate's gradient
    is that of the weighted likelihood.
    """

    temperature: AnyArray
    clip_low: AnyArray
    clip_high: AnyArray
    first: AnyArray
    kl: AnyArray = None
    correction_cap: AnyArray = None


class Totals(NamedTuple):
    """Over the tokens with a weight. The gap is between the sampler's log-probabilities and the trainer's."""

    loss: Array  # Of the surrogate, with the KL term.
    likelihood_loss: Array
    kl: Array
    tokens: Array
    clipped: Array
    gap: Array
    gap_max: Array

    @classmethod
    def zero(cls) -> "Totals":
        zero, none = jnp.zeros(()), jnp.zeros((), jnp.int32)
        return cls(loss=zero, likelihood_loss=zero, kl=zero, tokens=none, clipped=none, gap=zero, gap_max=zero)

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(jnp.add, self, other))._replace(gap_max=jnp.maximum(self.gap_max, other.gap_max))


def totals_of(logprobs: PerToken, old: PerToken, reference: PerToken | None, batch: Batch, terms: Terms) -> Totals:
    """The objective on one batch, from the log-probabilities of the current, the old and the reference policy."""
    weights = corrected = jnp.asarray(batch.weights)
    old = jnp.where(terms.first, jax.lax.stop_gradient(logprobs), old)
    if terms.correction_cap is not None:
        ratio = jnp.exp(jnp.where(weights != 0, old - batch.sampled_logprobs, 0))
        corrected = weights * jnp.minimum(ratio, terms.correction_cap)
    loss, clipped = clipped_loss(logprobs, old, corrected, terms.clip_low, terms.clip_high)
    kl = jnp.zeros(())
    if reference is not None:
        kl = kl_loss(logprobs, reference, jnp.asarray(batch.kl_weights))
        loss += terms.kl * kl
    gap = jnp.where(weights != 0, jnp.abs(logprobs - batch.sampled_logprobs), 0)
    return Totals(
        loss, likelihood_loss(logprobs, weights), kl, (weights != 0).sum(), clipped.sum(), gap.sum(), gap.max()
    )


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


def kl_loss(logprobs: PerToken, reference: PerToken, weights: PerToken) -> Float[Array, ""]:
    """The k3 estimator, r - log r - 1, where r is the reference's probability over the policy's."""
    log_ratio = jnp.where(weights != 0, reference - logprobs, 0)
    return (weights * (jnp.expm1(log_ratio) - log_ratio)).sum()
