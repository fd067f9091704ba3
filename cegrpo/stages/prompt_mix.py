"""RL's prompts: every problem, mixed with a pool of prefixes."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from cegrpo.credit.prefixes import Prefix
from cegrpo.data.prepared import positions
from cegrpo.runtime.errors import DataError
from cegrpo.types import Problem, Prompt

log = logging.getLogger(__name__)


def mix(problems: Sequence[Problem], prefixes: Sequence[Prefix], share: float, max_repeats: int) -> "PromptMix":
    """Every problem once, and prefixes repeated evenly until they are `share` of all. A share of 1 is them alone.

    A problem is taken from `problems` only when its prompt is asked for.
    """
    pool = _entries(problems, prefixes)
    if share == 1:
        return PromptMix(problems, pool, ordinary=0, prefixed=len(pool))
    wanted = round(len(problems) * share / (1 - share))
    prefixed = min(len(pool) * max_repeats, wanted)
    if prefixed < wanted:
        reached = prefixed / (prefixed + len(problems))
        log.warning("%d prefixes make only %.0f%% of the RL prompts: harvest more problems", len(pool), 100 * reached)
    return PromptMix(problems, pool, len(problems), prefixed)


def _entries(problems: Sequence[Problem], prefixes: Sequence[Prefix]) -> list[tuple[int, tuple[int, ...]]]:
    where = positions(problems, (prefix.problem for prefix in prefixes))
    if lost := next((prefix.problem for prefix in prefixes if prefix.problem not in where), None):
        raise DataError(f"The prefix pool was harvested from problem {lost}, which the RL data no longer holds")
    return [(where[prefix.problem], prefix.ids) for prefix in prefixes]


@dataclasses.dataclass(frozen=True)
class PromptMix(Sequence[Prompt]):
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
        return Prompt(self.problems[position], ids)

    def refreshed(self, prefixes: Sequence[Prefix]) -> "PromptMix":
        """As many prompts, with these prefixes in place of the old."""
        return dataclasses.replace(self, pool=_entries(self.problems, prefixes))

    def prefix_length(self, index: int) -> int:
        """Without reading the problem."""
        return len(self._entry(index)[1])

    def _entry(self, index: int) -> tuple[int, tuple[int, ...]]:
        return (index, ()) if index < self.ordinary else self.pool[(index - self.ordinary) % len(self.pool)]
