"""The path from sampled ids to rewards and back to training targets."""

import dataclasses
import io
import re
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import examples
import flaxvlm
import plain
from cegrpo.credit.interface import MethodSettings
from cegrpo.credit.tree import credit as tree_credit
from cegrpo.credit.weights import weigh
from cegrpo.evaluation.evaluate import evaluate, summarize
from cegrpo.rollout import encoder as prompter_module
from cegrpo.rollout.encoder import PromptEncoder
from cegrpo.rollout.metrics import reward_metrics, step_metrics
from cegrpo.rollout.rollout import Environment, Rollout, _shuffled, numbered, sample_all
from cegrpo.sampling.config import SamplerConfig
from cegrpo.sampling.logits import SamplingParams
from cegrpo.stages import sft
from cegrpo.tasks.rewards import load_reward
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.tasks.scorer import Scorer
from cegrpo.tasks.task import Task
from cegrpo.training.packing import BatchShape, pack
from cegrpo.types import Completion, Group, Problem, Prompt, Skipped


def picture(width, height, shade=0):
    file = io.BytesIO()
    Image.new("L", (width, height), shade).save(file, "PNG")
    return file.getvalue()


PROBLEM = Problem("p", picture(160, 64), "Find x.", examples.ANSWER, trace=examples.TRACE, metadata={"bonus": 2})
TWICE = numbered({0: Prompt(PROBLEM), 1: Prompt(PROBLEM)})


def prompter(world, processor=None, **limits):
    return PromptEncoder(processor or world.processor, world.model.tower, plain.one_device(), jnp.float32, "", **limits)


@pytest.fixture(scope="module")
def env(world):
    sizes = SamplerConfig(120, 40, slots=4, pages=64, chunk=3, prefill_tokens=128)
    with Sandbox(workers=1, require_isolation=False) as sandbox:
        yield Environment(prompter(world), Scorer(sandbox), sizes, jnp.float32)


def groups_when_forked(env, trace, answer):
    """Of a trace with no prefix, and then with a prefix up to each of its events."""
    ids, problem = env.tokenizer.encode_response(trace), dataclasses.replace(PROBLEM, answer=answer)
    cuts = [0, *(span.start for span in env.events(ids))]

    def go_on_as_the_trace_does(requests, params, progress, on_end):
        completions = [Completion(r.trunk, ids[-r.max_new_tokens :], None, np.zeros(1), False) for r in requests]
        for request, completion in zip(requests, completions, strict=True):
            on_end(request, 0, completion)
        return [[completion] for completion in completions]

    with mock.patch("cegrpo.rollout.rollout.Sampler") as sampler:
        sampler.return_value.part_size = 4
        sampler.return_value.sample = go_on_as_the_trace_does
        groups = Rollout(env, None, SamplingParams(len(ids)))(
            numbered({at: Prompt(problem, tuple(ids[:at])) for at in cuts}), 1
        )
    assert all(group.responses == [trace] for group in groups)
    return groups


def rewards_when_forked(env, trace, answer):
    return [group.rewards[0] for group in groups_when_forked(env, trace, answer)]


def test_a_trace_forked_at_any_event_earns_its_whole_reward(env):
    assert rewards_when_forked(env, examples.TRACE, examples.ANSWER) == [1.3] * 6


@pytest.mark.parametrize("between", ["\n", ""])
def test_so_does_the_methods_example_under_qwens_tokenizer(world, env, shared_data, between):
    """Without the newlines, a token holds the end of one event and the start of the next."""
    example = re.search(r"<perception>.*?</answer>", (shared_data.parent / "method.md").read_text("utf-8"), re.S)[0]
    example = re.sub(r"(?<=>)\n(?=<think|<action)", between, example)
    qwen = dataclasses.replace(env, encoder=prompter(world, flaxvlm.load_processor(shared_data / "qwen3vl/2B")))
    assert rewards_when_forked(qwen, example, r"3\sqrt{17}") == [1.3] * 5


def test_a_prefix_follows_the_prompt_as_it_is_and_counts_towards_the_limit(world, env):
    rollout = Rollout(env, world.policy, SamplingParams(40))
    (whole,) = rollout([Prompt(PROBLEM)], 1)[0].completions
    (rest,) = rollout([Prompt(PROBLEM, tuple(whole.ids[:12]))], 1)[0].completions
    assert rest.trunk.ids.tolist() == [*whole.trunk.ids, *whole.ids[:12]]
    assert rest.ids.tolist() == whole.ids[12:].tolist()
    assert rest.truncated


def test_one_problem_twice_in_a_batch_makes_two_unlike_groups(world, env):
    first, second = Rollout(env, world.policy, SamplingParams(40, 0.7), seed=(0, 1))(TWICE, 2)
    assert len({tuple(completion.ids) for completion in first.completions + second.completions}) == 4


def test_tree_credit_forks_from_the_cache_and_trains_each_prompt_as_one_tree(world, env):
    by_length = Scorer(None, task=Task(reward=lambda response, problem: len(response)))
    rollout = Rollout(dataclasses.replace(env, scorer=by_length), world.policy, SamplingParams(40, 0.7), seed=(0, 1))
    with mock.patch.object(Task, "openings", return_value=[9, 20]):  # Random weights write no events.
        groups = tree_credit(rollout, TWICE, MethodSettings(group_size=2, fork_samples=2))
    assert [len(group.prompt.prefix) for group in groups] == [0, 9, 9] * 2
    prompt = groups[0].completions[0].trunk
    assert rollout.sampler.scheduler.prefilled_tokens == 2 * (len(prompt) - 1)
    assert [len(tree.trunk) for tree in weigh(groups, "tree", 40)] == [len(prompt)] * 2


def test_shuffled_rewards_leave_no_fork_its_own_mean():
    paths = [(0, 0, 5), (0, 1, 5), (1, 0, 5)]
    forks = [Group(Prompt(PROBLEM, path=path), [], [], [], [reward] * 8) for reward, path in enumerate(paths)]
    first, second, of_another_prompt = (fork.rewards for fork in _shuffled(forks, np.random.default_rng(0)))
    assert ({*first}, {*second}, sum(first + second), of_another_prompt) == ({0, 1}, {0, 1}, 8, [2] * 8)


def test_a_steps_accuracy_leaves_out_prompts_with_a_prefix(env):
    whole, forked, *_ = groups_when_forked(env, examples.TRACE, examples.ANSWER)
    wrong = dataclasses.replace(forked, scores=[dataclasses.replace(forked.scores[0], accurate=False)])
    rollout = mock.Mock(history=[[whole, wrong]], seconds={"sample": 1})
    rollout.sampler.scheduler.configure_mock(tokens=1, branch_passes=1)
    metrics = step_metrics(rollout, [], 2)
    assert (metrics["accuracy"], metrics["reward/correct"]) == (1, 0.5)


def test_online_forks_need_no_prefill_and_give_the_tokens_of_a_cold_cache(world, env):
    def forked(keep):
        rollout = Rollout(env, world.policy, SamplingParams(40, 0.7), seed=(0, 1))
        groups = rollout(TWICE, 2, keep)
        starts = [g.fork(b, len(g.completions[b].ids) * (b + 1) // 3) for g in groups for b in range(2)]
        starts = starts if keep else [dataclasses.replace(start, parent=None) for start in starts]
        before = rollout.sampler.scheduler.prefilled_tokens
        forks = rollout(starts, 2)
        assert (rollout.sampler.scheduler.prefilled_tokens == before) == keep
        assert [group.responses for group in rollout(starts, 2)] != [group.responses for group in forks]
        return [completion for group in forks for completion in group.completions]

    for live, cold in zip(forked(keep=True), forked(keep=False), strict=True):
        assert (live.trunk.ids.tolist(), live.ids.tolist()) == (cold.trunk.ids.tolist(), cold.ids.tolist())
        np.testing.assert_allclose(live.logprobs, cold.logprobs, atol=1e-4)


def test_a_prompt_read_ahead_is_the_same_and_so_is_the_reason_to_skip_one(world):
    problems = [PROBLEM, dataclasses.replace(PROBLEM, image=b"no image")]
    (trunk, skipped), ahead = prompter(world).encode(problems), prompter(world)
    ahead.prefetch(problems)
    ahead._prompt = None  # From here on, only what was read ahead can serve.
    early, early_skipped = ahead.encode(problems)
    np.testing.assert_array_equal(early.features, trunk.features)
    assert (early.ids.tolist(), early_skipped) == (trunk.ids.tolist(), skipped)


def test_a_survey_gives_the_same_responses_and_keeps_no_features(world, env):
    settings = (SamplingParams(40, 0.7), (0, 1))
    surveyed = sample_all(env, world.policy, TWICE, 2, *settings)
    scored = Rollout(env, world.policy, *settings)(TWICE, 2)
    assert [group.responses for group in surveyed] == [group.responses for group in scored]
    assert surveyed[0].completions[0].trunk.features.nbytes == 0 < scored[0].completions[0].trunk.features.nbytes


def test_sft_trains_on_exactly_the_trace_and_the_end_token(world, env):
    problems = [PROBLEM, dataclasses.replace(PROBLEM, trace="ab"), dataclasses.replace(PROBLEM, trace="x" * 1024)]
    fitting, unfit = sft.examples_of(env.encoder, problems, max_length=1024)
    trees = sft.trees_of(fitting, count=2)
    assert [row.reason for row in unfit] == ["too long for train.row_lengths, which ends at 1024"]
    assert [tree.branches[0].weight * len(tree.branches[0].ids) for tree in trees] == pytest.approx([0.5, 0.5])
    (batch,) = pack(trees[:1], [BatchShape(1, 1024, 16)])
    targets = batch.targets[batch.weights != 0]
    assert world.tokenizer.decode(targets) == examples.TRACE
    assert targets[-1] == world.tokenizer.stop_ids[0]


def test_a_prompt_over_the_limit_is_never_cut_and_still_counts_in_evaluation(world, env):
    (trunk,) = env.encoder.encode([PROBLEM])
    limited = prompter(world, max_tokens=len(trunk))
    longer = dataclasses.replace(PROBLEM, id="longer", question=PROBLEM.question + "!")
    fits, over = limited.encode([PROBLEM, longer])
    assert len(fits) == len(trunk)
    assert isinstance(over, Skipped)
    assert "prompt.max_tokens" in over.reason
    outcomes, unfit = evaluate(dataclasses.replace(env, encoder=limited), world.policy, [PROBLEM, longer], 40)
    result = summarize(outcomes)
    assert unfit == [over]
    assert (result["problems"], result["unusable"], result["truncated"]) == (2, 1, 0.5)


def test_remembered_trunks_equal_fresh_ones_and_stay_within_their_budget(world, monkeypatch):
    problems = [dataclasses.replace(PROBLEM, image=picture(160, 64, shade)) for shade in range(0, 250, 50)]
    fresh = [prompter(world).encode([problem])[0].features for problem in problems]
    monkeypatch.setattr(prompter_module, "CACHE_BYTES", 3 * fresh[0].nbytes)
    remembering = prompter(world)
    for _ in range(2):
        np.testing.assert_allclose([trunk.features for trunk in remembering.encode(problems)], fresh, atol=1e-5)
    assert len(remembering._cache) == 2


def test_a_users_reward_gets_the_whole_response_the_problem_and_the_score(env, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "def good(response, problem, score):\n"
        "    return {'total': score.total * problem.metadata['bonus'] + response.count('PLAN'), 'plans': 1}\n"
        "def bad(response, problem, score): return float('nan')\n"
    )
    good, bad = (
        dataclasses.replace(env, scorer=dataclasses.replace(env.scorer, reward_function=load_reward(f"{file}:{name}")))
        for name in ("good", "bad")
    )
    assert rewards_when_forked(good, examples.TRACE, examples.ANSWER) == [3.6] * 6
    assert reward_metrics(groups_when_forked(good, examples.TRACE, examples.ANSWER))["reward/plans"] == 1
    with pytest.raises(ValueError, match="gave nan for problem p"):
        rewards_when_forked(bad, examples.TRACE, examples.ANSWER)
