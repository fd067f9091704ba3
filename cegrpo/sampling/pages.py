"""The host's count of who holds each page of a replica's cache."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Page(NamedTuple):
    number: int
    filled: int


class PagePool:
    """A page is free once its last holder has released it."""

    def __init__(self, size: int) -> None:
        self._free = list(reversed(range(size)))
        self._holders = [0] * size

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return len(self._holders) - len(self._free)

    def take(self, count: int) -> list[int]:
        numbers = [self._free.pop() for _ in range(count)]
        self.share(numbers)
        return numbers

    def share(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._holders[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._holders[number] -= 1
            if not self._holders[number]:
                self._free.append(number)


def numbers_of(pages: Iterable[Page]) -> list[int]:
    return [page.number for page in pages]


def filled_with(numbers: Sequence[int], tokens: int, page_tokens: int) -> list[Page]:
    """Those of the numbered pages that a run of `tokens` reaches."""
    return first_tokens([Page(number, page_tokens) for number in numbers], tokens)


def first_tokens(pages: Sequence[Page], tokens: int) -> list[Page]:
    """The pages of a sequence's first `tokens`. The last one may hold more, which are not to be read."""
    taken = []
    for page in pages:
        if tokens <= 0:
            break
        taken.append(Page(page.number, min(page.filled, tokens)))
        tokens -= page.filled
    return taken
