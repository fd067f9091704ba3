import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cegrpo.config.keys import defaults
from cegrpo.runtime import multihost
from cegrpo.runtime.errors import UserError
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages.loop import Batches, Loop
from cegrpo.training.checkpoints import Checkpoints
from cegrpo.training.optimizer import TrainState
from commands import saved_arrays
from flaxvlm.params import shardings
from flaxvlm.sharding import make_mesh


def plan(**settings):
    config = defaults().sft
    config.update(batch_size=3, learning_rate=1.0, **settings)
    return Batches.of(range(9), config, seed=0)


def count_up(folder, schedule, rewards, crash_after=None, sigterm_in=None, budget=np.inf):
    """A stage whose one weight is the number of steps taken. Returns the steps that this call took."""
    state, taken = TrainState({"w": jnp.zeros(())}, optax.ScaleByAdamState(jnp.zeros(()), {}, {})), []

    def validate(policy):
        multihost.stop_if_asked()
        return {"reward": rewards[int(policy["w"])]}

    with Loop(folder, "sft", schedule, rewards and validate, budget=budget) as loop:
        state = loop.resume(state)
        for step in loop:
            multihost.stop_if_asked()
            if step == sigterm_in:
                signal.raise_signal(signal.SIGTERM)
            state = state._replace(policy={"w": state.policy["w"] + 1})
            loop.record(step, state, {"loss": float(state.policy["w"]), "tokens/generated": 10})
            taken.append(step)
            if step == crash_after:
                break
    return taken


def best(folder):
    with Checkpoints(folder.checkpoints("sft", "best"), read_only=True) as checkpoints:
        return checkpoints.restore({"w": jnp.zeros(())})["w"]


def test_each_epoch_has_every_row_in_a_new_order():
    schedule = plan(epochs=2)
    first, second = (
        [row for step in steps for row in schedule.local_batch(step).values()] for steps in ((1, 2, 3), (4, 5, 6))
    )
    assert schedule.steps == 6
    assert sorted(first) == sorted(second) == list(range(9))
    assert first != second


def test_the_rate_warms_up_and_then_follows_a_cosine():
    rates = [plan(steps=6, warmup=1 / 3).learning_rate(step) for step in range(1, 7)]
    np.testing.assert_allclose(rates, [0.5, 1, 1, 0.8536, 0.5, 0.1464], atol=1e-4)
    assert plan(steps=6, warmup=0, schedule="constant").learning_rate(6) == 1


def test_a_resumed_stage_logs_each_step_once_and_keeps_the_best_weights(tmp_path):
    folder, schedule = Workdir(tmp_path), plan(steps=8, save_every=3, validate_every=2)
    rewards = {2: 0.1, 4: 0.9, 6: 0.5, 8: 0.7}
    assert count_up(folder, schedule, rewards, crash_after=5) == [1, 2, 3, 4, 5]
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "sft", "st')
    assert count_up(folder, schedule, rewards) == [4, 5, 6, 7, 8]
    assert count_up(folder, schedule, rewards) == []
    assert [(row["step"], row["loss"]) for row in folder.metrics()] == [(step, step) for step in range(1, 9)]
    assert best(folder) == 4


def test_a_stage_whose_rows_have_shrunk_does_not_end_without_a_step(tmp_path):
    folder = Workdir(tmp_path)
    count_up(folder, plan(epochs=3, save_every=1), None, crash_after=4)
    with pytest.raises(UserError, match="is at step 4, but its rows now give only 3"):
        count_up(folder, plan(epochs=1), None)


def test_a_failed_validation_loses_no_step(tmp_path):
    folder, schedule = Workdir(tmp_path), plan(steps=4, validate_every=2)
    with pytest.raises(KeyError):
        count_up(folder, schedule, {4: 0.0})
    assert count_up(folder, schedule, {2: 0.9, 4: 0.0}) == [3, 4]
    assert [(row["step"], row.get("validation/reward")) for row in folder.metrics()] == [
        (1, None),
        (2, 0.9),
        (3, None),
        (4, 0),
    ]
    assert best(folder) == 2


@pytest.mark.parametrize(("during", "remaining"), [(3, [4, 5, 6]), (4, [5, 6]), (6, [])])
def test_sigterm_saves_the_last_step_and_a_validation_that_it_cut_short_is_made_up(tmp_path, during, remaining):
    folder, schedule = Workdir(tmp_path), plan(steps=6, save_every=100, validate_every=2)
    rewards = {2: 0.1, 4: 0.9, 6: 0.5}
    with pytest.raises(multihost.Stopped), multihost.stoppable():
        count_up(folder, schedule, rewards, sigterm_in=during)
    assert count_up(folder, schedule, rewards) == remaining
    expected = [(step, step, rewards.get(step)) for step in range(1, 7)]
    assert [(row["step"], row["loss"], row.get("validation/reward")) for row in folder.metrics()] == expected
    assert best(folder) == 4


@pytest.mark.parametrize(("during", "remaining"), [(3, [4, 5]), (4, [5]), (5, [])])
def test_the_step_that_reaches_the_budget_is_the_last_however_the_stage_was_stopped(tmp_path, during, remaining):
    folder, schedule = Workdir(tmp_path), plan(steps=99, save_every=100, validate_every=2)
    rewards = {2: 0.1, 4: 0.2, 5: 0.9, 6: 0.0}
    with pytest.raises(multihost.Stopped), multihost.stoppable():
        count_up(folder, schedule, rewards, sigterm_in=during, budget=45)
    assert count_up(folder, schedule, rewards, budget=45) == remaining
    assert count_up(folder, schedule, rewards, budget=45) == []
    assert best(folder) == 5
    assert count_up(folder, schedule, rewards, budget=60) == [6]


def test_steps_that_end_before_the_budget_are_warned_of(tmp_path, caplog):
    assert count_up(Workdir(tmp_path), plan(steps=2), None, budget=45) == [1, 2]
    assert "25 tokens of its budget left" in caplog.text


def test_only_the_chosen_steps_are_profiled(tmp_path):
    count_up(Workdir(tmp_path), plan(steps=3, profile_steps=(2,)), None)
    (trace,) = tmp_path.glob("tensorboard/sft/plugins/profile/*/*.xplane.pb")
    assert trace.parent.name == "step_000002"


def test_spare_rows_differ_by_step_and_turn_and_repeat_on_resuming():
    draws = [list(plan().extra(*when, 6).values()) for when in [(1, 1), (1, 2), (2, 1), (1, 1)]]
    assert len({*map(tuple, draws)}) == 3
    assert draws[0] == draws[3]
    assert len(set(draws[0])) == 6


def test_without_validation_the_last_weights_are_the_best(tmp_path):
    folder = Workdir(tmp_path)
    count_up(folder, plan(steps=3), None)
    assert best(folder) == 3


def test_a_non_finite_metric_stays_valid_json(tmp_path):
    with Workdir(tmp_path).metrics_log("rl", after=0) as log:
        log(1, {"loss": np.nan})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"stage": "rl", "step": 1, "loss": null}\n'


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "format.json").write_text('{"format": 2}')
    with pytest.raises(ValueError, match="format 2"):
        Workdir(tmp_path)


def test_checkpoint_format_1_keeps_its_names_and_restores_onto_another_mesh(world, tmp_path):
    def state_of(policy):
        policy = jax.tree.map(jnp.copy, policy)
        return TrainState(policy, optax.ScaleByAdamState(jnp.int32(3), *jax.tree.map(jnp.copy, (policy, policy))))

    workdir = Workdir(tmp_path)
    with Loop(workdir, "sft", plan(steps=1), None) as loop:
        loop.record(1, state_of(world.policy), {})
    with Loop(workdir, "sft", plan(steps=1), None) as loop:
        zeros = jax.tree.map(jnp.zeros_like, world.policy)
        restored = loop.resume(state_of(jax.device_put(zeros, shardings(zeros, make_mesh(1, 2, 2)))))
    jax.tree.map(np.testing.assert_array_equal, restored, state_of(world.policy))
    assert not restored.policy.decoder.embed_tokens.weight[...].is_fully_replicated
    names = set(saved_arrays(tmp_path, "sft"))
    assert {"adam-count", "adam-mu-connector-merger-norm-bias", "policy-decoder-layers-mlp-up_proj-weight"} < names


def test_non_finite_steps_stop_the_stage_and_leave_its_last_good_checkpoint(tmp_path):
    folder = Workdir(tmp_path)
    with pytest.raises(UserError, match="step 5"), Loop(folder, "sft", plan(steps=9, save_every=1), None) as loop:
        for step in loop:
            state = TrainState({"w": jnp.float32(step)}, {})
            loop.record(step, state, {"updates": int(step <= 2), "non_finite": int(step > 2)})
    assert saved_arrays(tmp_path, "sft") == {"policy-w": 2}
    assert [row["non_finite"] for row in folder.metrics()] == [0, 0, 1, 1, 1]


def test_weights_that_were_best_on_other_validation_rows_do_not_stay_so(tmp_path):
    folder, rewards = Workdir(tmp_path), {1: 0.9, 2: 0.1}
    for steps, basis in ((1, "old"), (2, "new")):
        with Loop(folder, "sft", plan(steps=steps), lambda p: {"reward": rewards[int(p["w"])]}, basis=basis) as loop:
            loop.record(steps, TrainState({"w": jnp.float32(steps)}, {}), {})
    assert best(folder) == 2
