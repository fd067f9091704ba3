"""95% intervals over problems and seeds together, ratios, and lines through a few points."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from cegrpo.evaluation import statistics
from cegrpo.runtime.errors import UserError

SHUFFLES = 400_000  # Enough to try every order of the paper's nine benchmarks.
Scores = Float[np.ndarray, "seeds problems"]
Interval = dict[str, float]  # A value, with its low and high.


def accuracy(scores: Scores) -> Interval:
    over_problems = statistics.rate((problem, own.sum(), len(own)) for problem, own in enumerate(scores.T))
    return _widened(over_problems, _seeds_margin(scores), floor=0)


def difference(scores: Scores, others: Scores, paired: bool = False) -> Interval:
    """The mean of `scores` less that of `others`, on the same problems. If `paired`, their rows belong together."""
    by_problem = scores.mean(axis=0) - others.mean(axis=0)
    over_problems = statistics.difference((problem, value, 1) for problem, value in enumerate(by_problem))
    return _widened(over_problems, _seeds_margin(scores - others) if paired else _seeds_margin(scores, others), -1)


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> Interval | None:
    """Of the sums of independent pairs, none negative, by the delta method on its logarithm. None if it has none."""
    top, bottom, count = np.array(tops, float), np.array(bottoms, float), len(tops)
    if count < 2 or not top.any() or not bottom.any():
        return None
    value = float(top.sum() / bottom.sum())
    error = np.std(top / top.mean() - bottom / bottom.mean(), ddof=1) / math.sqrt(count)
    factor = math.exp(stdtrit(count - 1, 0.975) * error)
    return {"value": value, "low": value / factor, "high": value * factor}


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
    known = [(scores.mean(axis=1).var(ddof=1) / len(scores), len(scores) - 1) for scores in sets if len(scores) > 1]
    if (variance := sum(part for part, _ in known)) < 1e-18:
        return 0.0
    freedom = variance**2 / sum(part**2 / own for part, own in known)
    return float(stdtrit(freedom, 0.975) * math.sqrt(variance))


def _widened(estimate: statistics.Estimate | None, margin: float, floor: float) -> Interval:
    """Margins add in squares. Both hold the luck of a run on a problem, so the sum errs on the wide side."""
    if estimate is None:
        raise UserError("an interval needs at least one problem")
    value = estimate.value
    low, high = value - math.hypot(value - estimate.low, margin), value + math.hypot(estimate.high - value, margin)
    return {"value": value, "low": max(low, floor), "high": min(high, 1.0)}
