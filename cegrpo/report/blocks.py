"""A response cut into blocks to show. Unlike the parser it takes any text, and the tags of any task."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from cegrpo.rollout.dump import Record

MAX_CHARACTERS = 60_000  # Of one response, and about twice the paper's 8,192 tokens.
MAX_BLOCKS = 300

_OPENING = re.compile(r"""<([\w-]+)(?:\s+type\s*=\s*["'](\w+)["']\s*)?>""")
_CLOSING = re.compile(r"</([\w-]+)>")
_NUMBERED = re.compile(r"\s*([0-9]{1,6}):(?: |$)")


@dataclasses.dataclass(frozen=True)
class TextBlock:
    """A tagged block, or with a `kind` of "" the text between two. Its text ends at `response[end]`."""

    kind: str
    text: str
    end: int = dataclasses.field(compare=False)
    entropy: float | None = dataclasses.field(default=None, compare=False)
    advantage: float | None = dataclasses.field(default=None, compare=False)
    fault: str | None = dataclasses.field(default=None, compare=False)

    @property
    def lines(self) -> list[tuple[str, str]]:
        """Each line's own number, or "", and the rest of it."""
        matches = ((line, _NUMBERED.match(line)) for line in self.text.split("\n"))
        return [(match[1], line[match.end() :]) if match else ("", line) for line, match in matches]

    @property
    def cites(self) -> list[str]:
        return [number for number, _ in self.lines if number] if self.kind == "reference" else []


def blocks(response: str, events: Sequence[Record], faults: Mapping[int, str], fork: int = 0) -> list[TextBlock]:
    """All of a response, in linear time. Untagged text is also cut at `fork`.

    `events` are as `dump.events` gives them, and `faults` has why an action is invalid, by where its tag starts.
    """
    shown, at = response[:MAX_CHARACTERS], 0
    found: list[TextBlock] = []
    for opening, end in _pairs(shown, {event["kind"] for event in events}):
        if len(found) >= MAX_BLOCKS:
            break
        found += _untagged(shown, at, opening.start(), fork)
        tag, action_type = opening[1], opening[2]
        text = textwrap.dedent(shown[opening.end() : end]).strip("\r\n").rstrip()
        event = next((event for event in events if event["start"] <= opening.end() < event["end"]), {})
        fault = faults.get(opening.start())
        found.append(TextBlock(action_type or tag, text, end, event.get("entropy"), event.get("advantage"), fault))
        at = end + len(f"</{tag}>")
    found += _untagged(shown, at, len(shown), fork)
    if left := len(response) - len(shown):
        found.append(TextBlock("", f"[{left:,} more characters are not shown]", len(response)))
    return found


def _untagged(response: str, start: int, end: int, fork: int) -> Iterator[TextBlock]:
    cuts = [start, fork, end] if start < fork < end else [start, end]
    for first, last in itertools.pairwise(cuts):
        if text := response[first:last].strip():
            yield TextBlock("", text, last)


def _pairs(text: str, kinds: set[str]) -> Iterator[tuple[re.Match[str], int]]:
    """Each opening tag that is closed, and where. If the kinds of its events are known, no other tag counts."""
    last = {closing[1]: closing.start() for closing in _CLOSING.finditer(text)}
    names = kinds | {"perception", "action", "answer"} if kinds else last.keys()
    at = 0
    while opening := _OPENING.search(text, at):
        at = opening.end()
        if opening[1] in names and last.get(opening[1], -1) >= at:
            at = text.index(f"</{opening[1]}>", at)
            yield opening, at
