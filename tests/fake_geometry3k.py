"""A fixture that writes Geometry3K as its authors publish it."""

import json

import pytest
from PIL import Image


@pytest.fixture
def write_geometry3k(tmp_path):
    """Writes one problem's folder under tmp_path: a right triangle, unless keywords replace parts of its annotation."""

    def write(id="7", split="train", record=None, **annotation):
        folder = tmp_path / split / id
        folder.mkdir(parents=True)
        Image.new("RGB", (8, 6), "white").save(folder / "img_diagram.png")
        data = {
            "problem_text": "Find A C.",
            "compact_text": "Find AC.",
            "choices": ["7", "2 \\sqrt { 7 }", "10", "14"],
            "compact_choices": ["7", "2\\sqrt{7}", "10", "14"],
            "answer": "C",
            "precise_value": [7, 5.29, 10, 14],
        }
        logic_form = {
            "point_positions": {"A": [10, 20], "B": [10, 170], "C": [208, 170]},
            "line_instances": ["AB", "CB", "AC"],
            "circle_instances": [""],
            "diagram_logic_form": ["Equals(LengthOf(Line(A, B)), 6)", "Equals(MeasureOf(Angle(B, A, C)), 2x+3)"],
            "dissolved_text_logic_form": ["Find(LengthOf(Line(A,C)))"],
        }
        (folder / "data.json").write_text(json.dumps(data | (record or {})))
        (folder / "logic_form.json").write_text(json.dumps(logic_form | annotation))
        return folder

    return write
