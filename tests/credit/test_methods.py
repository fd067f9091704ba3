"""Each method's advantages and weights, worked by hand on scripted samples."""

import dataclasses

import numpy as np
import pytest

from cegrpo.config.keys import defaults
from cegrpo.credit import gpo, grpo, grpo_ma, methods, online, vineppo, weights
from cegrpo.credit.advantages import centred
from cegrpo.credit.advantages import grpo as standardized
from cegrpo.credit.interface import MethodSettings
from cegrpo.credit.selectors import Selection
from cegrpo.credit.tree import credit as tree_credit
from cegrpo.runtime.errors import UserError
from cegrpo.types import Completion, Group, Problem, Prompt, Span

EVENTS = [Span("reference", 2, 4), Span("think", 4, 7)]  # Of a response of 8 tokens. Any other is invalid.
PAIRS = MethodSettings(group_size=2, fork_samples=2, selection=Selection(explore=0))


def prompts(count):
    return [Prompt(Problem(str(place), None, "q", "1"), path=(place,)) for place in range(count)]


def completion(length, first=0):
    return Completion("trunk", np.arange(first, first + length), -np.ones(length), np.zeros(length), False)


def group(rewards, lengths, settings=PAIRS, prompt=None):
    made = Group(prompt or prompts(1)[0], [*map(completion, lengths)], [], [], rewards)
    return made.with_advantages(settings.advantages(made.rewards))


class Script:
    """A rollout whose calls give these rewards, by place. A response that earns -1 is invalid, and has 3 tokens."""

    def __init__(self, *calls):
        self.calls, self.kept, self.rng = list(calls), [], np.random.default_rng(0)

    def __call__(self, given, branches, keep=False):
        rewards = self.calls.pop(0)
        assert sorted(prompt.path for prompt in given) == sorted(rewards)
        assert all(len(group) == branches for group in rewards.values())
        self.kept.append(keep)
        return [self._group(prompt, rewards[prompt.path]) for prompt in sorted(given, key=lambda prompt: prompt.path)]

    def _group(self, prompt, rewards):
        lengths = [3 if reward == -1 else 8 - len(prompt.prefix) for reward in rewards]
        return Group(prompt, [completion(n, 10 * i) for i, n in enumerate(lengths)], [], [], rewards)

    def events(self, completion):
        return EVENTS if len(completion.ids) == 8 else []

    def openings(self, completion):
        return [5] if len(completion.ids) == 8 else []


def outline(branches):
    """Each link as its length, its weight, and what hangs from it."""
    return [(len(b.ids), pytest.approx(b.weight, rel=1e-4), *outline(b.branches)) for b in branches]


def test_vineppo_credits_each_step_with_the_change_in_value_across_it():
    values = {(0, 0, 0): [1, 0], (0, 0, 2): [0, 1], (0, 0, 4): [1, 0.5]}
    (trained,) = vineppo.credit(script := Script({(0,): [1, -1]}, values), prompts(1), PAIRS)
    assert trained.token_advantages[0].tolist() == [0, 0, 0.25, 0.25, 0.25, 0.25, 0.25, 0.25]
    assert trained.token_advantages[1].tolist() == [-1.5] * 3
    assert script.kept == [True, False]
    (tree,) = weights.weigh([trained])
    assert outline(tree.branches) == [(2, 0, (6, 0.25 / 11)), (3, -1.5 / 11)]


def test_vineppo_blames_only_the_step_where_the_value_fell():
    values = {(0, 0, 0): [1, 1], (0, 0, 2): [1, 1], (0, 0, 4): [0.1 + 0.2, 0.3]}
    (trained,) = vineppo.credit(Script({(0,): [0.3]}, values), prompts(1), MethodSettings(group_size=1, fork_samples=2))
    np.testing.assert_allclose(trained.token_advantages[0], [0, 0, -0.7, -0.7, 0, 0, 0, 0])
    assert outline(weights.weigh([trained])[0].branches) == [(2, 0, (2, -0.7 / 8))]


def test_gpo_trains_new_responses_from_before_the_step_whose_value_changes_most():
    drafts = {(0,): [0], (1,): [-1]}
    values = {(0, 0, 0): [1, 0], (0, 0, 2): [1, 1], (0, 0, 4): [0, 0.5], (1, 0, 0): [1, 1]}  # +0.5, -0.75, -0.25.
    groups = gpo.credit(Script(drafts, values, {(0, 0, 2): [1, 0], (1, 0, 0): [0, 1]}), prompts(2), PAIRS)
    assert [group.prompt.prefix for group in groups] == [(0, 1), ()]
    np.testing.assert_allclose([group.advantages for group in groups], [[1, -1], [-1, 1]], 1e-5)
    first, second = (outline(tree.branches) for tree in weights.weigh(groups))
    assert (first, second) == ([(6, 1 / 24), (6, -1 / 24)], [(8, -1 / 32), (8, 1 / 32)])


def test_grpo_ma_compares_thoughts_by_their_mean_and_answers_with_all_others():
    script = Script({(0,): [0, 1]}, {(0, 0, 7): [1, 1], (0, 1, 7): [1, 0]})
    thoughts, first, second = groups = grpo_ma.credit(script, prompts(1), PAIRS)
    high, low = 3**-0.5, -(3**0.5)
    np.testing.assert_allclose(
        thoughts.token_advantages, [[1] * 7, [-1] * 7], 1e-5
    )  # Not by their own answers' 0 and 1.
    np.testing.assert_allclose([first.advantages, second.advantages], [[high, high], [high, low]], 1e-5)
    (tree,) = weights.weigh(groups)  # Half the weight is on 14 tokens of thought, and half on 4 of answers.
    assert outline(tree.branches) == [
        (7, 1 / 28, (1, high / 8), (1, high / 8)),
        (7, -1 / 28, (1, high / 8), (1, low / 8)),
    ]


def test_grpo_ma_takes_an_invalid_response_whole_at_its_own_reward():
    thoughts, answers = grpo_ma.credit(Script({(0,): [-1, 0]}, {(0, 1, 7): [0, 0]}), prompts(1), PAIRS)
    assert [credit.round(4).tolist() for credit in thoughts.token_advantages] == [[-1] * 3, [1] * 7]
    assert answers.tied


def test_tree_credit_sets_prefixes_against_prefixes_and_endings_against_their_siblings():
    script = Script({(0,): [1, 0, -1]}, {(0, 0, 5): [1, 0], (0, 1, 5): [0, 0]})
    settings = MethodSettings(group_size=3, fork_samples=2, prefix_weight=0.5)
    responses, mixed, tied = groups = tree_credit(script, prompts(1), settings)
    assert script.kept == [True, False]
    # The prefixes are worth 2/3 and 0, and the response with no cut -1. Only a prefix is halved.
    first, second, uncut = responses.token_advantages
    np.testing.assert_allclose([first, second], [[7 / 12] * 5 + [1 / 6] * 3, [1 / 12] * 5 + [0] * 3])
    np.testing.assert_allclose([*uncut, *mixed.advantages], [-4 / 3] * 3 + [1 / 6, -1 / 3])
    assert tied.tied
    (trained,) = weights.weigh(groups, "tree", max_tokens=10)
    assert outline(trained.branches) == [
        (5, 7 / 360, (3, 1 / 180), (3, 1 / 180), (3, -1 / 90)),
        (5, 1 / 360),
        (3, -4 / 90),
    ]


def test_grpo_weighs_only_the_preambles_of_whole_responses():
    given = [*prompts(1), dataclasses.replace(prompts(2)[1], prefix=(7, 7))]
    settings = dataclasses.replace(PAIRS, prefix_weight=0.25)
    whole, pooled = grpo.credit(Script({(0,): [1, -1], (1,): [1, 0]}), given, settings)
    assert [credit.round(4).tolist() for credit in whole.token_advantages] == [[0.25] * 5 + [1] * 3, [-1] * 3]
    assert [credit.round(4).tolist() for credit in pooled.token_advantages] == [[1] * 6, [-1] * 6]


def test_online_forks_give_each_prompt_a_turn_and_hang_in_their_parents_trees():
    script = Script({(0,): [1, 0], (1,): [0, 0]}, {(0, 0, 4): [0, 1], (1, 0, 4): [1, 0]})
    groups = online.credit(script, prompts(2), PAIRS)
    assert [group.prompt.kind for group in groups] == ["ordinary", "ordinary", "prefix", "prefix"]
    mixed, tied = (outline(tree.branches) for tree in weights.weigh(groups))
    assert mixed == [(4, 1 / 64, (4, 1 / 64), (4, -1 / 32), (4, 1 / 32)), (8, -1 / 64)]
    assert tied == [(4, 0, (4, 1 / 32), (4, -1 / 32))]


def test_online_forks_only_valid_responses_and_short_prefixes():
    assert len(online.credit(Script({(0,): [-1, 0], (1,): [-1, -1]}, {(0, 1, 4): [0, 1]}), prompts(2), PAIRS)) == 3
    short = dataclasses.replace(PAIRS, longest_prefix=3)
    assert len(online.credit(Script({(0,): [1, 0]}, {}), prompts(1), short)) == 1


@pytest.mark.parametrize("unlucky", [0, 1])
def test_a_prompt_whose_first_response_is_invalid_keeps_its_turn(unlucky):
    other = 1 - unlucky
    script = Script({(unlucky,): [-1, 0], (other,): [1, 0]}, {(unlucky, 1, 4): [0, 1], (other, 0, 4): [0, 1]})
    assert [group.prompt.path[0] for group in online.credit(script, prompts(2), PAIRS)] == [0, 1, 0, 1]


GROUPS = [([1, 0], [5, 500]), ([1, 1], [9, 9]), ([10, 14], [1, 3])]


@pytest.mark.parametrize(
    ("normalizer", "by_std", "first", "last"),
    [
        ("group", True, 1 / 505 / 3, 1 / 4 / 3),
        ("batch", True, 1 / 527, 1 / 527),
        ("constant", False, 0.5 / 6000, 2 / 6000),
    ],
)
def test_the_papers_mean_dapos_and_dr_grpos_all_count_tied_groups(normalizer, by_std, first, last):
    groups = [group(*each, MethodSettings(advantage=standardized if by_std else centred)) for each in GROUPS]
    trees = weights.weigh(groups, normalizer, max_tokens=1000)
    assert [outline(tree.branches) for tree in trees] == [[(5, first), (500, -first)], [(1, -last), (3, last)]]


def test_the_kl_term_covers_tied_groups_too():
    trees = weights.weigh([group(*each) for each in GROUPS], ties=True)
    np.testing.assert_allclose([tree.branches[1].scale for tree in trees], [1 / 505 / 3, 1 / 18 / 3, 1 / 4 / 3])
    assert outline(trees[1].branches) == [(9, 0), (9, 0)]


@pytest.mark.parametrize(("rounds", "asked", "tokens"), [(0, [], 6), (1, [(1, 2)], 4), (5, [(1, 2), (2, 1)], 6)])
def test_resampling_replaces_tied_groups_which_then_do_not_count(rounds, asked, tokens):
    calls, spares = [], iter([[0, 0], [0, 1], [0, 1]])

    def more(turn, count):
        calls.append((turn, count))
        return [group(next(spares), [1, 1]) for _ in range(count)]

    groups = methods.resampled([group(rewards, [1, 1]) for rewards in ([0, 1], [1, 1], [0, 0])], more, rounds)
    assert calls == asked
    for normalizer in ("group", "batch"):
        assert outline(weights.weigh(groups, normalizer)[0].branches) == [(1, -1 / tokens), (1, 1 / tokens)]


def test_a_batch_that_stays_tied_gives_no_trees():
    groups = methods.resampled([group([1, 1], [1, 1])], lambda turn, count: [group([0, 0], [1, 1])], rounds=2)
    assert not any(weights.weigh(groups, normalizer, 9) for normalizer in weights.NORMALIZERS)


@pytest.mark.parametrize(
    "changes", [{}, {"prefixes": "online"}, {"method": "vineppo"}, {"method": "gpo"}, {"method": "grpo_ma"}]
)
def test_a_method_says_which_sizes_it_asks_for_and_whether_it_forks_its_own(changes):
    rl, sizes, keeps = defaults().rl, set(), set()
    rl.update(changes)
    method = methods.load_method(rl.method, rl.prefixes, rl.prefix_share)

    class Recorder(Script):
        def __call__(self, given, branches, keep=False):
            sizes.add(branches)
            keeps.add(keep)
            return [self._group(prompt, [0] * branches) for prompt in given]

    method.function(Recorder(), prompts(1), MethodSettings(group_size=3, fork_samples=method.fork_samples))
    assert sizes == {3, method.fork_samples, *method.other_sizes} - {0}
    assert any(keeps) == method.forks_its_own


def test_a_plain_function_gets_the_pools_prefixes_unless_their_share_is_0():
    name = f"{grpo.__name__}:credit"
    assert [methods.load_method(name, "frozen", share).uses_pool for share in (0.5, 0)] == [True, False]


def test_a_method_that_forgets_its_advantages_or_puts_a_fork_first_is_refused():
    parent = group([1, 0], [8, 8])
    fork = group([1, 0], [4, 4], prompt=parent.fork(0, 4))
    for groups, message in (
        ([dataclasses.replace(parent, token_advantages=())], "no advantages"),
        ([fork, parent], "parent first"),
    ):
        with pytest.raises(UserError, match=message):
            weights.weigh(groups)


def test_a_fork_past_the_tokens_that_train_still_hangs_after_its_whole_prefix():
    parent = dataclasses.replace(group([1, 0], [8, 8]), token_advantages=[np.ones(2), np.zeros(2)])
    (tree,) = weights.weigh([parent, group([1, 0], [1, 1], prompt=parent.fork(0, 5))])
    assert outline(tree.branches) == [(2, 1 / 8, (3, 0, (1, 1 / 4), (1, -1 / 4)))]
