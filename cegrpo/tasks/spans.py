"""Where a response's events lie among its sampled tokens.

Tags merge with their neighbours when tokenized, so they are found in the bytes and mapped back to the sampled ids.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate

from cegrpo.tasks.tags import Event
from cegrpo.types import Span


def event_spans(pieces: Sequence[bytes], read: Callable[[str], Sequence[Event]]) -> list[Span]:
    """The span of each event that `read` finds, in order, given each token's bytes. Raises what `read` raises."""
    # Unlike U+FFFD, an escaped byte encodes back to one byte. The parser treats the two alike.
    text = b"".join(pieces).decode("utf-8", "surrogateescape")
    token_ends = list(accumulate(map(len, pieces)))
    spans = []
    character = byte = 0
    for event in read(text):
        first_byte = byte + _byte_length(text[character : event.start])
        character, byte = event.end, first_byte + _byte_length(text[event.start : event.end])
        start, end = bisect_right(token_ends, first_byte), bisect_right(token_ends, byte - 1) + 1
        spans.append(Span(event.kind, start, end, event.body))
    return spans


def tokens_to_match(pieces: Sequence[bytes], pattern: str) -> list[int]:
    """For each match, the fewest tokens that hold all of it, unless that is all of them."""
    text = b"".join(pieces).decode("utf-8", "surrogateescape")
    token_ends = list(accumulate(map(len, pieces)))
    counts, character, byte = set(), 0, 0
    for match in re.finditer(pattern, text):
        character, byte = match.end(), byte + _byte_length(text[character : match.end()])
        counts.add(bisect_left(token_ends, byte) + 1)
    return sorted(counts - {len(pieces)})


def _byte_length(text: str) -> int:
    return len(text.encode("utf-8", "surrogateescape"))
