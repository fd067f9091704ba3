"""The host's books on which branch runs in which slot, and which trunk lies in which row of the table."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from cegrpo.sampling.cache import Table
from cegrpo.sampling.programs import Chunk, Slots
from cegrpo.sampling.requests import Request


@dataclasses.dataclass(frozen=True)
class Finished:
    request: Request
    branch: int
    slot: int
    row: int
    tokens: Chunk


class Schedule:
    """Starts branches in the order of their requests, each as soon as there is a slot, and a row for its trunk."""

    def __init__(self, requests: Sequence[Request], slots: int, rows: int, max_new_tokens: int) -> None:
        self._requests = requests
        self._max_new_tokens = max_new_tokens
        self._waiting = collections.deque((i, b) for i, request in enumerate(requests) for b in range(request.branches))
        self._unfinished = [request.branches for request in requests]
        self._running: dict[int, tuple[int, list[Chunk]]] = {}  # By slot: the request, and the tokens so far.
        self._rows: dict[int, int] = {}  # By request.
        self._free_rows = list(range(rows))

        def zeros(*shape: int) -> np.ndarray:
            return np.zeros(shape, np.int32)

        axes = requests[0].trunk.positions.shape[1]
        self.table = Table(zeros(rows), zeros(rows, max(self._unfinished)), zeros(slots), zeros(slots))
        self.slots = Slots(
            token=zeros(slots),
            position=zeros(slots, axes),
            generated=zeros(slots),
            limit=zeros(slots),
            live=np.zeros(slots, bool),
            key=np.zeros((slots, 2), np.uint32),
        )

    @property
    def done(self) -> bool:
        return not self._waiting and not self._running

    @property
    def floor(self) -> np.int32:
        """A chunk ends early once this few slots are live, so that waiting branches need not watch idle slots."""
        return np.int32(max(len(self._running) - max(len(self.slots.live) // 8, 1), 0) if self._waiting else 0)

    def start_waiting(self) -> Iterator[tuple[Request, int]]:
        """Fills free slots. Yields each request that starts, with the row that its trunk must be written to."""
        for slot in np.flatnonzero(~self.slots.live).tolist():
            if not self._waiting:
                return
            index, branch = self._waiting[0]
            request = self._requests[index]
            if index not in self._rows:
                if not self._free_rows:
                    return
                self._rows[index] = self._free_rows.pop()
                yield request, self._rows[index]
            self._waiting.popleft()
            self._running[slot] = (index, [])
            row, table, slots = self._rows[index], self.table, self.slots
            table.lengths[row], table.readers[row, branch] = len(request.trunk) - 1, slot
            table.trunk[slot], table.branch[slot] = row, branch
            slots.token[slot], slots.position[slot] = request.trunk.ids[-1], request.trunk.positions[-1]
            slots.generated[slot], slots.live[slot] = 0, True
            slots.limit[slot] = min(request.max_new_tokens or self._max_new_tokens, self._max_new_tokens)
            slots.key[slot] = np.random.SeedSequence(request.seed, spawn_key=(branch,)).generate_state(2)

    def advance(self, slots: Slots, chunk: Chunk) -> list[Finished]:
        """Takes in a decoded chunk, and frees the slots and rows of the branches that ended in it."""
        grown = slots.generated - self.slots.generated
        self.slots = Slots(*map(np.array, slots))
        finished = []
        for slot, (index, parts) in list(self._running.items()):
            parts.append(Chunk(*(array[: grown[slot], slot] for array in chunk)))
            if not slots.live[slot]:
                tokens, row = Chunk(*map(np.concatenate, zip(*parts, strict=True))), self._rows[index]
                finished.append(Finished(self._requests[index], int(self.table.branch[slot]), slot, row, tokens))
                del self._running[slot]
                self._unfinished[index] -= 1
                if not self._unfinished[index]:
                    self.table.lengths[row] = 0
                    self._free_rows.append(row)
        return finished
