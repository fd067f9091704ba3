from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cegrpo.tasks.geometry.reward import GEOMETRY
from cegrpo.tasks.geometry.trace import parse
from cegrpo.tasks.spans import event_spans
from cegrpo.tasks.tags import ProtocolError
from cegrpo.types import Span
from examples import TRACE


def decode(pieces):
    return b"".join(pieces).decode(errors="replace")


def test_a_tag_that_begins_inside_a_token_is_cut_before_that_token():
    pieces = [
        *(b"<perception>1: x</perception>PLAN: \xe2", b"\x88\x9a", b".<", b"action type='auxiliary'>a</action"),
        *(b"><", b"action type='reference'>b</action>", b"", b"<think>c</think>", b"<answer>1</answer>", b""),
    ]
    assert event_spans(pieces, GEOMETRY.parse_events) == [
        Span("auxiliary", 2, 5),
        Span("reference", 4, 6),
        Span("think", 7, 8),
    ]
    assert parse(decode(pieces)).plan == "√."


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.randoms(use_true_random=True), st.sampled_from([b"", b"\xff\xfe", b"\xe2\x88", b"\xf0\x9f\x98", b"\xed\xa0\x80"])
)
def test_spans_are_the_tokens_that_hold_each_event(rng, junk):
    data = TRACE.encode().replace(b"<think>", junk + b"<think>" + junk).replace(b"</think>", junk + b"</think>")
    cuts = sorted(rng.choices(range(len(data)), k=rng.randrange(900)))
    pieces = [data[start:end] for start, end in pairwise([0, *cuts, len(data)])]
    owners = [token for token, piece in enumerate(pieces) for _ in piece]
    expected, end = [], 0
    for event in parse(decode(pieces)).events:
        name = b"think" if event.kind == "think" else b"action"
        start = data.index(b"<" + name, end)
        end = data.index(b"</" + name + b">", start) + len(name) + 3
        expected.append(Span(event.kind, owners[start], owners[end - 1] + 1))
    assert event_spans(pieces, GEOMETRY.parse_events) == expected


def test_invalid_structure_has_no_spans():
    with pytest.raises(ProtocolError, match="never closed"):
        event_spans([TRACE.encode()[:-3]], GEOMETRY.parse_events)
