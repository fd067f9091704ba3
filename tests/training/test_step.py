"""The packed, sharded, accumulated step against the formula on separate sequences."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import plain
from cegrpo.credit.advantages import advantages_of
from cegrpo.credit.weights import weigh
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.logits import SamplingParams
from cegrpo.sampling.sampler import Sampler
from cegrpo.stages.update import train_step
from cegrpo.training.losses import LossConfig
from cegrpo.training.optimizer import AdamW, Optimizer
from cegrpo.training.packing import BatchShape, pack
from cegrpo.training.step import Trainer, _for_compute, accumulate
from cegrpo.types import Branch, Completion, Group, Prompt, Request, Tree
from flaxvlm.params import cast, shardings
from flaxvlm.sharding import make_mesh

RL = LossConfig(temperature=0.7, clip_range=(0.2, 0.28))
REWARDS = [[1.3, 0.3, -1, 0.3], [0.3, 0.3, 0.3, 0.3], [1.3, 1.3, 1.3, 0.2], [0.0, 1.0, 0.5, 0.5]]
SHAPE = BatchShape(rows=2, length=192, image_tokens=32)


@pytest.fixture(scope="module")
def groups(world):
    """Ordinary and prefix groups, of uneven lengths. One ties, and one has branches with no advantage."""
    rng = np.random.default_rng(0)
    trunks = [*world.trunks, world.trunks[0].extend(rng.integers(0, 256, 11, np.int32))]
    lengths = [(1, 30, 7, 19), (5, 5, 9, 2), (25, 3, 14, 8), (12, 22, 4, 6)]
    completions = [
        [Completion(trunk, rng.integers(0, 256, n, np.int32), np.zeros(n), None, False) for n in own]
        for trunk, own in zip(trunks, lengths, strict=True)
    ]
    return [
        Group(Prompt(None), own, [], [], rewards).with_advantages(advantages_of(rewards))
        for own, rewards in zip(completions, REWARDS, strict=True)
    ]


@jax.jit
@jax.value_and_grad
def sequence_term(policy, old_policy, row, generated, advantage, allowed):
    """The sum over one response's tokens of min(rho * A, clip(rho) * A)."""
    new, old = (
        plain.distributions(weights, row, allowed, 0.7)[jnp.arange(plain.LENGTH), jnp.roll(row.ids[0], -1)]
        for weights in (policy, old_policy)
    )
    ratio = jnp.exp(new - old)
    return jnp.where(generated, jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.28) * advantage), 0).sum()


def formula(world, groups, policy):
    """-J and its gradient, from G separate sequences in each group."""
    total = None
    for group in groups:
        rewards, tokens = np.array(group.rewards), sum(len(c.ids) for c in group.completions)
        for completion, advantage in zip(
            group.completions, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True
        ):
            place = np.arange(plain.LENGTH) - len(completion.trunk) + 1
            row, generated = (
                plain.sequence(completion.trunk, completion.ids),
                (place >= 0) & (place < len(completion.ids)),
            )
            term = jax.device_get(sequence_term(policy, world.policy, row, generated, advantage, world.allowed))
            term = jax.tree.map(lambda x, tokens=tokens: -x / tokens / len(groups), term)
            total = term if total is None else jax.tree.map(np.add, total, term)
    return total


@pytest.fixture(scope="module")
def expected(world, groups):
    return formula(world, groups, world.policy)


def trainer(world, mesh=None, shape=SHAPE, **options):
    return Trainer(mesh or plain.one_device(), [shape], world.allowed, **options)


def gradients(instance, policy, trees, objective=RL, old=None):
    policy = jax.device_put(policy, shardings(policy, instance.mesh))
    summed, totals, logprobs = instance.gradients(policy, list(pack(trees, instance.shapes)), objective, old)
    return types.SimpleNamespace(gradients=summed, **totals._asdict()), logprobs


def assert_close(sums, expected):
    np.testing.assert_allclose(sums.loss, expected[0], atol=1e-6)
    for (path, got), want in zip(jax.tree.leaves_with_path(sums.gradients), jax.tree.leaves(expected[1]), strict=True):
        assert np.abs(want).max() > 0, path
        np.testing.assert_allclose(got, want, atol=1e-4 * np.abs(want).max(), err_msg=str(path))


def fresh(instance, world, dtype=jnp.float32):
    policy = jax.tree.map(jnp.copy, cast(world.policy, dtype))
    return instance.start(jax.device_put(policy, shardings(policy, instance.mesh)))


@pytest.mark.parametrize(
    ("mesh", "shape", "micro_batches"),
    [
        ((1, 1, 1), SHAPE, 1),
        ((1, 1, 1), BatchShape(1, 80, 16), 5),  # Trees are split, and their trunks repeated.
        ((1, 2, 2), SHAPE, 1),
        pytest.param((2, 2, 1), BatchShape(4, 80, 16), 2, marks=pytest.mark.slow),
    ],
)
def test_packed_trees_give_the_formulas_loss_and_gradient(world, groups, expected, mesh, shape, micro_batches):
    instance = trainer(world, make_mesh(*mesh, jax.devices()[: np.prod(mesh)]), shape)
    trees = weigh(groups)
    sums, logprobs = gradients(instance, world.policy, trees)
    assert (len(trees), len(logprobs)) == (3, micro_batches)
    assert_close(sums, expected)


def test_sft_is_the_weighted_likelihood_and_needs_no_program_of_its_own(world, groups):
    instance, completion = trainer(world), groups[0].completions[1]
    trees, row = (
        [Tree(completion.trunk, (Branch(completion.ids, 0.5),))],
        plain.sequence(completion.trunk, completion.ids),
    )
    places = len(completion.trunk) - 1 + np.arange(len(completion.ids))
    loss = lambda policy: -0.5 * plain.distributions(policy, row, world.allowed, 1.0)[places, completion.ids].sum()  # noqa: E731
    gradients(instance, world.policy, trees)
    programs = accumulate._cache_size()
    sums, _ = gradients(instance, world.policy, trees, LossConfig())
    assert accumulate._cache_size() == programs
    value, gradient = jax.jit(jax.value_and_grad(loss))(world.policy)
    np.testing.assert_allclose(sums.likelihood_loss, value, rtol=1e-5)
    assert_close(sums, (sums.loss, gradient))


def test_keeping_tied_groups_changes_nothing(world, groups, expected):
    tied = Tree(groups[1].completions[0].trunk, tuple(Branch(c.ids, 0.0) for c in groups[1].completions))
    assert_close(gradients(trainer(world), world.policy, [tied, *weigh(groups)])[0], expected)


@pytest.mark.slow
def test_chunked_logprobs_without_remat_change_nothing(world, groups, expected, monkeypatch):
    monkeypatch.setattr("cegrpo.training.logprobs.LOGITS_PER_ROW", 32 * len(world.allowed))
    assert_close(gradients(trainer(world, remat=False), world.policy, weigh(groups))[0], expected)


def test_the_clip_follows_the_formula_once_the_policy_has_moved(world, groups):
    instance, trees = trainer(world), weigh(groups)
    first, old = gradients(instance, world.policy, trees)
    moved = jax.tree.map(lambda array: array * 1.1, world.policy)
    second, _ = gradients(instance, moved, trees, old=old)
    assert first.own["clipped"] == 0 < second.own["clipped"] < second.tokens
    assert_close(second, formula(world, groups, moved))


@pytest.mark.parametrize("shape", [SHAPE, BatchShape(1, 80, 16)])
def test_a_deep_tree_equals_its_paths(world, shape):
    a, b, c, d, e = np.split(np.random.default_rng(1).integers(0, 256, 60, np.int32), [6, 14, 30, 48])
    trunk, instance = world.trunks[0], trainer(world, shape=shape)
    fork = Branch(b, -2.0, branches=(Branch(c, 0.5), Branch(d, 3.0)))
    deep = Tree(trunk, (Branch(a, 1.0, branches=(fork, Branch(e, 1.5))),))
    paths = [((), a, 1.0), (a, b, -2.0), ((*a, *b), c, 0.5), ((*a, *b), d, 3.0), (a, e, 1.5)]
    flat = [Tree(trunk.extend(np.array(before, np.int32)), (Branch(ids, weight),)) for before, ids, weight in paths]
    (got, _), (want, _) = (gradients(instance, world.policy, trees) for trees in ([deep], flat))
    assert got.tokens == 60
    assert_close(got, (want.loss, want.gradients))


@pytest.mark.slow
def test_sampled_logprobs_equal_the_trainers_and_the_gap_is_measured(world):
    trunks = [*world.trunks, world.trunks[1].extend(np.arange(9, dtype=np.int32))]
    sampler = Sampler(
        world.policy, world.tokenizer, SamplerConfig(120, 40, slots=4, chunk=3, prefill_tokens=128), jnp.float32
    )
    sampled = sampler.sample(
        [Request(trunk, 2, (1,)) for trunk in trunks], SamplingParams(40, 0.7, top_k=20, top_p=0.8)
    )
    for shift in (0, 0.25):
        trees = [Tree(group[0].trunk, tuple(Branch(c.ids, 1, c.logprobs + shift) for c in group)) for group in sampled]
        sums, _ = gradients(trainer(world), world.policy, trees)
        assert sums.gap_max == pytest.approx(shift, abs=1e-4)


@pytest.mark.parametrize("junk", [200, -200, -np.inf, np.nan])
def test_junk_in_masked_places_leaves_the_gradient_alone(world, groups, expected, junk):
    instance, trees = trainer(world), weigh(groups)
    (batch,), (old,) = pack(trees, instance.shapes), gradients(instance, world.policy, trees)[1]
    old = jax.device_put(np.where(batch.weights != 0, old, junk).astype(np.float32), old.sharding)
    assert_close(gradients(instance, world.policy, trees, old=[old])[0], expected)


def test_the_update_is_clipped_adamw(world, groups):
    settings = Optimizer(AdamW(b1=0.8, b2=0.9, epsilon=1e-4, weight_decay=0.1), max_grad_norm=0.05)
    instance, trees = trainer(world, optimizer=settings), weigh(groups)
    weights, structure = jax.tree.flatten(world.policy)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(world.policy)]
    decays = ["norm" not in path and "bias" not in path for path in paths]
    reference = optax.chain(
        optax.clip_by_global_norm(0.05), optax.adamw(1e-3, 0.8, 0.9, 1e-4, weight_decay=0.1, mask=decays)
    )
    state, reference_state = fresh(instance, world), reference.init(weights)
    for _ in range(2):
        sums, _ = gradients(instance, jax.tree.unflatten(structure, weights), trees)
        updates, reference_state = jax.jit(reference.update)(jax.tree.leaves(sums.gradients), reference_state, weights)
        weights = jax.jit(optax.apply_updates)(weights, updates)
        state, metrics = train_step(instance, state, trees, RL, 1e-3)
        assert metrics["grad_norm"] > 0.05
    for got, want in zip(jax.tree.leaves(state.policy), weights, strict=True):
        np.testing.assert_allclose(got, want, atol=2e-6)


@pytest.mark.slow
def test_an_all_tied_batch_and_a_non_finite_one_take_no_step(world, groups):
    instance, trees = trainer(world), weigh(groups)
    state, metrics = train_step(instance, fresh(instance, world), trees, RL, 1e-3, updates=2)
    assert metrics["updates"] == state.optimizer.count == 2
    before = jax.tree.map(np.array, state)
    poisoned = Tree(trees[0].trunk, (dataclasses.replace(trees[0].branches[0], weight=np.inf),))
    for batch in (weigh(groups[1:2]), [poisoned]):
        state, metrics = train_step(instance, state, batch, RL, 1e-3)
        assert (metrics["updates"], metrics["non_finite"]) == (0, len(batch))
        jax.tree.map(np.testing.assert_array_equal, state, before)


@pytest.mark.slow
def test_bfloat16_training_on_a_mesh_keeps_sharded_float32_state_and_small_steps(world, groups):
    instance = trainer(world, make_mesh(1, 2, 2), dtype=jnp.bfloat16)
    state, _ = train_step(instance, fresh(instance, world, jnp.bfloat16), weigh(groups), RL, 1e-6)
    for array in jax.tree.leaves((state.policy, state.optimizer.mu, state.optimizer.nu)):
        assert array.dtype == jnp.float32
        assert array.size < 1000 or array.addressable_shards[0].data.size == array.size // 4
    start = cast(cast(world.policy, jnp.bfloat16), jnp.float32)
    for got, was in zip(jax.tree.leaves(state.policy), jax.tree.leaves(start), strict=True):
        assert 5e-7 < np.abs(np.asarray(got) - np.asarray(was)).max() < 2e-6


def test_in_bfloat16_a_common_tokens_embedding_gets_its_whole_gradient(world):
    def embedding_gradient(policy):
        embed = lambda policy: _for_compute(policy, jnp.bfloat16).decoder.embed(np.full((1, 2000), 7))  # noqa: E731
        assert embed(policy).dtype == jnp.bfloat16
        return jax.grad(lambda policy: embed(policy).sum())(policy).decoder.embed_tokens.weight[7]

    np.testing.assert_array_equal(jax.jit(embedding_gradient)(world.policy), 2000)  # A bfloat16 sum stops at 256.


def test_packing_takes_the_shape_with_least_padding_and_never_cuts(world, groups):
    trees = weigh(groups)
    (batch,) = pack(trees, [BatchShape(2, 1024, 64), SHAPE, BatchShape(2, 64, 16)])
    assert batch.targets.shape == (2, 192)
    with pytest.raises(ValueError, match="No row holds"):
        list(pack(trees, [BatchShape(2, 64, 16)]))


def test_any_optax_transformation_gets_the_clipped_gradient_and_the_steps_rate(world, groups, expected):
    instance = trainer(world, optimizer=Optimizer(optax.sgd, max_grad_norm=0.05))
    state, metrics = train_step(instance, fresh(instance, world), weigh(groups), RL, 0.5)
    scale = 0.5 * 0.05 / metrics["grad_norm"]
    for got, was, gradient in zip(*map(jax.tree.leaves, (state.policy, world.policy, expected[1])), strict=True):
        np.testing.assert_allclose(got, was - scale * gradient, atol=1e-6)


@pytest.mark.slow
def test_a_users_loss_gets_the_entropies_with_their_gradient_and_its_metrics_are_means(world, groups):
    def bonus(tokens, settings):
        return -tokens.scales * tokens.entropies, {"entropy": tokens.entropies}

    completion, instance = groups[0].completions[1], trainer(world)
    trees, row = (
        [Tree(completion.trunk, (Branch(completion.ids, 1.0, scale=0.5),))],
        plain.sequence(completion.trunk, completion.ids),
    )

    def formula(policy):
        logprobs = plain.distributions(policy, row, world.allowed, 0.7)[len(completion.trunk) - 1 :][
            : len(completion.ids)
        ]
        return 0.5 * (jnp.exp(logprobs) * jnp.where(world.allowed, logprobs, 0)).sum()

    loss = dataclasses.replace(RL, function=bonus)
    value, gradient = jax.jit(jax.value_and_grad(formula))(world.policy)
    sums, _ = gradients(instance, world.policy, trees, loss)
    np.testing.assert_allclose(sums.loss, value, rtol=1e-5)
    assert_close(sums, (sums.loss, gradient))
    _, metrics = train_step(instance, fresh(instance, world), trees, loss, 0.0)
    assert metrics["loss/entropy"] == pytest.approx(-2 * float(value) / len(completion.ids), rel=1e-5)
