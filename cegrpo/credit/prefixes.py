"""CE-GRPO's prefixes: cutting them from responses, storing them, and mixing them with ordinary prompts."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from cegrpo.credit.groups import Start
from cegrpo.credit.selectors import SELECTORS, Scores, Selection, z_scores
from cegrpo.data.prepared import positions
from cegrpo.data.problem import DataError, Problem
from cegrpo.protocol.spans import Span

FORMAT = 1
log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Prefix:
    """The start of a sampled response to `problem`, cut just before an event of the kind `event`."""

    problem: str
    event: str
    ids: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Response:
    """A valid response, with one or more events to fork at."""

    problem: str
    ids: Int[np.ndarray, " length"]
    entropies: Float[np.ndarray, " length"]
    spans: list[Span]

    @property
    def kinds(self) -> list[str]:
        return [span.kind for span in self.spans]

    def before(self, event: int) -> tuple[int, ...]:
        return tuple(self.ids[: self.spans[event].start].tolist())


def forkable(events: Sequence[Span]) -> list[Span]:
    """Without an event that opens the response, before which there is no prefix."""
    return [span for span in events if span.start]


def event_scores(responses: Sequence[Response]) -> list[Scores]:
    """Each event's mean entropy, standardized within its kind over all the responses."""
    entropies = [[r.entropies[span.start : span.end].mean(dtype=float) for span in r.spans] for r in responses]
    return z_scores([response.kinds for response in responses], entropies)


def cut(responses: Sequence[Response], selector: str, selection: Selection, rng: np.random.Generator) -> list[Prefix]:
    """Each response's ids up to its first candidate."""
    prefixes = []
    for response, scores in zip(responses, event_scores(responses), strict=True):
        event = SELECTORS[selector](response.kinds, scores, rng, selection)[0]
        prefixes.append(Prefix(response.problem, response.kinds[event], response.before(event)))
    return prefixes


def mix(problems: Sequence[Problem], prefixes: Sequence[Prefix], share: float, max_repeats: int) -> "Starts":
    """Every problem once, and prefixes repeated evenly until they are `share` of all. A share of 1 is them alone.

    A problem is taken from `problems` only when its start is asked for.
    """
    pool = _entries(problems, prefixes)
    if share == 1:
        return Starts(problems, pool, ordinary=0, prefixed=len(pool))
    wanted = round(len(problems) * share / (1 - share))
    prefixed = min(len(pool) * max_repeats, wanted)
    if prefixed < wanted:
        reached = prefixed / (prefixed + len(problems))
        log.warning("%d prefixes make only %.0f%% of the RL prompts: harvest more problems", len(pool), 100 * reached)
    return Starts(problems, pool, len(problems), prefixed)


def _entries(problems: Sequence[Problem], prefixes: Sequence[Prefix]) -> list[tuple[int, tuple[int, ...]]]:
    where = positions(problems, (prefix.problem for prefix in prefixes))
    if lost := next((prefix.problem for prefix in prefixes if prefix.problem not in where), None):
        raise DataError(f"The prefix pool was harvested from problem {lost}, which the RL data no longer holds")
    return [(where[prefix.problem], prefix.ids) for prefix in prefixes]


@dataclasses.dataclass(frozen=True)
class Starts(Sequence[Start]):
    """The ordinary prompts, and then round after round of the pool, whose entries are a position and a prefix."""

    problems: Sequence[Problem] = dataclasses.field(repr=False)
    pool: list[tuple[int, tuple[int, ...]]] = dataclasses.field(repr=False)
    ordinary: int
    prefixed: int

    def __len__(self) -> int:
        return self.ordinary + self.prefixed

    def __getitem__(self, key: Any) -> Any:
        index = range(len(self))[key]
        if isinstance(index, range):
            return [self[each] for each in index]
        position, ids = self._entry(index)
        return Start(self.problems[position], ids)

    def refreshed(self, prefixes: Sequence[Prefix]) -> "Starts":
        """As many starts, with these prefixes in place of the old."""
        return dataclasses.replace(self, pool=_entries(self.problems, prefixes))

    def prefix_length(self, index: int) -> int:
        """Without reading the problem."""
        return len(self._entry(index)[1])

    def _entry(self, index: int) -> tuple[int, tuple[int, ...]]:
        return (index, ()) if index < self.ordinary else self.pool[(index - self.ordinary) % len(self.pool)]


def dumps(prefixes: Sequence[Prefix]) -> str:
    return json.dumps({"format": FORMAT, "prefixes": [dataclasses.asdict(prefix) for prefix in prefixes]})


def loads(text: str) -> list[Prefix]:
    pool = json.loads(text)
    if pool["format"] != FORMAT:
        raise DataError(f"The prefix pool has format {pool['format']}, and this cegrpo reads {FORMAT}: upgrade it")
    return [Prefix(entry["problem"], entry["event"], tuple(entry["ids"])) for entry in pool["prefixes"]]
