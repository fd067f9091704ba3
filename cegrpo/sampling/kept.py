"""The keys and values of finished completions, from which a fork starts with no prefill."""

import jax
import numpy as np
from jax.sharding import NamedSharding

from cegrpo.sampling import programs
from cegrpo.sampling.cache import Cache
from cegrpo.sampling.requests import Completion, Request
from cegrpo.trees import Trunk
from flaxvlm.model import LanguageModel


class Kept:
    """One long row of cache, filled from its start. It holds each trunk once, and each completion's suffix.

    The row is allocated when first needed, and has one shape, so no length of a completion or a fork compiles anything.
    """

    def __init__(self, policy: LanguageModel, capacity: int, everywhere: NamedSharding) -> None:
        self._policy, self._capacity, self._everywhere = policy, capacity, everywhere
        self._cache: Cache | None = None
        self._starts: dict[Trunk | Completion, int] = {}
        self._used = 0

    def __contains__(self, completion: Completion | None) -> bool:
        return completion in self._starts

    def add(self, completion: Completion, trunks: Cache, row: int, suffixes: Cache, slot: int) -> None:
        """Keeps a completion that has just ended, if there is room."""
        runs: list[tuple[Trunk | Completion, Cache, int, int]] = [(completion, suffixes, slot, len(completion.ids))]
        if completion.trunk not in self._starts:
            runs.append((completion.trunk, trunks, row, len(completion.trunk) - 1))
        if self._used + sum(length for *_, length in runs) > self._capacity:
            return
        for owner, source, source_row, length in runs:
            cache = self._cache or programs.empty_cache(self._policy, 1, self._capacity)
            self._cache = self._splice(cache, source, 0, self._used, source_row, 0, length)
            self._starts[owner] = self._used
            self._used += length

    def restore(self, fork: Request, trunks: Cache, row: int) -> Cache:
        """The table, with the trunk of a kept completion's fork in a row."""
        assert fork.parent and self._cache
        trunk = fork.parent.trunk
        trunks = self._splice(trunks, self._cache, row, 0, 0, self._starts[trunk], len(trunk) - 1)
        prefix = len(fork.trunk) - len(trunk)
        return self._splice(trunks, self._cache, row, len(trunk) - 1, 0, self._starts[fork.parent], prefix)

    def _splice(self, target: Cache, source: Cache, *places: int) -> Cache:
        return programs.splice(target, source, jax.device_put(np.array(places, np.int32), self._everywhere))
