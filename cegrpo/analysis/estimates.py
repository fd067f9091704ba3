"""95% intervals over problems and seeds together, and lines through a few points."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from cegrpo.evaluation import stats
from cegrpo.evaluation.stats import Estimate

SHUFFLES = 400_000  # Enough to try every order of the paper's nine benchmarks.
Scores = Float[np.ndarray, "seeds problems"]


def accuracy(scores: Scores) -> Estimate:
    over_problems = stats.rate((problem, own.sum(), len(own)) for problem, own in enumerate(scores.T))
    return _widened(over_problems, _seeds_margin(scores), floor=0)


def difference(scores: Scores, others: Scores, paired: bool = False) -> Estimate:
    """The mean of `scores` less that of `others`, on the same problems. If `paired`, their rows belong together."""
    over_problems = stats.difference(stats.independent(scores.mean(axis=0) - others.mean(axis=0)))
    margin = _seeds_margin(scores - others) if paired else _seeds_margin(scores, others)
    return _widened(over_problems, margin, floor=-1)


def line(xs: Sequence[float], ys: Sequence[float]) -> dict[str, Any] | None:
    """Least squares, with Pearson's r and its two-sided permutation p. None without three points and a spread in x."""
    x, y, count = np.array(xs, float), np.array(ys, float), len(xs)
    if count < 3 or np.ptp(x) < 1e-12:
        return None
    dx, dy = x - x.mean(), y - y.mean()
    if count < 20 and math.factorial(count) <= SHUFFLES:
        orders = np.array([*itertools.permutations(dy.tolist())])
    else:  # The order that was observed is one of those that count.
        shuffled = np.random.default_rng(0).permuted(np.tile(dy, (SHUFFLES // count, 1)), axis=1)
        orders = np.vstack([dy, shuffled])
    slope = dx @ dy / (dx @ dx)
    return {
        "slope": float(slope),
        "intercept": float(y.mean() - slope * x.mean()),
        "r": float(np.corrcoef(x, y)[0, 1]) if np.ptp(y) > 1e-12 else None,
        "p": float(np.mean(np.abs(orders @ dx) >= abs(dx @ dy) - 1e-12)),
        "points": count,
    }


def _seeds_margin(*sets: Scores) -> float:
    """Student's for one set of runs, and Welch's for two. A lone run says nothing of how runs vary, and adds none."""
    variance = spread = 0.0
    for scores in sets:
        if len(scores) > 1:
            of_the_mean = scores.mean(axis=1).var(ddof=1) / len(scores)
            variance += of_the_mean
            spread += of_the_mean**2 / (len(scores) - 1)
    if variance < 1e-18:
        return 0.0
    degrees_of_freedom = variance**2 / spread
    return float(stdtrit(degrees_of_freedom, 0.975) * math.sqrt(variance))


def _widened(estimate: Estimate | None, margin: float, floor: float) -> Estimate:
    """Margins add in squares. Both hold the luck of a run on a problem, so the sum errs on the wide side."""
    if estimate is None:
        raise ValueError("An interval needs at least one problem")
    value = estimate["value"]
    low = value - math.hypot(value - estimate["low"], margin)
    high = value + math.hypot(estimate["high"] - value, margin)
    return Estimate(value=value, low=max(low, floor), high=min(high, 1.0))
