"""The branch sampler."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from cegrpo import hosts
from cegrpo.rows import empty_row, stack, write_trunk
from cegrpo.sampling import programs
from cegrpo.sampling.cache import Cache
from cegrpo.sampling.layout import for_decoding, mesh_under
from cegrpo.sampling.requests import Completion, Request
from cegrpo.sampling.schedule import Schedule
from cegrpo.sampling.tokens import Decoding
from flaxvlm.encoding import bucket
from flaxvlm.model import LanguageModel
from flaxvlm.tokenizer import Tokenizer

SHORTEST = 64  # The smallest bucket of lengths.


@dataclasses.dataclass(frozen=True)
class Capacity:
    """Sizes that trade memory for speed. None of them changes what is sampled.

    Attributes:
        slots: Branches decoded at once.
        chunk: Tokens decoded between refills of the slots.
        prefill_tokens: Trunk tokens in one prefill, padding included. A longer trunk goes alone.
        kept_tokens: Cache entries kept for forks. A completion that does not fit is prefilled again when forked.
        prompt_tokens: The longest prompt to expect, and `image_tokens` the largest image. They set the smallest
            buckets, so that a run compiles few shapes.
    """

    slots: int = 16
    chunk: int = 64
    prefill_tokens: int = 4096
    kept_tokens: int = 65536
    prompt_tokens: int = SHORTEST
    image_tokens: int = 16

    def table_shape(self, branches: int, longest: int) -> tuple[int, int]:
        """Rows and their length. Only the filled part of a row is read, so a long row costs memory but no time."""
        # Twice the trunks that fill the slots, since a group's last branch holds its row while its other slots refill.
        return min(self.slots, 2 * math.ceil(self.slots / branches)), bucket(longest, max(self.prompt_tokens, SHORTEST))

    def prefill_shape(self, length: int, image_tokens: int = 0) -> tuple[int, int, int]:
        """Rows, their length, and the image tokens in each."""
        length = bucket(length, max(self.prompt_tokens // 8, SHORTEST))
        return max(self.prefill_tokens // length, 1), length, min(bucket(image_tokens, self.image_tokens), length)


class Sampler:
    """Samples from one set of weights. Make a new one after each update: then no cache can outlive its weights.

    All hosts make theirs together, and then each samples alone.
    """

    def __init__(self, policy: LanguageModel, tokenizer: Tokenizer, capacity: Capacity, dtype: DTypeLike) -> None:
        with hosts.together("laying out the weights for decoding"):
            self._policy = for_decoding(policy, dtype)
        self._mesh = mesh_under(self._policy)
        self._allowed, self._stops = tokenizer.allowed, np.zeros_like(tokenizer.allowed)
        self._stops[list(tokenizer.stop_ids)] = True
        self._capacity = capacity
        self._kept: dict[Completion, Cache] = {}
        self._kept_tokens = 0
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

    def _chunks(
        self, requests: Sequence[Request], decoding: Decoding
    ) -> Iterator[list[tuple[Request, int, Completion]]]:
        """The branches that ended in each chunk, yielded once the next chunk is under way."""
        slots, widest = self._capacity.slots, max(request.branches for request in requests)
        rows, length = self._capacity.table_shape(widest, len(requests[-1].trunk) - 1)
        schedule = Schedule(requests, slots, rows, decoding.max_new_tokens)
        with jax.set_mesh(self._mesh):
            trunks = programs.empty_cache(self._policy, rows, length)
            suffixes = programs.empty_cache(self._policy, slots, decoding.max_new_tokens)
        sources = self._trunk_caches(requests)
        settings = (self._allowed, self._stops, decoding, self._capacity.chunk)
        finished: list[tuple[Request, int, Completion]] = []
        while not schedule.done:
            hosts.stop_if_asked()
            with jax.set_mesh(self._mesh):
                for row in schedule.start_waiting():
                    trunks = programs.insert(trunks, row, *next(sources))
                suffixes, *out = programs.decode(
                    self._policy, trunks, schedule.table, suffixes, schedule.slots, *settings
                )
            yield finished
            finished = []
            for ended in schedule.advance(*jax.device_get(out)):
                request, tokens = requests[ended.request], ended.tokens
                if not np.isfinite(tokens.logprobs).all():
                    raise FloatingPointError("The model's logits are not finite: its weights have diverged")
                completion = Completion(request.trunk, *tokens, truncated=not self._stops[tokens.ids[-1]])
                finished.append((request, ended.branch, completion))
                if request.keep:
                    with jax.set_mesh(self._mesh):
                        self._keep(completion, trunks, ended.row, suffixes, ended.slot)
        yield finished

    def _keep(self, completion: Completion, trunks: Cache, row: int, suffixes: Cache, slot: int) -> None:
        length = len(completion.trunk) - 1
        size = bucket(length + len(completion.ids), SHORTEST)
        if self._kept_tokens + size <= self._capacity.kept_tokens:
            self._kept[completion] = programs.join(trunks, row, length, suffixes, slot, size)
            self._kept_tokens += size

    def _trunk_caches(self, requests: Sequence[Request]) -> Iterator[tuple[Cache, int]]:
        """For each request in turn, a cache and the row of it that starts with the request's trunk."""
        kept = [self._kept.get(request.parent) if request.parent else None for request in requests]
        fresh = self._prefill([request for request, cache in zip(requests, kept, strict=True) if cache is None])
        return (next(fresh) if cache is None else (cache, 0) for cache in kept)

    def _prefill(self, requests: Sequence[Request]) -> Iterator[tuple[Cache, int]]:
        """Prefills a batch of trunks of like length whenever the last one is used up."""
        largest = max(len(request.trunk.image_at) for request in requests)
        trunks = (request.trunk for request in requests)
        shapes = itertools.groupby(trunks, lambda trunk: self._capacity.prefill_shape(len(trunk) - 1, largest))
        for (size, length, image_tokens), alike in shapes:
            while batch := list(itertools.islice(alike, size)):
                rows = [empty_row(length, image_tokens, batch[0]) for _ in range(size)]
                for row, trunk in zip(rows, batch, strict=False):
                    self.prefilled_tokens += write_trunk(row, trunk).stop
                cache = programs.prefill(self._policy, stack(rows))
                yield from ((cache, row) for row in range(len(batch)))
