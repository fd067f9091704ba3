import pytest
from PIL import Image

from scripted import write_lines


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def write_rows(tmp_path):
    """Writes a JSON Lines file, beside an image a.png."""
    Image.new("RGB", (8, 8), "white").save(tmp_path / "a.png")
    return lambda name, rows: write_lines(tmp_path / name, rows)


@pytest.fixture
def quiz(write_rows):
    """A file of ten problems, whose ids and answers are 1 to 10."""
    rows = [{"id": n, "image": "a.png", "question": f"Find x{n}.", "answer": n} for n in range(1, 11)]
    return write_rows("quiz.jsonl", rows)
