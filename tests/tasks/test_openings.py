"""Where a think is seen to open: a place that no later token can move."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cegrpo.tasks.geometry.reward import GEOMETRY
from cegrpo.tasks.task import FREEFORM

PIECES = [
    b"<",
    b"think",
    b">",
    b">a",
    b"<think>",
    b"</think>",
    b"a",
    b"B",
    b" ",
    b".",
    b". ",
    b"\n",
    b"\xe3\x80",
    b"\x82",
]
STOP = b""


@pytest.mark.parametrize(
    ("task", "pieces", "expected"),
    [
        (GEOMETRY, [b"x", b"<action>", b"<th", b"ink>a", b"b", b"<think>", STOP], [4, 6]),
        (GEOMETRY, [b"\xe2", b"\x88\xa0", b"<think>", b"never closed"], [3]),
        (GEOMETRY, [b"x", b"<think>"], []),
        (FREEFORM, [b"\n", b"It", b" is", b" 3", b".", b"50", b".", b" So", b" x", b":\n\n", b"4", STOP], [8, 10]),
        (FREEFORM, [b"\xe5\xa5\xbd\xe3\x80", b"\x82", b"4", STOP], [2]),
        (FREEFORM, [b"<think>", b"\n", b"1", b".", b" Add", b"\n", b"4", STOP], [6]),
        (FREEFORM, [b"Yes", b".", STOP], []),
    ],
)
def test_worked_by_hand(task, pieces, expected):
    assert task.openings(pieces) == expected


@pytest.mark.parametrize("task", [GEOMETRY, FREEFORM])
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=14))
def test_no_later_token_bears_on_an_opening(task, pieces):
    openings = task.openings([*pieces, STOP])
    for length in range(len(pieces)):
        assert task.openings([*pieces[:length], STOP]) == [at for at in openings if at <= length]
