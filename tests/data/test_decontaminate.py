import dataclasses
import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from cegrpo.data import decontaminate, sources
from cegrpo.types import Problem

LONG = "In triangle ABC, angle A = 80.0, AB = x + 2 and DE parallel BC. Find the size of angle CED."


def diagram(seed):
    """A triangle and a chord in the same circle as all the others."""
    image = Image.new("L", (160, 140), "white")
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, 5)
    points = [(80 + 60 * np.cos(angle), 70 + 60 * np.sin(angle)) for angle in angles]
    draw = ImageDraw.Draw(image)
    draw.line([*points[:3], points[0], *points[3:]], fill="black", width=2)
    draw.ellipse((20, 10, 140, 130), outline="black")
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def found(problem, *evaluation):
    [pairs] = decontaminate.Index(("test", other) for other in evaluation).pairs([problem])
    return [(pair.against_id, pair.by, pair.same_answer) for pair in pairs]


def rotated(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)


COPIES = {
    "half the size, as JPEG": lambda image: saved(image.resize((80, 70)), "JPEG", quality=60),
    "three times the size": lambda image: saved(image.resize((480, 420)), "WEBP"),
    "squared": lambda image: saved(image.resize((224, 224))),
    "black on transparent": lambda image: saved(
        Image.merge("LA", [Image.new("L", image.size), ImageOps.invert(image)])
    ),
    "16 bits": lambda image: saved(Image.fromarray(np.asarray(image).astype(np.uint16) * 200 + 9000)),
    "CMYK": lambda image: saved(image.convert("CMYK"), "JPEG"),
    "turned by EXIF": rotated,
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_of_an_image_is_found_among_diagrams_like_it(copy):
    evaluation = [Problem(str(seed), saved(diagram(seed)), "Find x.", str(seed)) for seed in range(12)]
    assert found(Problem("a", COPIES[copy](diagram(3)), "Find y.", "99"), *evaluation) == [("3", "image", False)]


@pytest.mark.parametrize(
    ("question", "answer", "repeats"),
    [("∠A=40°. Find ∠B.", "3*sqrt(3)", True), ("∠A=40°. Find ∠B.", "7", False), ("∠A=41°. Find ∠B.", "3√3", False)],
)
def test_a_reframed_figure_needs_the_same_numbers_and_answer(question, answer, repeats):
    original = Problem("e", saved(diagram(1)), "If angle 1 = 40.0, angle 2 is ()", "B", ("7", "3√{3}"))
    padded = saved(ImageOps.expand(diagram(1), (60, 0, 5, 30), "white"))
    assert found(Problem("a", padded, question, answer), original) == [("e", "figure", True)] * repeats


@pytest.mark.parametrize(
    ("question", "repeats"),
    [
        (r"in $\triangle ABC$, $\angle A=80^\circ$, $AB=x+2$ and $DE \parallel BC$. Find the size of $\angle CED$", 1),
        ("In △ABC，∠A＝80°, AB = x + 2 and DE∥BC.\nFind the size of ∠CED", 1),
        (LONG.replace("80.0", "8.0"), 0),
        (LONG.replace("+", "-"), 0),
        (LONG.replace("CED", "BDE"), 0),
    ],
)
def test_text_repeats_in_any_notation_but_not_with_other_values(question, repeats):
    pairs = found(Problem("a", saved(diagram(1)), question, "1"), Problem("e", saved(diagram(2)), LONG, "1"))
    assert pairs == [("e", "text", True)] * repeats


def test_a_stock_phrase_repeats_only_where_it_is_the_whole_problem():
    phrase = "Find x. Assume that segments that appear to be tangent are tangent."
    assert not found(Problem("a", saved(diagram(1)), phrase, "4"), Problem("e", saved(diagram(2)), phrase, "4"))
    assert found(Problem("a", None, "2 + 2?", "4"), Problem("e", None, "2+2", "4")) == [("e", "text", True)]


@pytest.mark.parametrize("size", [(1, 1), (300, 1), (50, 50)])
def test_blank_images_repeat_nothing(size):
    blank = saved(Image.new("RGB", size, "white"))
    assert not found(Problem("a", blank, "Find x.", "1"), Problem("e", blank, "Find y.", "1"))


def test_pairs_by_image_are_bounded():
    image = saved(diagram(0))
    many = [Problem(str(number), image, "Find x.", "1") for number in range(decontaminate.MAX_PAIRS + 5)]
    assert len(found(many[0], *many)) == decontaminate.MAX_PAIRS


@pytest.mark.slow
def test_formalgeo7k_at_half_size_against_geoqa(shared_data):
    def halved(problem):
        image = Image.open(problem.image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return dataclasses.replace(problem, image=saved(image.resize((image.width // 2, image.height // 2)), "JPEG"))

    training, _ = sources.read(f"formalgeo7k:{shared_data / 'formalgeo7k'}")
    index = decontaminate.Index(("geoqa", problem) for problem in sources.read(f"geoqa:{shared_data / 'geoqa'}")[0])
    ties = json.loads((shared_data / "formalgeo7k/eval_overlap.json").read_text())["geoqa_test_same_image"]
    listed = {(problem.id, str(other)) for problem in training for other in ties.get(problem.id, [])}
    # Model-labelled: the list lacks these, each the same problem restated.
    restated = {("3151", "41"), ("3351", "704"), ("3651", "446"), ("4851", "304"), ("5151", "439"), ("5151", "665")}
    pairs = {(pair.id, pair.against_id) for pairs in index.pairs(list(map(halved, training))) for pair in pairs}
    assert len({id for id, _ in pairs & listed}) == 28
    assert len(pairs - listed - restated) <= 2
