"""Where a response's events lie among its sampled tokens.

Tags merge with their neighbours when tokenized, so they are found in the bytes and mapped back to the sampled ids.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from cegrpo.protocol.trace import Event, parse


@dataclass(frozen=True)
class Span:
    """The tokens `ids[start:end]` that hold any byte of an event, so `ids[:start]` ends at or before its tag.

    Two events share a token where one token holds the end of one and the start of the next.
    """

    kind: str
    start: int
    end: int


def event_spans(
    pieces: Sequence[bytes], read: Callable[[str], Sequence[Event]] = lambda text: parse(text).events
) -> list[Span]:
    """The span of each event that `read` finds, in order, given each token's bytes. Raises what `read` raises."""
    # Unlike U+FFFD, an escaped byte encodes back to one byte. The parser treats the two alike.
    text = b"".join(pieces).decode("utf-8", "surrogateescape")
    token_ends = list(accumulate(map(len, pieces)))
    spans = []
    character = byte = 0
    for event in read(text):
        first_byte = byte + _byte_length(text[character : event.start])
        character, byte = event.end, first_byte + _byte_length(text[event.start : event.end])
        spans.append(Span(event.kind, bisect_right(token_ends, first_byte), bisect_right(token_ends, byte - 1) + 1))
    return spans


def _byte_length(text: str) -> int:
    return len(text.encode("utf-8", "surrogateescape"))
