"""The four sets of problems that a run's `data` section names."""

import collections
import dataclasses
import logging
import zlib
from pathlib import Path

from ml_collections import ConfigDict

from cegrpo.data import sources
from cegrpo.data.problem import DataError, Problem, Skipped
from cegrpo.data.warmup import geometry3k_traces
from cegrpo.playground import problems as playground
from cegrpo.reward.score import Scorer

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Split:
    problems: list[Problem]
    skipped: list[Skipped]


def read(source: str, limit: int | None = None) -> Split:
    """The first `limit` rows of a source, which may also be `playground:SPLIT`."""
    name, _, split = source.partition(":")
    if name == "playground":
        return Split(playground.problems(split, limit), [])
    return Split(*sources.read(source, limit=limit))


def load(data: ConfigDict, name: str, scorer: Scorer) -> Split:
    """One of sft, rl, validation and test. With no RL source, a share of the SFT source is held out for RL."""
    shared = name in ("sft", "rl") and not data.rl
    source = (data.sft if shared else data[name]).replace("{root}", data.root)
    split = read(source, None if shared else data.limit[name])
    if shared:
        mine = [p for p in split.problems if (zlib.crc32(p.id.encode()) / 2**32 < data.rl_share) == (name == "rl")]
        split = Split(mine[: data.limit[name]], split.skipped)
    if name == "sft":
        split = _with_traces(split, source, data, scorer)

    reasons = collections.Counter(row.reason for row in split.skipped)
    commonest = "".join(f"\n  {count} x {reason}" for reason, count in reasons.most_common(3))
    if not split.problems:
        raise DataError(f"data.{name}={source} has no usable problem{commonest}")
    log.info("%s: %d problems, %d skipped%s", name, len(split.problems), len(split.skipped), commonest)
    return split


def _with_traces(split: Split, source: str, data: ConfigDict, scorer: Scorer) -> Split:
    problems, skipped = split.problems, list(split.skipped)
    if source.lower().startswith("geometry3k:"):
        theorems = Path(data.theorems.replace("{root}", data.root)).expanduser() if data.theorems else None
        problems, untraced = geometry3k_traces(problems, theorems)
        skipped += untraced
    traced = _without(
        Split(problems, skipped), [_unfit(problem.trace, data.max_trace_characters) for problem in problems]
    )
    if not data.filter_traces:
        return traced
    return _without(traced, scorer.rejections([(p.trace or "", p.answer, p.choices) for p in traced.problems]))


def _unfit(trace: str | None, max_characters: int | None) -> str | None:
    if not trace:
        return "no trace"
    return "trace over data.max_trace_characters" if max_characters and len(trace) > max_characters else None


def _without(split: Split, reasons: list[str | None]) -> Split:
    """Skips each problem that has a reason."""
    pairs = list(zip(split.problems, reasons, strict=True))
    rejected = [Skipped(problem.id, reason) for problem, reason in pairs if reason]
    return Split([problem for problem, reason in pairs if not reason], split.skipped + rejected)
