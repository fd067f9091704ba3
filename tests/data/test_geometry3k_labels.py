import numpy as np
import pytest
from PIL import Image

from cegrpo.data import geometry3k_labels, sources
from cegrpo.runtime.errors import DataError


@pytest.fixture
def write(write_geometry3k):
    """Writes a diagram with these labels, whose image is the noise of `look`, by default its own."""

    def write(id, *labels, look=None, split="train", named=""):
        folder = write_geometry3k(
            str(id),
            split,
            {"compact_text": f"Find {named}.", "problem_text": f"Find {named}."},
            diagram_logic_form=[f"Equals(LengthOf(Line(A, B)), {label})" for label in labels],
            text_logic_form=[f"Find(Shape({', '.join(named)}))"],
            point_positions={point: [0, 0] for point in named + "AB"},
        )
        noise = np.random.default_rng(look or id).integers(256, size=(32, 32), dtype=np.uint8)
        Image.fromarray(noise).save(folder / "img_diagram.png")
        return folder

    return write


def read(root):
    return {role: sources.read(f"geometry3k_labels:{root}", role=role)[0] for role in ("rl", "validation", "test")}


def test_questions_follow_the_labels_and_no_diagram_is_in_two_splits(write, tmp_path):
    for id in range(1, 31):
        write(id, id + 100, "x", f"{id}.5", 50, "LengthOf(Line(C, D))")
    write(31, 7, 8, look=3, split="test")
    write(32, 104, "x", "4.5", 50, "LengthOf(Line(C, D))", split="test")
    write(33, 7, 8, "2x+1")
    write(34, 7, 7)
    (write(35, 7, 9) / "logic_form.json").write_text("{")
    (write(36, 7, 10) / "img_diagram.png").write_text("no image")

    splits = read(tmp_path)
    diagrams = [int(id) for problems in splits.values() for id in {p.metadata["diagram"] for p in problems}]
    assert sorted(diagrams) == list(range(1, 31))
    for id in diagrams:
        own = [problem for problems in splits.values() for problem in problems if problem.id.startswith(f"{id}-")]
        assert [problem.answer for problem in own] == ["Yes", "No"] * 2
        for problem in own:
            shown = problem.question.split()[3] in (str(id + 100), f"{id}.5", "50")
            assert problem.answer == ("Yes" if shown else "No")


def test_a_point_that_may_be_bare_is_not_asked_about(write, tmp_path):
    write(1, named="PQ")
    write(2, named="AR")
    rows = [row for split in geometry3k_labels.SPLITS for row in geometry3k_labels.rows(tmp_path, split, None)]
    asked = {problem.id: problem.answer for problem in rows}
    assert {id: answer for id, answer in asked.items() if id.startswith("2")} == {
        "2-A": "Yes",
        "2-R": "Yes",
        "2-P": "No",
        "2-Q": "No",
    }
    assert asked["1-R"] == "No" and "1-A" not in asked


def test_a_folder_with_nothing_to_ask_about_is_refused(write, tmp_path):
    write(1, "x", 4)
    with pytest.raises(DataError, match="two letters or two numbers"):
        read(tmp_path)
