"""The study's estimates. Seeds are the unit, and runs with one seed are paired."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, stats

from study.records import Run

RESAMPLES = 4000


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float


def mean(values: ArrayLike) -> Estimate:
    """With Student's interval."""
    values = np.asarray(values, float)
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return Estimate(values.mean(), values.mean() - margin, values.mean() + margin)


def gains(runs: Sequence[Run], baseline: Sequence[Run]) -> np.ndarray:
    """For each seed, in points."""
    if [run.seed for run in runs] != [run.seed for run in baseline]:
        raise ValueError(f"{runs[0].arm} and {baseline[0].arm} do not have the same seeds on {runs[0].task}")
    return np.array([run.accuracy - other.accuracy for run, other in zip(runs, baseline, strict=True)])


def curves(runs: Sequence[Run]) -> tuple[np.ndarray, np.ndarray]:
    """Each run's tokens and accuracies: before each step, and at its end. One that was stopped stays at its end."""
    points = max(len(run.tokens) for run in runs)

    def padded(values: Sequence[float]) -> np.ndarray:
        return np.pad(values, (0, points - len(values)), "edge")

    return np.array([padded(run.tokens) for run in runs]), np.array(
        [padded([*run.curve, run.accuracy]) for run in runs]
    )


def share_of_tokens(runs: Sequence[Run], baseline: Sequence[Run]) -> Estimate:
    """Of the baseline's tokens, the share at which the mean curve meets its final accuracy. Never is infinite."""
    (tokens, accuracies), (budgets, targets) = curves(runs), curves(baseline)

    def share(seeds: np.ndarray) -> float:
        reached = tokens_to_reach(tokens[seeds].mean(0), accuracies[seeds].mean(0), targets[seeds, -1].mean())
        return reached / budgets[seeds, -1].mean()

    resampled = [*map(share, np.random.default_rng(0).integers(len(runs), size=(RESAMPLES, len(runs))))]
    low, high = np.quantile(resampled, [0.025, 0.975], method="inverted_cdf")
    return Estimate(share(np.arange(len(runs))), low, high)


def tokens_to_reach(tokens: np.ndarray, accuracies: np.ndarray, target: float) -> float:
    """By the nearest curve that never falls, so that one lucky batch does not count as reaching it."""
    rising = optimize.isotonic_regression(accuracies).x
    if not (reached := rising >= target - 1e-9).any():
        return math.inf
    first = int(reached.argmax())
    segment = slice(max(first - 1, 0), first + 1)
    return float(np.interp(target, rising[segment], tokens[segment]))
