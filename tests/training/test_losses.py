"""The losses and their options: values worked by hand, and the step against separate sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import plain
from cegrpo.config.keys import KEYS
from cegrpo.runtime.errors import UserError
from cegrpo.stages.update import train_step
from cegrpo.training.losses import LOSSES, Earlier, LossConfig, inspect_loss, loss_and_metrics, require_tokens_apart
from cegrpo.training.packing import Batch, BatchShape
from cegrpo.training.step import Trainer
from cegrpo.types import Branch, Tree
from flaxvlm.params import cast, shardings


def by_hand(objective, new, weights, old=None, sampled=None, reference=None, scales=None):
    """The totals, and the loss's slope in each log-probability. The arguments are probabilities."""
    log = lambda values: None if values is None else jnp.log(jnp.array(values))  # noqa: E731
    batch = Batch(None, None, None, np.array(weights), np.array(scales or [0] * len(new)), log(sampled or new), None)
    earlier, params = Earlier(log(old or new), log(reference)), objective.params(first_update=old is None)

    def loss(logprobs):
        totals = loss_and_metrics(objective.function, logprobs, jnp.zeros_like(logprobs), earlier, batch, params)
        return totals.loss, totals

    return jax.jit(jax.grad(loss, has_aux=True))(log(new))[::-1]


def test_the_kl_term_is_k3_with_its_own_weight():
    """The ratios r are 2, 1/2 and 1. The first token has no advantage, and the last is padding."""
    objective, weights = LossConfig(clip_range=(0.2, 0.2), kl=0.1), [0, -0.5, 0.25, 0]
    totals, slopes = by_hand(
        objective, [0.25, 0.5, 0.3, 1], weights, reference=[0.5, 0.25, 0.3, 0], scales=[0.5, 0.25, 0.25, 0]
    )
    kl = 0.5 * (2 - np.log(2) - 1) + 0.25 * (0.5 + np.log(2) - 1)
    assert (totals.kl, totals.loss) == pytest.approx((kl, 0.25 + 0.1 * kl))
    np.testing.assert_allclose(slopes, [0.05 * (1 - 2), 0.5 + 0.025 * (1 - 0.5), -0.25, 0], rtol=1e-6)


def test_the_correction_is_capped_and_has_no_gradient():
    """The trainer's probabilities are 1/2, 3/2 and 4 times the sampler's. The last token is padding."""
    objective, sampled = LossConfig(clip_range=(0.2, 0.2), correction_cap=2), [0.4, 0.4, 0.1, 0]
    totals, slopes = by_hand(objective, [0.2, 0.6, 0.4, 0.5], [1.0, -1, 1, 0], sampled=sampled)
    assert totals.loss == pytest.approx(-(0.5 - 1.5 + 2))
    np.testing.assert_allclose(slopes, [-0.5, 1.5, -2, 0], rtol=1e-6)
    # In a later update the factors are still the old policy's. The ratios are 1.1, 1 and, past the clip, 2.
    totals, slopes = by_hand(objective, [0.22, 0.6, 0.8, 0.5], [1.0, -1, 1, 0], [0.2, 0.6, 0.4, 0], sampled)
    assert totals.loss == pytest.approx(-(0.5 * 1.1 - 1.5 + 2 * 1.2))
    np.testing.assert_allclose(slopes, [-0.55, 1.5, 0, 0], rtol=1e-6)


@pytest.mark.slow
def test_a_step_with_both_options_follows_separate_sequences(world):
    trunk, (a, b) = world.trunks[0], np.split(np.random.default_rng(0).integers(0, 256, 30, np.int32), [12])
    instance = Trainer(plain.one_device(), [BatchShape(2, 192, 32)], world.allowed)
    reference = cast(jax.tree.map(lambda array: array * 1.1, world.policy), jnp.bfloat16)
    along = lambda policy, ids: plain.along(policy, trunk, ids, world.allowed, 0.7)[range(len(ids)), ids]  # noqa: E731
    log_ratio = np.concatenate([along(cast(reference, jnp.float32), i) - along(world.policy, i) for i in (a, b)])
    kl = (np.exp(log_ratio) - log_ratio - 1).mean()
    sampled = along(world.policy, b) - np.log(1.5)
    trees = [Tree(trunk, (Branch(a, 0.0, scale=1 / 30), Branch(b, 1 / 18, sampled, scale=1 / 30)))]
    state = instance.start(jax.device_put(jax.tree.map(jnp.copy, world.policy), shardings(world.policy, instance.mesh)))
    objective = LossConfig(0.7, (0.2, 0.28), kl=0.5, correction_cap=2)

    with pytest.raises(ValueError, match="needs a reference"):
        train_step(instance, state, trees, objective, 1e-3)
    with pytest.raises(ValueError, match="a branch has none"):
        train_step(instance, state, [Tree(trunk, (Branch(a, 1.0),))], objective, 1e-3, reference=reference)
    _, metrics = train_step(instance, state, trees, objective, 1e-3, updates=2, reference=reference)
    assert kl > 1e-3
    assert (metrics["kl"], metrics["loss"]) == pytest.approx((kl, 0.5 * kl - 1.5), rel=1e-3)
    assert metrics["updates"] == 2


def test_cispo_keeps_the_gradient_of_a_token_that_clip_drops():
    """The ratios are 2 and 1/2."""
    for name, expected in (("clip", [0, 0]), ("cispo", [-1.2, 0.5])):
        config = LossConfig(clip_range=(0.2, 0.2), function=LOSSES[name])
        np.testing.assert_allclose(by_hand(config, [0.4, 0.1], [1.0, -1], [0.2, 0.2])[1], expected, rtol=1e-6)


def test_only_a_loss_that_reads_the_sequences_ratio_pays_for_it():
    assert {name: inspect_loss(loss).uses_sequences for name, loss in LOSSES.items()} == {
        "clip": False,
        "gspo": True,
        "cispo": False,
    }
    assert inspect_loss(lambda tokens, settings: tokens.sequence_log_ratio).uses_sequences


def test_a_loss_that_sums_over_its_tokens_is_refused():
    with pytest.raises(UserError, match="for each token"):
        inspect_loss(lambda tokens, settings: -(tokens.weights * tokens.logprobs).sum())


def test_a_loss_that_takes_a_mean_of_its_tokens_is_refused():
    def loss(bonus):
        return LossConfig(1, (0.2, 0.2), function=lambda t, s: LOSSES["gspo"](t, s)[0] - 0.001 * bonus(t))

    require_tokens_apart(loss(lambda tokens: tokens.scales * tokens.entropies))
    for mean in (lambda tokens: tokens.entropies.mean(), lambda tokens: tokens.entropies.mean(-1, keepdims=True)):
        with pytest.raises(UserError, match="mixes tokens"):
            require_tokens_apart(loss(mean))


def test_tied_groups_train_only_under_a_loss_with_a_term_for_them():
    assert not any(LossConfig(function=function).trains_ties for function in LOSSES.values())
    assert LossConfig(kl=0.1).trains_ties
    assert LossConfig(function=lambda tokens, settings: -tokens.scales * tokens.entropies).trains_ties


def test_the_config_lists_the_built_in_losses():
    assert KEYS["rl.loss"].bound.text.startswith(f"one of {', '.join(LOSSES)}, ")
