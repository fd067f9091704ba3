import itertools

import pytest

from cegrpo.playground import teacher
from cegrpo.playground.figures import THEOREMS
from cegrpo.playground.oracle import first_fault
from cegrpo.playground.puzzles import named, puzzles_by_kind

ID = "triangle-BAC70-ABC20-ACD"


def test_the_teachers_first_wrong_event_is_its_first_wrong_step():
    faults = set()
    for puzzle in itertools.chain(*(kind[:8] for kind in puzzles_by_kind("rl"))):
        right, mistaken = puzzle.solve(), puzzle.solve(THEOREMS)
        assert first_fault(puzzle.id, teacher.trace(puzzle, right)) is None
        wrong = [2 + n for n, (ours, true) in enumerate(zip(mistaken, right, strict=True)) if ours.value != true.value]
        faults.add(fault := first_fault(puzzle.id, teacher.trace(puzzle, mistaken)))
        assert fault == min(wrong, default=None), puzzle.id
    assert {None, 2, 5} <= faults


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"70°"', '"60°"', "perception"),
        ("# angle ABC", "# angle ACB", "perception"),
        ('"reference">\n6:', '"reference">\n5:', 0),
        ("zip(A, C, D)", "zip(A, C, Z)", 1),
        ('type="auxiliary"', 'type="coordinate"', 1),
        ("180-70-20=90", "180-70-20=80", 2),
        ("180-70-20=90", "180-70-70=90", 2),
        ("180-70-20=90", "180-70-70=40", 2),
        ("ACB=", "ABC=", 2),
        ("ACB=", "XYZ=", 2),
        ("ACD=180-90=90", "ACD=180-90=", 3),
        ("<answer>90", "<answer>80", "answer"),
        ("ACB=", "BCA=", None),
        ("zip(A, C, D)", "zip(A, B, C)", None),
        ("<think>Triangle", "<think>Straight line: ABE=180-20=160</think>\n<think>Triangle", None),
    ],
)
def test_a_planted_slip_is_found_and_a_true_detour_is_none(old, new, fault):
    trace = teacher.trace(named(ID), named(ID).solve())
    assert old in trace
    assert first_fault(ID, trace.replace(old, new)) == fault
