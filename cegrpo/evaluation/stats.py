"""95% intervals and paired tests. The unit is a cluster: responses that are not independent of each other."""

import collections
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypedDict

import numpy as np
from scipy.special import stdtrit

Z = 1.959963984540054
FLIPS = 100_000

# A cluster's name, a sum of scores in it, and how many scores that is. A name may come many times.
Tally = tuple[Hashable, float, float]


class Estimate(TypedDict):
    """A figure and its 95% interval, just as the JSON of a report has them."""

    value: float
    low: float
    high: float


def rate(tallies: Iterable[Tally]) -> Estimate | None:
    """The mean of scores from 0 to 1, or None if there are none.

    The interval is Wilson's, at the number of independent scores that would vary as much as these clusters do.
    """
    sums, counts = _clusters(tallies)
    if not (total := counts.sum()):
        return None
    mean = sums.sum() / total
    variance = np.square(sums - mean * counts).sum() / total**2
    size = min(mean * (1 - mean) / variance, total) if variance > 1e-18 else len(counts)
    centre = (mean + Z**2 / (2 * size)) / (1 + Z**2 / size)
    radius = Z * math.sqrt(mean * (1 - mean) / size + Z**2 / (2 * size) ** 2) / (1 + Z**2 / size)
    return _within(mean, centre, radius, floor=0)


def difference(tallies: Iterable[Tally]) -> Estimate | None:
    """The mean of paired differences from -1 to 1, or None if there are none.

    The interval is Agresti and Min's: half a cluster is added to each of the four ways in which a pair can come out,
    so that it has a width even where no pair differs.
    """
    sums, counts = _clusters(tallies)
    if not counts.sum():
        return None
    size = counts.mean()
    total = counts.sum() + 2 * size
    centre = sums.sum() / total
    squares = np.square(sums - centre * counts).sum() + size**2 * (1 + 2 * centre**2)
    return _within(sums.sum() / counts.sum(), centre, Z * math.sqrt(squares) / total, floor=-1)


def unweighted_mean(estimates: Sequence[Estimate]) -> Estimate | None:
    """Of independent estimates, or None if there are none. Their margins on each side add in squares."""
    if not estimates:
        return None
    count = len(estimates)
    mean = sum(estimate["value"] for estimate in estimates) / count
    below = math.hypot(*(estimate["value"] - estimate["low"] for estimate in estimates))
    above = math.hypot(*(estimate["high"] - estimate["value"] for estimate in estimates))
    return Estimate(value=mean, low=mean - below / count, high=mean + above / count)


def ratio(tops: Sequence[float], bottoms: Sequence[float]) -> Estimate | None:
    """Of the sums of independent pairs, none negative, by the delta method on its logarithm. None if it has none."""
    top, bottom, count = np.array(tops, float), np.array(bottoms, float), len(tops)
    if count < 2 or not top.any() or not bottom.any():
        return None
    value = float(top.sum() / bottom.sum())
    error = np.std(top / top.mean() - bottom / bottom.mean(), ddof=1) / math.sqrt(count)
    factor = math.exp(stdtrit(count - 1, 0.975) * error)
    return Estimate(value=value, low=value / factor, high=value * factor)


def independent(scores: Iterable[float]) -> list[Tally]:
    """Each score as a cluster of its own."""
    return [(index, score, 1) for index, score in enumerate(scores)]


def p_value(*sets: Iterable[Tally]) -> float:
    """Two-sided, for the unweighted mean of the sets' paired differences, by flipping each cluster's sign at random.

    Where all clusters that differ do so equally this is McNemar's exact test. Otherwise it draws `FLIPS` times.
    """
    shares = np.concatenate([sums / counts.sum() for sums, counts in map(_clusters, sets)])
    shares = shares[np.abs(shares) > 1e-12]
    sizes, repeats = np.unique(np.abs(shares).round(14), return_counts=True)
    if len(sizes) <= 1:
        count, fewer = len(shares), int(min((shares > 0).sum(), (shares < 0).sum()))
        return min(1.0, 2 * sum(math.comb(count, wins) for wins in range(fewer + 1)) / 2**count)
    rng = np.random.default_rng(0)
    totals = np.zeros(FLIPS)
    for size, count in zip(sizes, repeats, strict=True):
        totals += size * (2 * rng.binomial(count, 0.5, FLIPS) - count)
    return (1 + int((np.abs(totals) >= abs(shares.sum()) - 1e-9).sum())) / (1 + FLIPS)


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that `k` of a problem's samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _clusters(tallies: Iterable[Tally]) -> tuple[np.ndarray, np.ndarray]:
    clusters: dict[Hashable, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for name, total, count in tallies:
        if count:
            clusters[name] += (total, count)
    sums, counts = np.reshape([*clusters.values()], (-1, 2)).T
    return sums, counts


def _within(value: float, centre: float, radius: float, floor: float) -> Estimate:
    low, high = np.clip([centre - radius, centre + radius], floor, 1)
    return Estimate(value=float(value), low=float(min(low, value)), high=float(max(high, value)))
