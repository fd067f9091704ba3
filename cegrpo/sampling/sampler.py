"""The branch sampler."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from cegrpo import hosts
from cegrpo.rows import empty_row, stack, write_trunk
from cegrpo.sampling import programs
from cegrpo.sampling.cache import Cache
from cegrpo.sampling.forward import best_way, views_of
from cegrpo.sampling.kept import Kept
from cegrpo.sampling.layout import for_decoding, mesh_under
from cegrpo.sampling.requests import Completion, Request
from cegrpo.sampling.schedule import Finished, Schedule
from cegrpo.sampling.tokens import Decoding
from flaxvlm.encoding import bucket
from flaxvlm.model import LanguageModel
from flaxvlm.tokenizer import Tokenizer

SHORTEST = 64  # The smallest bucket of lengths.

Ended = tuple[Request, int, Completion]  # The number is the branch's.


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Sizes that trade memory for speed. None of them changes what is sampled.

    Attributes:
        slots: Branches decoded at once.
        chunk: The most tokens decoded between refills of the slots.
        prefill_tokens: Trunk tokens in one prefill, padding included. A longer trunk goes alone.
        kept_tokens: Cache entries kept for forks, a trunk's once. A completion that does not fit is prefilled
            again when forked.
        prompt_tokens: The longest prompt to expect, and `image_tokens` the largest image. They set the smallest
            buckets, so that a run compiles few shapes.
        refills: Whether to expect more branches than slots. A group's last branch then holds its trunk's row while
            its other slots refill, so the table has twice the rows that fill the slots.
    """

    slots: int = 16
    chunk: int = 64
    prefill_tokens: int = 4096
    kept_tokens: int = 65536
    prompt_tokens: int = SHORTEST
    image_tokens: int = 16
    refills: bool = True

    def table_shape(self, branches: int, longest: int) -> tuple[int, int]:
        """Rows and their length. Only the filled part of a row is read, so a long row costs memory but no time."""
        rows, shortest = (1 + self.refills) * math.ceil(self.slots / branches), max(self.prompt_tokens, SHORTEST)
        return min(rows, self.slots), shortest if longest <= shortest else bucket(longest)

    def fork_length(self, max_new_tokens: int) -> int:
        """The trunk that a table holds while completions are kept or forked, so that one table serves every fork."""
        return self.prompt_tokens - 1 + max_new_tokens - 1

    def prefill_shape(self, length: int, image_tokens: int = 0) -> tuple[int, int, int]:
        """Rows, their length, and the image tokens in each."""
        length = bucket(length, max(self.prompt_tokens // 8, SHORTEST))
        return max(self.prefill_tokens // length, 1), length, min(bucket(image_tokens, self.image_tokens), length)


class Sampler:
    """Samples from one set of weights. Make a new one after each update: then no cache can outlive its weights.

    All hosts make theirs together, and then each samples alone. Its caches are freed with its last reference, so it
    must be in no cycle of references.
    """

    def __init__(self, policy: LanguageModel, tokenizer: Tokenizer, capacity: Capacity, dtype: DTypeLike) -> None:
        with hosts.together("laying out the weights for decoding"):
            self._policy = for_decoding(policy, dtype)
        self._mesh = mesh_under(self._policy)
        self._everywhere = NamedSharding(self._mesh, jax.P())
        self._way, self._views = best_way(self._policy, self._mesh, capacity.slots), views_of(self._policy)
        self._stops = np.isin(np.arange(len(tokenizer.allowed)), list(tokenizer.stop_ids))
        self._vocabulary = self._put((tokenizer.allowed, self._stops))
        self._capacity = capacity
        self._caches: dict[str, tuple[tuple[int, int], Cache]] = {}  # Those of the last call, and their shapes.
        self._kept = Kept(self._policy, capacity.kept_tokens, self._everywhere)
        self.prefilled_tokens = 0

    def sample(
        self,
        requests: Sequence[Request],
        decoding: Decoding,
        progress: Callable[[int], object] = int,
        on_end: Callable[[Request, int, Completion], object] = lambda request, branch, completion: None,
    ) -> list[list[Completion]]:
        """Each request's completions.

        `on_end` is given each completion soon after it ends, and `progress` is told how many more have ended after each
        chunk. Both are called in this thread, while the device decodes the next chunk.
        """
        if not requests:
            return []
        # Short trunks first: they tend to have the most left to generate, and like lengths waste the least reading.
        given, requests = requests, sorted(dict.fromkeys(requests), key=lambda request: len(request.trunk))
        completions = {}
        for ended in self._chunks(requests, decoding):
            for request, branch, completion in ended:
                completions[request, branch] = completion
                on_end(request, branch, completion)
            progress(len(ended))
        return [[completions[request, branch] for branch in range(request.branches)] for request in given]

    def _chunks(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[list[Ended]]:
        """The branches that ended in each chunk, yielded once the next chunk is under way."""
        capacity, longest = self._capacity, len(requests[-1].trunk) - 1
        if any(request.keep or request.parent for request in requests):
            longest = max(longest, capacity.fork_length(decoding.max_new_tokens))
        shape = capacity.table_shape(max(request.branches for request in requests), longest)
        shapes = {"trunks": shape, "suffixes": (capacity.slots, decoding.max_new_tokens)}
        trunks, suffixes = self._take_caches(shapes)
        schedule = Schedule(requests, capacity.slots, shape[0], decoding.max_new_tokens)
        prefilled = self._prefill([request for request in requests if request.parent not in self._kept])
        ended: list[Ended] = []
        while not schedule.done:
            hosts.stop_if_asked()
            with jax.set_mesh(self._mesh):
                for request, row in schedule.start_waiting():
                    if request.parent in self._kept:
                        trunks = self._kept.restore(request, trunks, row)
                    else:
                        trunks = programs.insert(trunks, self._put(row), *next(prefilled))
                table, slots, floor = self._put((schedule.table, schedule.slots, schedule.floor))
                settings = (*self._vocabulary, floor, self._views, decoding, capacity.chunk, self._way)
                suffixes, *out = programs.decode(self._policy, trunks, table, suffixes, slots, *settings)
            yield ended
            with jax.set_mesh(self._mesh):
                ended = [self._end(finished, trunks, suffixes) for finished in schedule.advance(*jax.device_get(out))]
        self._caches = {"trunks": (shapes["trunks"], trunks), "suffixes": (shapes["suffixes"], suffixes)}
        yield ended

    def _take_caches(self, shapes: dict[str, tuple[int, int]]) -> list[Cache]:
        """The last call's where they fit, since what they hold is never read. The others are freed first."""
        old = {name: cache for name, (shape, cache) in self._caches.items() if shape == shapes[name]}
        self._caches = {}
        with jax.set_mesh(self._mesh):
            return [old.get(name) or programs.empty_cache(self._policy, *shape) for name, shape in shapes.items()]

    def _end(self, finished: Finished, trunks: Cache, suffixes: Cache) -> Ended:
        request, tokens = finished.request, finished.tokens
        if not np.isfinite(tokens.logprobs).all():
            raise FloatingPointError("The model's logits are not finite: its weights have diverged")
        completion = Completion(request.trunk, *tokens, truncated=not self._stops[tokens.ids[-1]])
        if request.keep:
            self._kept.add(completion, trunks, finished.row, suffixes, finished.slot)
        return request, finished.branch, completion

    def _put(self, tree: Any) -> Any:
        return jax.device_put(tree, self._everywhere)

    def _prefill(self, requests: Sequence[Request]) -> Iterator[tuple[Cache, jax.Array]]:
        """Prefills a batch of trunks of like length whenever the last one is used up, and so freed."""
        largest = max(len(request.trunk.image_at) for request in requests)
        trunks = (request.trunk for request in requests)
        shapes = itertools.groupby(trunks, lambda trunk: self._capacity.prefill_shape(len(trunk) - 1, largest))
        for (size, length, image_tokens), alike in shapes:
            while batch := list(itertools.islice(alike, size)):
                rows = [empty_row(length, image_tokens, batch[0]) for _ in range(size)]
                for row, trunk in zip(rows, batch, strict=False):
                    self.prefilled_tokens += write_trunk(row, trunk).stop
                caches = [programs.prefill(self._policy, self._put(stack(rows)), bool(self._views))] * len(batch)
                yield from ((caches.pop(), self._put(row)) for row in range(len(batch)))
