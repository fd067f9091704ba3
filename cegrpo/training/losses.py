"""What a step minimizes, token by token. Weights hold all normalization, so losses add up under any packing.

A loss takes `(tokens, settings)` and gives each token's loss, perhaps with a dict of metrics of the same shape. It is
called on pieces of a batch, so it must treat each token by itself.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cegrpo.runtime.errors import UserError
from cegrpo.training.packing import Batch
from flaxvlm.model import AnyArray

PerToken = Float[Array, "rows length"]


class Tokens(NamedTuple):
    """What a loss sees. Whatever it gives for padding, or for a token that is not trained on, is dropped.

    Attributes:
        logprobs: Under the policy, after the temperature. Gradients flow through these, the ratio and the entropies.
        old_logprobs: Under the policy that sampled the batch. In a batch's first update they equal `logprobs`.
        sequence_log_ratio: The mean of `logprobs - old_logprobs` over the token's branch. Its gradient is that of the
            token's own, which adds up to the mean's where a branch has one advantage.
        entropies: Of the policy's distribution at each token.
        weights: The advantage times the scale.
        scales: 1 over the normalizer, to weigh a term that needs no advantage. If a loss reads these, tied groups
            are trained on too.
    """

    logprobs: PerToken
    old_logprobs: PerToken
    sequence_log_ratio: PerToken
    entropies: PerToken
    weights: PerToken
    scales: PerToken


class LossParams(NamedTuple):
    """The `settings` of a loss. They are arrays, so that SFT and RL share a program. An option that is off is None."""

    temperature: AnyArray
    clip_low: AnyArray
    clip_high: AnyArray
    first_update: AnyArray
    kl: AnyArray = None
    correction_cap: AnyArray = None


Loss = Callable[[Tokens, LossParams], Any]


def clip(tokens: Tokens, settings: LossParams) -> tuple[PerToken, dict[str, Array]]:
    """PPO's clipped surrogate."""
    return _clipped(jnp.exp(tokens.logprobs - tokens.old_logprobs), tokens.weights, settings)


def gspo(tokens: Tokens, settings: LossParams) -> tuple[PerToken, dict[str, Array]]:
    """GSPO (arXiv 2507.18071): the same, with one ratio for a whole branch."""
    return _clipped(jnp.exp(tokens.sequence_log_ratio), tokens.weights, settings)


def cispo(tokens: Tokens, settings: LossParams) -> tuple[PerToken, dict[str, Array]]:
    """CISPO (arXiv 2506.13585): caps the ratio as a weight, so that no token loses its gradient."""
    ratio, cap = jax.lax.stop_gradient(jnp.exp(tokens.logprobs - tokens.old_logprobs)), 1 + settings.clip_high
    return -jnp.minimum(ratio, cap) * tokens.weights * tokens.logprobs, {"clipped": ratio > cap}


def _clipped(ratio: PerToken, weights: PerToken, settings: LossParams) -> tuple[PerToken, dict[str, Array]]:
    free = ratio * weights
    clipped = jnp.clip(ratio, 1 - settings.clip_low, 1 + settings.clip_high) * weights
    binds = clipped < free
    return -jnp.where(binds, clipped, free), {"clipped": binds}


LOSSES: dict[str, Loss] = {"clip": clip, "gspo": gspo, "cispo": cispo}


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """RL's loss, or with no `clip_range` SFT's weighted likelihood.

    SFT takes one update a batch, where the ratio is 1 and the gradient of `clip` is the likelihood's. So it runs RL's
    default program, which takes minutes to compile.

    Attributes:
        clip_range: Below and above 1.
        kl: The coefficient of the KL divergence from a reference policy.
        correction_cap: Unless 0, each token's weight is multiplied by its probability under the trainer's old policy
            over that under the sampler's, up to this cap.
    """

    temperature: float = 1.0
    clip_range: tuple[float, float] | None = None
    kl: float = 0.0
    correction_cap: float = 0.0
    function: Loss = clip

    @property
    def trains_ties(self) -> bool:
        """Whether tokens with no advantage have a gradient, as from a KL term or an entropy bonus."""
        return bool(self.kl) or inspect_loss(self.function).uses_scales

    def params(self, first_update: bool) -> LossParams:
        low, high = self.clip_range or (0, 0)
        kl = np.float32(self.kl) if self.kl else None
        cap = np.float32(self.correction_cap) if self.correction_cap else None
        return LossParams(
            np.float32(self.temperature), np.float32(low), np.float32(high), np.bool_(first_update), kl, cap
        )


class Earlier(NamedTuple):
    """What passes before this one found. Each that the loss does not need is None, but for the first."""

    old_logprobs: PerToken  # Unread in a first update.
    reference_logprobs: PerToken | None = None
    sequence_log_ratio: PerToken | None = None


class LossMetrics(NamedTuple):
    """Sums over the tokens with a weight. The gap is between the sampler's log-probabilities and the trainer's."""

    loss: Array  # With the KL term.
    likelihood_loss: Array
    kl: Array
    tokens: Array
    gap: Array
    gap_max: Array
    own: dict[str, Array]  # The loss function's, over all the tokens that it is taken on.
    own_tokens: Array

    @classmethod
    def zero(cls, function: Loss) -> "LossMetrics":
        zero, count = jnp.zeros(()), jnp.zeros((), jnp.int32)
        own = dict.fromkeys(inspect_loss(function).metrics, zero)
        return cls(zero, zero, zero, count, zero, zero, own, count)

    def plus(self, other: "LossMetrics") -> "LossMetrics":
        return jax.tree.map(jnp.add, self, other)._replace(gap_max=jnp.maximum(self.gap_max, other.gap_max))


class LossFacts(NamedTuple):
    metrics: tuple[str, ...]
    uses_sequences: bool  # Which takes a forward pass of its own, from the second update on.
    uses_scales: bool  # So it has a term for tokens with no advantage too.


@functools.cache
def inspect_loss(function: Loss) -> LossFacts:
    """Traces a loss on made-up shapes, so that a wrong one fails before anything is sampled."""
    shape = (2, 3)
    tokens = Tokens._make([jax.ShapeDtypeStruct(shape, jnp.float32)] * len(Tokens._fields))
    trace = jax.make_jaxpr(functools.partial(_call, function), return_shape=True)
    program, (losses, metrics) = trace(tokens, LossConfig().params(first_update=True))
    for what, array in {"loss": losses, **{f"metric {name!r}": array for name, array in metrics.items()}}.items():
        if getattr(array, "shape", None) != shape:
            found = f"the shape {array.shape}" if hasattr(array, "shape") else repr(array)
            raise UserError(
                f"rl.loss must give its {what} for each token, as an array like tokens.logprobs. For tokens of the "
                f"shape {shape} it gave {found}. The step itself takes sums and means"
            )
    inputs = [*(value for equation in program.eqns for value in equation.invars), *program.jaxpr.outvars]

    def reads(field: str) -> bool:
        return any(value is program.jaxpr.invars[Tokens._fields.index(field)] for value in inputs)

    return LossFacts(tuple(metrics), reads("sequence_log_ratio"), reads("scales"))


def require_tokens_apart(loss: LossConfig) -> None:
    """Refuses a loss in which a token depends on others, as through a mean. It would change with the packing."""
    logprobs, old, ratio, entropies, weights, scales = np.random.default_rng(0).uniform(0.4, 0.6, (6, 2, 4))
    together = Tokens(-logprobs, -old, ratio - 0.5, entropies, weights - 0.5, scales)
    apart = jax.tree.map(lambda array: array.reshape(-1, 1, 1), together)

    def losses(tokens: Tokens) -> PerToken:
        return _call(loss.function, tokens, loss.params(first_update=False))[0]

    first, second = jax.jit(lambda: (losses(jax.tree.map(jnp.asarray, together)), jax.vmap(losses)(apart)))()
    if not np.allclose(np.ravel(first), np.ravel(second), rtol=1e-5, atol=1e-7, equal_nan=True):
        raise UserError(
            "rl.loss mixes tokens, as a mean or a sum does, but it sees only pieces of a batch: "
            "for a mean over the batch, multiply each token's term by tokens.scales"
        )


def loss_and_metrics(
    function: Loss, logprobs: PerToken, entropies: PerToken, earlier: Earlier, batch: Batch, params: LossParams
) -> LossMetrics:
    """On a piece of a batch. Inputs are masked before any arithmetic, as 0 times an infinity would be NaN."""
    weights, has_weight, scored = jnp.asarray(batch.weights), jnp.asarray(batch.weights != 0), batch.scored
    fixed = jax.lax.stop_gradient(logprobs)
    old = jnp.where(scored & ~params.first_update, earlier.old_logprobs, fixed)
    sequence_log_ratio = logprobs - fixed
    if earlier.sequence_log_ratio is not None:
        sequence_log_ratio += earlier.sequence_log_ratio
    corrected = weights
    if params.correction_cap is not None:
        correction = jnp.exp(jnp.where(has_weight, old - batch.sampled_logprobs, 0))
        corrected = weights * jnp.minimum(correction, params.correction_cap)

    tokens = Tokens(logprobs, old, sequence_log_ratio, entropies, corrected, jnp.asarray(batch.scales))
    losses, metrics = _call(function, tokens, params)
    loss, kl = jnp.where(scored, losses, 0).sum(), jnp.zeros(())
    if earlier.reference_logprobs is not None:
        kl = kl_loss(logprobs, earlier.reference_logprobs, tokens.scales)
        loss += params.kl * kl

    gap = jnp.where(has_weight, jnp.abs(logprobs - batch.sampled_logprobs), 0)
    own = {name: jnp.where(scored, values, 0).sum(dtype=jnp.float32) for name, values in metrics.items()}
    likelihood = likelihood_loss(logprobs, weights)
    return LossMetrics(loss, likelihood, kl, has_weight.sum(), gap.sum(), gap.max(), own, scored.sum())


def likelihood_loss(logprobs: PerToken, weights: PerToken) -> Float[Array, ""]:
    return -(weights * logprobs).sum()


def kl_loss(logprobs: PerToken, reference: PerToken, scales: PerToken) -> Float[Array, ""]:
    """The k3 estimator, r - log r - 1, where r is the reference's probability over the policy's."""
    log_ratio = jnp.where(scales != 0, reference - logprobs, 0)
    return (scales * (jnp.expm1(log_ratio) - log_ratio)).sum()


def _call(function: Loss, tokens: Tokens, params: LossParams) -> tuple[PerToken, dict[str, Array]]:
    given = function(tokens, params)
    return given if isinstance(given, tuple) else (given, {})
