"""Has two teachers write traces for any source."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cegrpo.data import mixtures, prepared_store, sources
from cegrpo.stages import splits
from cegrpo.synthesis.llm_client import read_key
from cegrpo.synthesis.synthesize import Settings, synthesize
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.tasks.scorer import Scorer
from cegrpo.types import Problem, Skipped


def synthesize_source(
    source: str, out: Path, settings: Settings, limit: int | None = None, require_isolation: bool = True
) -> dict[str, Any]:
    """`synthesize` for a source's first `limit` rows. A missing key or a mistyped source fails before `out` is made."""
    read_key(settings.vision)
    read_key(settings.solver)
    rows = _rows(source, limit)
    first = list(itertools.islice(rows, 1))
    with Sandbox(workers=1, require_isolation=require_isolation) as sandbox:
        return synthesize(_absolute(source), itertools.chain(first, rows), out, settings, Scorer(sandbox))


def _rows(source: str, limit: int | None) -> Iterator[Problem | Skipped]:
    if source.startswith("playground:"):  # It draws all that it is asked for at once, so it must be told the limit.
        return iter(splits.read(source, limit).problems)
    return itertools.islice(splits.rows(source), limit)


def _absolute(source: str) -> str:
    """The same name from any working folder, so that a synthesis can be resumed from another."""
    if place := mixtures.place_of(source):
        return mixtures.SCHEME + prepared_store.absolute(place)
    return sources.absolute(source)
