import itertools
import math

import numpy as np
import pytest
import scipy.stats

from cegrpo.analysis import estimates
from cegrpo.evaluation import stats


def coverage(seeds, problems, luck, fit, trials, rng):
    """How often the intervals hold a method's true accuracy, and its true lead; and how often the problems' alone do.

    A run is right where the sum of its method's skill and four normal terms is positive: the problem's ease, the
    method's `fit` to the problem, the run's `luck`, and noise.
    """
    skills = np.array([0.8, 0.5])
    truths = scipy.stats.norm.cdf(skills / math.hypot(1, fit, luck, 0.5))
    held = []
    for _ in range(trials):
        terms = [(1, (problems,)), (fit, (2, 1, problems)), (luck, (2, seeds, 1)), (0.5, (2, seeds, problems))]
        ours, theirs = (skills[:, None, None] + sum(rng.normal(0, *term) for term in terms) > 0).astype(float)
        alone = stats.difference((i, lead, 1) for i, lead in enumerate(ours.mean(0) - theirs.mean(0)))
        found = estimates.accuracy(ours), estimates.difference(ours, theirs), alone
        wanted = truths[0], truths[0] - truths[1], truths[0] - truths[1]
        held.append([own["low"] <= truth <= own["high"] for own, truth in zip(found, wanted, strict=True)])
    return np.mean(held, axis=0)


@pytest.mark.parametrize(("seeds", "luck", "fit"), [(3, 0.5, 0.0), (5, 0.0, 1.5), (3, 0.3, 0.5)])
def test_intervals_cover_the_truth_whichever_noise_is_larger(seeds, luck, fit):
    accuracy, lead, problems_alone = coverage(seeds, 80, luck, fit, 250, np.random.default_rng(0))
    assert 0.92 <= accuracy <= 0.995 and 0.92 <= lead <= 0.995
    assert problems_alone < 0.85 or not luck


def test_the_seeds_margin_is_welchs_or_the_paired_one_and_a_lone_run_adds_none():
    ours, theirs = ((np.arange(50) < np.array(right)[:, None]).astype(float) for right in ([30, 35, 43], [20, 26, 31]))
    alone = stats.difference((i, lead, 1) for i, lead in enumerate(ours.mean(0) - theirs.mean(0)))
    tests = {
        False: scipy.stats.ttest_ind(ours.mean(1), theirs.mean(1), equal_var=False),
        True: scipy.stats.ttest_rel(ours.mean(1), theirs.mean(1)),
    }
    for paired, test in tests.items():
        margin = math.hypot(test.confidence_interval().high - 31 / 150, alone["high"] - 31 / 150)
        assert estimates.difference(ours, theirs, paired)["high"] == pytest.approx(31 / 150 + margin)
    assert estimates.accuracy(ours[:1]) == pytest.approx(stats.rate((i, i < 30, 1) for i in range(50)))


def test_a_line_is_least_squares_with_an_exact_permutation_test():
    x, y = [3, 4, 4, 6, 9], [0.02, -0.01, 0.05, 0.04, 0.2]
    plain = scipy.stats.linregress(x, y)
    p = np.mean([abs(np.corrcoef(x, o)[0, 1]) >= abs(plain.rvalue) - 1e-9 for o in itertools.permutations(y)])
    wanted = {"slope": plain.slope, "intercept": plain.intercept, "r": plain.rvalue, "p": p, "points": 5}
    assert estimates.line(x, y) == pytest.approx(wanted)
    assert estimates.line([1, 2, 3], [0.1] * 3) == pytest.approx(
        {"slope": 0, "intercept": 0.1, "r": None, "p": 1, "points": 3}
    )
    assert estimates.line([2, 2, 2], [1, 2, 3]) is estimates.line([1, 2], [1, 2]) is None


def test_many_points_are_shuffled_at_random():
    x, y = np.random.default_rng(1).normal(size=(2, 30))
    assert estimates.line(x, y)["p"] == pytest.approx(scipy.stats.pearsonr(x, y).pvalue, abs=0.03)
    assert 0 < estimates.line(x, x)["p"] < 1e-4
