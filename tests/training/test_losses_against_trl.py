"""The built-in losses against TRL's, in a batch's second update. TRL sees separate sequences, and we packed trees."""

import collections
import importlib.util
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import plain
from cegrpo.credit.advantages import advantages_of
from cegrpo.credit.weights import weigh
from cegrpo.training.losses import LOSSES, LossConfig
from cegrpo.training.packing import BatchShape, pack
from cegrpo.training.step import Trainer
from cegrpo.types import Completion, Group, Prompt
from flaxvlm.params import shardings
from flaxvlm.sharding import make_mesh

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs trl and torch")]
LOW, HIGH, TEMPERATURE = 0.03, 0.04, 0.7
# TRL's loss_type, importance_sampling_level and epsilon_high, which for CISPO is the cap itself.
THEIRS = {"clip": ("dapo", "token", HIGH), "gspo": ("dapo", "sequence", HIGH), "cispo": ("cispo", "token", 1 + HIGH)}


@pytest.fixture(scope="module")
def groups(world):
    """One group ties. Another forks amid a response, which then lies in two links, and in a short row in two rows."""
    rng = np.random.default_rng(0)

    def group(prompt, trunk, lengths, rewards):
        completions = [
            Completion(trunk, rng.integers(0, 256, n, np.int32), np.zeros(n), np.zeros(n), False) for n in lengths
        ]
        return Group(prompt, completions, [], [], rewards).with_advantages(advantages_of(rewards))

    first = group(Prompt(None, path=(0,)), world.trunks[0], (1, 30, 7, 19), [1.3, 0.3, -1, 0.2])
    tied = group(Prompt(None, path=(1,)), world.trunks[1], (5, 9), [0.3, 0.3])
    last = group(Prompt(None, path=(2,)), world.trunks[2], (25, 3, 14), [0.0, 1.0, 0.4])
    fork = group(first.fork(1, 11), first.completions[1].fork(11).trunk, (12, 19, 4), [1.0, 0.0, 0.2])
    return [first, tied, last, fork]


@jax.jit
def separately(policy, rows, allowed):
    """The log-probability of the token after each place."""

    def along(row):
        distributions = plain.distributions(policy, row, allowed, TEMPERATURE)
        return distributions[jnp.arange(plain.LENGTH), jnp.roll(row.ids[0], -1)]

    return jax.vmap(along)(rows)


@jax.jit
def pulled_back(policy, rows, allowed, slopes):
    return jax.vjp(lambda policy: separately(policy, rows, allowed), policy)[1](slopes)[0]


def in_trl(name, logprobs, old, mask, advantages):
    """Its loss, and that loss's slope in each log-probability."""
    import torch
    from trl import GRPOTrainer

    logprobs, mask = torch.tensor(np.asarray(logprobs), requires_grad=True), torch.tensor(mask).long()
    same = lambda value, **_: value  # noqa: E731
    trainer = types.SimpleNamespace(
        **dict(zip(("loss_type", "importance_sampling_level", "epsilon_high"), THEIRS[name], strict=True)),
        epsilon_low=LOW,
        beta=0.0,
        top_entropy_quantile=1.0,
        off_policy_mask_threshold=None,
        use_vllm=False,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        current_gradient_accumulation_steps=1,
        args=types.SimpleNamespace(delta=None, steps_per_generation=1),
        model=types.SimpleNamespace(training=True),
        accelerator=types.SimpleNamespace(num_processes=1, gather=same, reduce=same),
        _metrics={"train": collections.defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, torch.zeros_like(logprobs), None),
    )
    inputs = {"prompt_ids": mask[:, :0], "prompt_mask": mask[:, :0], "completion_ids": mask, "completion_mask": mask}
    inputs |= {"advantages": torch.tensor(advantages).float(), "num_items_in_batch": mask.sum().float()}
    loss = GRPOTrainer._compute_loss(trainer, None, inputs | {"old_per_token_logps": torch.tensor(np.asarray(old))})
    loss.backward()
    return loss.item(), logprobs.grad.numpy()


@pytest.mark.parametrize(("mesh", "shape"), [((1, 1, 1), BatchShape(2, 192, 32)), ((1, 2, 1), BatchShape(2, 80, 16))])
@pytest.mark.parametrize("name", LOSSES)
def test_the_gradient_equals_trls(world, groups, name, mesh, shape):
    completions = [completion for group in groups for completion in group.completions]
    rows = jax.tree.map(lambda *arrays: np.stack(arrays), *(plain.sequence(c.trunk, c.ids) for c in completions))
    places = np.arange(plain.LENGTH) - np.array([[len(c.trunk) - 1] for c in completions])
    mask = (places >= 0) & (places < np.array([[len(c.ids)] for c in completions]))
    moved = jax.tree.map(lambda array: array * 1.03, world.policy)
    new, old = (np.where(mask, separately(policy, rows, world.allowed), 0) for policy in (moved, world.policy))
    loss, slopes = in_trl(name, new, old, mask, [value for group in groups for value in group.advantages])
    expected = pulled_back(moved, rows, world.allowed, slopes)

    trainer = Trainer(make_mesh(*mesh, jax.devices()[: np.prod(mesh)]), [shape], world.allowed)
    before, after = (jax.device_put(policy, shardings(policy, trainer.mesh)) for policy in (world.policy, moved))
    batches = pack(weigh(groups, "batch"), trainer.shapes)
    config = LossConfig(TEMPERATURE, (LOW, HIGH), function=LOSSES[name])
    *_, old_logprobs = trainer.gradients(before, batches, config)
    gradients, metrics, _ = trainer.gradients(after, batches, config, old_logprobs)

    assert 0 < metrics.own["clipped"] < metrics.tokens
    assert metrics.loss == pytest.approx(loss, abs=1e-5)
    for got, want in zip(jax.tree.leaves(gradients), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-4 * np.abs(want).max())
