"""A method's mean gradient, summed over all that a small policy could sample, against the true one."""

import dataclasses

import numpy as np
import pytest
from scipy.special import softmax

from cegrpo.credit import grpo, online, tree
from cegrpo.credit.advantages import rloo
from cegrpo.credit.interface import MethodSettings
from cegrpo.credit.methods import METHODS
from cegrpo.credit.selectors import Selection
from cegrpo.credit.weights import weigh
from cegrpo.tasks.task import Task
from cegrpo.types import Completion, Group, Problem, Prompt

TASK = Task(tags=["think"])
PIECES = [b"a ", b"b ", b"<think>", b"x</think>", b"<answer>1</answer>", b"never closed", b"<answer>2</answer>"]
A, B, THINK, CLOSE, RIGHT, UNCLOSED, WRONG = range(len(PIECES))
# A response may have no think, or turn out to be invalid only after its think has opened.
REWARDS = {
    (A, WRONG): -1.0,
    (A, THINK, UNCLOSED): -1.0,
    (A, THINK, CLOSE, RIGHT): 1.3,
    (A, THINK, CLOSE, WRONG): 0.3,
    (B, THINK, UNCLOSED): -1.0,
    (B, THINK, CLOSE, RIGHT): 1.0,
}
CHOICES = sorted({response[: length + 1] for response in REWARDS for length in range(len(response))})
LOGITS = np.random.default_rng(0).normal(size=len(CHOICES))  # One for each token in each context.
SETTINGS = MethodSettings(group_size=2, fork_samples=1, selection=Selection(explore=0))
MAX_TOKENS = 4
BIASED = 1  # In degrees. Rounding accounts for less than a thousandth.


def chances(context, logits=LOGITS):
    """Of each choice, after that context."""
    return softmax(np.where([choice[:-1] == context for choice in CHOICES], logits, -np.inf))


def chance(response, logits=LOGITS):
    return np.prod([chances(response[:at], logits)[CHOICES.index(response[: at + 1])] for at in range(len(response))])


CHANCES = {choice: chance(choice) for choice in CHOICES} | {(): 1.0}
SCORES = {choice: np.eye(len(CHOICES))[place] - chances(choice[:-1]) for place, choice in enumerate(CHOICES)}


def true_gradient():
    """By finite differences, so that it shares no formula with the methods."""

    def expected_reward(logits):
        return sum(chance(response, logits) * reward for response, reward in REWARDS.items())

    return (
        np.array([expected_reward(LOGITS + h) - expected_reward(LOGITS - h) for h in 1e-5 * np.eye(len(LOGITS))]) / 2e-5
    )


class Replay:
    """A rollout that makes the given draws, and then takes the first response wherever it could draw."""

    def __init__(self, draws):
        self.draws, self.options, self.chance, self.rng = [*draws], [], 1.0, np.random.default_rng(0)

    def __call__(self, prompts, branches, keep=False):
        return [self._group(prompt, [self._draw(prompt.prefix) for _ in range(branches)]) for prompt in prompts]

    def _draw(self, prefix):
        options = [response for response in REWARDS if response[: len(prefix)] == prefix]
        if len(self.draws) == len(self.options):
            self.draws.append(0)
        response = options[self.draws[len(self.options)]]
        self.options.append(len(options))
        self.chance *= CHANCES[response] / CHANCES[prefix]
        return response

    def _group(self, prompt, responses):
        endings = [np.array(response[len(prompt.prefix) :]) for response in responses]
        completions = [Completion(prompt.prefix, ids, 0.0 * ids, 0.0 * ids, False) for ids in endings]
        return Group(prompt, completions, [], [], [REWARDS[response] for response in responses])

    def events(self, completion):
        return TASK.spans([PIECES[token] for token in completion.ids])

    def openings(self, completion):
        return TASK.openings([PIECES[token] for token in completion.ids])


def gradient(context, branches):
    total = np.zeros(len(CHOICES))
    for branch in branches:
        path = (*context, *branch.ids.tolist())
        total += branch.weight * sum(SCORES[path[: at + 1]] for at in range(len(context), len(path)))
        total += gradient(path, branch.branches)
    return total


def mean_gradient(method, settings, normalizer, prefix=(), rollout_of=Replay):
    prompts = [Prompt(Problem("only", None, "q", "1"), prefix, path=(0,))]
    mean, total_chance, draws = np.zeros(len(CHOICES)), 0.0, []
    while draws is not None:
        rollout = rollout_of(draws)
        for trained in weigh(method(rollout, prompts, settings), normalizer, MAX_TOKENS):
            mean += rollout.chance * gradient(trained.trunk, trained.branches)
        total_chance += rollout.chance
        unfinished = [place for place, draw in enumerate(rollout.draws) if draw + 1 < rollout.options[place]]
        draws = [*rollout.draws[: unfinished[-1]], rollout.draws[unfinished[-1]] + 1] if unfinished else None
    assert total_chance == pytest.approx(1)
    return mean * MAX_TOKENS


def degrees_off(mean):
    """A scale is the learning rate's business, so only the direction counts."""
    true = true_gradient()
    return np.degrees(np.arccos(min(mean @ true / np.linalg.norm(mean) / np.linalg.norm(true), 1)))


@pytest.mark.parametrize(("responses", "more_endings"), [(2, 1), (2, 2), (3, 1)])
def test_tree_credit_has_the_true_gradient(responses, more_endings):
    settings = dataclasses.replace(SETTINGS, group_size=responses, fork_samples=more_endings)
    mean = mean_gradient(METHODS["tree"].function, settings, METHODS["tree"].normalizer)
    np.testing.assert_allclose(mean, true_gradient(), atol=1e-8)


def test_the_prefix_weight_scales_the_gradient_of_the_prefix_alone():
    whole, half, none = (
        mean_gradient(tree.credit, dataclasses.replace(SETTINGS, prefix_weight=weight), "tree")
        for weight in (1, 0.5, 0)
    )
    after_the_cut = np.array([THINK in choice[:-1] for choice in CHOICES])
    np.testing.assert_allclose(none[after_the_cut], true_gradient()[after_the_cut], atol=1e-8)
    np.testing.assert_allclose(half, (whole + none) / 2, atol=1e-12)
    assert degrees_off(half) > BIASED


def test_a_cut_that_looks_ahead_is_biased():
    class OnlyValid(Replay):
        def openings(self, completion):
            return super().openings(completion) if self.events(completion) else []

    assert degrees_off(mean_gradient(tree.credit, SETTINGS, "tree", rollout_of=OnlyValid)) > BIASED


@pytest.mark.parametrize(("advantage", "normalizer"), [(SETTINGS.advantage, "group"), (rloo, "tree")])
def test_ce_grpo_does_not_have_it_even_with_no_deviation_or_length_to_divide_by(advantage, normalizer):
    settings = dataclasses.replace(SETTINGS, advantage=advantage)
    assert degrees_off(mean_gradient(online.credit, settings, normalizer)) > BIASED
    ordinary = mean_gradient(grpo.credit, settings, normalizer)
    harvested = sum(
        CHANCES[pooled] * mean_gradient(grpo.credit, settings, normalizer, pooled) for pooled in [(A,), (B,)]
    )
    assert degrees_off(ordinary + harvested) > BIASED


def test_without_forks_those_settings_do_have_it():
    mean = mean_gradient(grpo.credit, dataclasses.replace(SETTINGS, advantage=rloo), "tree")
    np.testing.assert_allclose(mean, true_gradient(), atol=1e-8)
