import ast
import itertools
import json
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cegrpo.data.sources import read
from cegrpo.runtime.errors import DataError
from cegrpo.synthesis.geometry3k.drawing import polylines
from cegrpo.synthesis.geometry3k.traces import geometry3k_traces
from cegrpo.tasks.geometry.trace import parse
from cegrpo.tasks.sandbox import Sandbox
from cegrpo.tasks.scorer import Scorer
from cegrpo.types import Problem

RIGHT_ANGLE = [
    "Perpendicular(Line(A, B), Line(C, B))",
    "Equals(LengthOf(Line(A, B)), 6)",
    "Equals(LengthOf(Line(C, B)), 8)",
]
CIRCLE = {
    "point_positions": {"O": [100, 100], "A": [149.5, 100], "B": [100, 50.5]},
    "line_instances": ["AB"],
    "circle_instances": ["O"],
    "diagram_logic_form": [
        "PointLiesOnCircle(A, Circle(O, radius_0_0))",
        "PointLiesOnCircle(B, Circle(O, radius_0_0))",
        "Equals(MeasureOf(Arc(A, B)), x)",
    ],
    "dissolved_text_logic_form": ["Find(x)"],
}
AWKWARD = "$\\frac{1}{\"2'}$ # \\"
SOLUTION = {
    "source": "Geometry3k-7",
    "construction_cdl": ["Shape(AB,BC,CA)"],
    "text_cdl": ["Equal(LengthOfLine(BA),6)", "Equal(MeasureOfAngle(CAB),2*x+3)"],
    "image_cdl": [],
    "theorem_seqs": ["triangle_property_angle_sum(1,ABC)", "sine_theorem(1,ABC)", "sine_theorem(1,BCA)"],
}


@pytest.fixture(scope="module")
def scorer():
    with Sandbox(workers=1) as sandbox:
        yield Scorer(sandbox)


@pytest.fixture
def convert(write_geometry3k, tmp_path):
    """The trace of one annotation, or the reason that it has none."""

    def convert(solution=None, **annotation):
        write_geometry3k(**annotation)
        theorems = tmp_path / "theorems.jsonl"
        theorems.write_text(json.dumps(solution))
        traced, skipped = geometry3k_traces(read(f"geometry3k:{tmp_path}")[0], theorems if solution else None)
        return traced[0].trace if traced else skipped[0].reason

    return convert


def bodies(trace, kind):
    return [event.body for event in parse(trace).events if event.kind == kind]


def test_a_worked_triangle(convert):
    assert convert().splitlines() == [
        "<perception>",
        "1: import matplotlib.pyplot as plt",
        "2: A, B, C = (0, 75), (0, 0), (99, 0)",
        '3: plt.plot(*zip(A, B, C, A), "k-")',
        '4: for n, p in zip("ABC", [A, B, C]): plt.text(*p, n)',
        '5: plt.text(0, 38, "6")  # AB',
        '6: plt.text(4, 66, "(2x+3)°")  # angle BAC',
        '7: plt.axis("off")',
        "</perception>",
        "PLAN: Find AC.",
        '<action type="reference">',
        '5: plt.text(0, 38, "6")  # AB',
        '6: plt.text(4, 66, "(2x+3)°")  # angle BAC',
        "</action>",
        '<action type="auxiliary">',
        'plt.plot(*zip(A, C), "r-")',
        "</action>",
        "<think>AB = 6, angle BAC = (2x+3)°.</think>",
        "<answer>C</answer>",
    ]


@pytest.mark.parametrize(
    ("a_y", "code"),
    [
        (20, "set_frame(B, C)\nB, C, A = (0, 0), (8, 0), (0, 6)"),
        (320, "set_frame(B, A)\nB, A, C = (0, 0), (6, 0), (0, 8)"),
    ],
)
def test_a_frame_on_a_right_angle_does_not_mirror_the_figure(convert, a_y, code):
    positions = {"A": [10, a_y], "B": [10, 170], "C": [208, 170]}
    assert bodies(convert(point_positions=positions, diagram_logic_form=RIGHT_ANGLE), "coordinate") == [code]


def test_a_circle_fills_the_range_and_an_arc_is_shown_by_its_radii(convert):
    trace = convert(**CIRCLE)
    assert "A, B, O = (99, 50), (50, 99), (50, 50)" in trace
    assert "plt.Circle(O, 49, fill=False)" in trace
    assert 'plt.text(85, 85, "x°")  # arc AB' in trace
    assert bodies(trace, "auxiliary") == ['plt.plot(*zip(A, O, B), "r-")']


def test_the_pieces_of_a_line_are_drawn_once(convert):
    trace = convert(
        point_positions={"A": [0, 0], "B": [50, 4], "C": [99, 0]},
        diagram_logic_form=["PointLiesOnLine(B, Line(C, A))", "PointLiesOnLine(Z, Line(C, A))"],
    )
    assert [line for line in parse(trace).perception if "k-" in line] == ['plt.plot(*zip(A, C), "k-")']


def test_the_labels_at_the_target_are_cited(convert):
    forms = [f"Equals(LengthOf(Line({a}, {b})), {n})" for n, (a, b) in enumerate(["BD", "AB", "CB", "AC"], 1)]
    positions = {"A": [0, 0], "B": [0, 9], "C": [9, 9], "D": [5, 20]}
    trace = convert(point_positions=positions, diagram_logic_form=forms)
    assert [line[-2:] for line in bodies(trace, "reference")[0].splitlines()] == ["AB", "CB", "AC"]


@given(st.sets(st.sampled_from(["".join(pair) for pair in itertools.combinations("ABCDEFG", 2)])))
def test_polylines_draw_exactly_the_segments_with_one_walk_for_each_connected_set(segments):
    walks = polylines(sorted(segments))
    assert {"".join(sorted(step)) for walk in walks for step in itertools.pairwise(walk)} == segments
    assert all(set(a).isdisjoint(b) for a, b in itertools.combinations(walks, 2))


def test_label_text_stays_text(convert):
    trace = convert(diagram_logic_form=[f"Equals(LengthOf(Line(A, B)), {AWKWARD})"])
    call = ast.parse(parse(trace).perception[4], mode="eval").body
    assert call.args[2].value == AWKWARD.replace("$", "\\$")


@pytest.mark.parametrize(
    "annotation",
    [
        {},
        CIRCLE,
        {"diagram_logic_form": RIGHT_ANGLE},
        {"diagram_logic_form": [f"Equals(LengthOf(Line(A, B)), {AWKWARD})"]},
        {"diagram_logic_form": [], "dissolved_text_logic_form": []},
        {"dissolved_text_logic_form": ["Find(y)"]},
        {"solution": SOLUTION},
    ],
)
def test_each_kind_of_trace_earns_the_full_reward(convert, scorer, annotation):
    [score] = scorer.score_all([(convert(**annotation), Problem("7", None, "Find AC.", "C", ("7", "8", "10", "14")))])
    assert score.total == pytest.approx(1.3)


@pytest.mark.parametrize(
    ("annotation", "reason"),
    [
        ({"line_instances": ["AB", "AZ"]}, "point without a position: Z"),
        ({"diagram_logic_form": ["Equals(LengthOf(Line(A, Z)), 3)"]}, "point without a position: Z"),
        ({"line_instances": ["AB'"]}, "point not named by one capital"),
        ({"line_instances": []}, "no lines or circles"),
        ({"line_instances": "AB"}, "not a list of strings"),
        ({"point_positions": None}, "does not map names"),
        ({"point_positions": {name: [1, 1] for name in "ABC"}}, "all are at one position"),
        ({"circle_instances": ["A"]}, "circle without a point"),
        ({"diagram_logic_form": ["PointLiesOnLine(A, Line(B, C))"]}, "A is far from line BC"),
        ({"diagram_logic_form": [f"PointLiesOnCircle({p}, Circle(B, r))" for p in "ABC"]}, "far from circle B"),
        ({"diagram_logic_form": ["Perpendicular(Line(A, C), Line(C, B))"]}, "drawn at 37°"),
        ({"diagram_logic_form": ["Similar(Triangle(A, B, C), Triangle(C, B, A))"]}, "unknown logic form"),
        ({"diagram_logic_form": ["Equals(LengthOf(Line(A, B)), </think>)"]}, "looks like a tag"),
    ],
)
def test_a_faulty_annotation_is_skipped_with_its_reason(convert, annotation, reason):
    assert reason in convert(**annotation)


def test_problems_with_no_annotation_are_skipped(write_geometry3k, tmp_path):
    (write_geometry3k() / "logic_form.json").unlink()
    traced, skipped = geometry3k_traces([*read(f"geometry3k:{tmp_path}")[0], Problem("q", None, "?", "1")])
    assert traced == []
    assert [row.reason for row in skipped] == [
        "logic_form.json: No such file or directory",
        "not read from Geometry3K's folders",
    ]


def test_theorems_become_the_thinking(convert):
    assert bodies(convert(SOLUTION), "think") == ["Triangle angle sum: ABC.", "Sine theorem: ABC and BCA."]


@pytest.mark.parametrize(
    "change",
    [
        {"source": "Geometry3k-70"},
        {"theorem_seqs": []},
        {"theorem_seqs": ["sine_theorem(1,ABD)"]},
        {"construction_cdl": ["Shape(AB,BD,DA)"]},
        {"construction_cdl": ["Collinear(ABC)"]},
        {"construction_cdl": ["Cocircular(A,BC)"]},
        {"text_cdl": ["Equal(LengthOfLine(BC),6)"]},
        {"text_cdl": ["Equal(MeasureOfAngle(ABC),2*x+3)"]},
    ],
)
def test_theorems_about_another_figure_are_left_out(convert, change):
    assert bodies(convert(SOLUTION | change), "think") == ["AB = 6, angle BAC = (2x+3)°."]


def test_theorems_that_need_a_segment_not_drawn_are_left_out(convert):
    assert "Sine" not in convert(SOLUTION, line_instances=["AB", "BC"])


@pytest.mark.parametrize(
    ("change", "message"), [({"source": "GeoQA-7"}, "no FormalGeo7K record"), ({"theorem_seqs": 3}, "line 1")]
)
def test_an_unusable_theorem_file_is_an_error(convert, change, message):
    with pytest.raises(DataError, match=message):
        convert(SOLUTION | change)


@pytest.mark.slow
def test_real_annotations_give_short_traces_with_the_full_reward(shared_data, scorer):
    problems, _ = read(f"geometry3k:{shared_data / 'geometry3k'}", "train")
    plain, skipped = geometry3k_traces(problems)
    linked, _ = geometry3k_traces(problems, shared_data / "formalgeo7k" / "linked_to_geometry3k.jsonl")
    assert len(plain) >= 370 and len(plain) + len(skipped) == len(problems)
    assert statistics.median(len(problem.trace) for problem in plain) < 750
    assert sum(a.trace != b.trace for a, b in zip(plain, linked, strict=True)) >= 290
    scores = scorer.score_all([(problem.trace, problem) for problem in linked[::9][:40]])
    assert [score.total for score in scores] == pytest.approx([1.3] * 40)
