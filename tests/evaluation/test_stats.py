import itertools
import math

import numpy as np
import pytest

from cegrpo.evaluation.stats import Estimate, difference, independent, p_value, pass_at, rate, ratio, unweighted_mean


@pytest.mark.parametrize(("right", "count", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611)])
def test_independent_rows_get_wilsons_interval(right, count, low, high):
    estimate = rate(independent([1] * right + [0] * (count - right)))
    assert tuple(estimate.values()) == pytest.approx((right / count, low, high), abs=1e-4)


def test_copies_of_a_problem_add_no_certainty():
    scores = [1] * 30 + [0] * 20
    assert (rate(independent(scores) * 5)) == pytest.approx(rate(independent(scores)))
    assert (rate([(n, 5, 5) for n in range(9)])) == pytest.approx(rate(independent([1] * 9)))
    changes = independent([1] * 9 + [-1] * 2 + [0] * 30)
    assert (difference(changes * 5)) == pytest.approx(difference(changes))
    assert p_value(changes * 5) == p_value(changes)


def test_intervals_cover_the_truth_on_clustered_scores():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        chances = rng.beta(0.6, 0.4, 60)
        first, second = rng.binomial(5, chances), rng.binomial(5, chances * 0.9)
        accuracy = rate((n, right, 5) for n, right in enumerate(first))
        change = difference((n, gain, 5) for n, gain in enumerate(second - first))
        covered.append((accuracy["low"] <= 0.6 <= accuracy["high"], change["low"] <= -0.06 <= change["high"]))
    assert all(0.92 <= share <= 0.995 for share in np.mean(covered, 0))


def test_paired_difference_is_agresti_and_mins():
    better, worse, count = 12.5, 4.5, 102
    radius = 1.959964 * math.sqrt(better + worse - (better - worse) ** 2 / count) / count
    estimate = difference(independent([1] * 12 + [-1] * 4 + [0] * 84))
    assert tuple(estimate.values()) == pytest.approx((0.08, 8 / 102 - radius, 8 / 102 + radius), 1e-3)
    assert difference(independent([0] * 10))["high"] > 0.1


def test_p_is_mcnemars_for_single_responses():
    assert p_value(independent([1] * 9 + [-1] + [0] * 50)) == pytest.approx(22 / 1024)
    assert p_value(independent([0] * 5)) == p_value(independent([1, -1])) == 1
    assert p_value(independent([1] * 2000 + [-1] * 1000)) < 1e-70


def test_p_of_a_mean_weighs_each_set_equally():
    small, large = [1, 1, 0.5], [1, -1, -1, 0.25, -0.5, 0, 0, 0, 0, 0]
    shares = np.array([*np.divide(small, 3), *np.divide(large[:5], 10)])
    flipped = np.array([*itertools.product([-1, 1], repeat=8)]) @ shares
    assert p_value(independent(small), independent(large)) == pytest.approx(
        np.mean(abs(flipped) >= shares.sum() - 1e-9), abs=0.005
    )


def test_mean_pass_at_k_and_nothing():
    mean = unweighted_mean([Estimate(value=0.2, low=0.17, high=0.26), Estimate(value=0.6, low=0.56, high=0.68)])
    assert (mean) == pytest.approx({"value": 0.4, "low": 0.375, "high": 0.45})
    assert [pass_at(k, 1, 4) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert rate([]) is rate([("a", 0, 0)]) is difference([]) is unweighted_mean([]) is None


def test_a_ratios_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    found = [ratio(rng.gamma(4, 75, 200), rng.binomial(2, 0.15, 200)) for _ in range(400)]
    assert 0.92 <= np.mean([own["low"] <= 1000 <= own["high"] for own in found]) <= 0.98
    assert ratio([5, 7], [0, 0]) is None
