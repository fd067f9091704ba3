"""The playground's figures, and the rules that relate the angles and lengths in each.

An angle is named by three points and a length by two. Diagrams are sketches on a grid of whole numbers. They are not
to scale, but an angle that is labelled acute or obtuse is drawn so.
"""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Theorem:
    """A way to compute a value, and what the teacher tends to use in its place."""

    name: str
    formula: str
    compute: Callable[..., float]
    mistaken_for: "Theorem | None" = None


STRAIGHT = Theorem("Straight line", "180-{}", lambda a: 180 - a)
TRIANGLE = Theorem("Triangle sum", "180-{}-{}", lambda a, b: 180 - a - b)
ALTERNATE = Theorem("Alternate angles", "{}", lambda a: a)
BASE = Theorem("Base angles", "{}", lambda a: a)
SUM = Theorem("Sum of parts", "{}+{}", lambda a, b: a + b)
REST = Theorem("Remaining part", "{}-{}", lambda a, b: a - b)
HALF = Theorem("Midpoint", "{}/2", lambda a: a / 2)
VERTICAL = Theorem("Vertical angles", "{}", lambda a: a, mistaken_for=STRAIGHT)
COINTERIOR = Theorem("Co-interior angles", "180-{}", lambda a: 180 - a, mistaken_for=ALTERNATE)
APEX = Theorem("Apex to base", "(180-{})/2", lambda a: (180 - a) / 2, mistaken_for=BASE)
THEOREMS = (STRAIGHT, TRIANGLE, ALTERNATE, BASE, SUM, REST, HALF, VERTICAL, COINTERIOR, APEX)


@dataclasses.dataclass(frozen=True)
class Rule:
    target: str
    theorem: Theorem
    inputs: tuple[str, ...]


def rule(target: str, theorem: Theorem, *inputs: str) -> list[Rule]:
    return [Rule(target, theorem, inputs)]


def mutual(theorem: Theorem, *names: str) -> list[Rule]:
    """The rules that give any one of `names` from the others."""
    return [Rule(name, theorem, tuple(other for other in names if other != name)) for name in names]


@dataclasses.dataclass(frozen=True, eq=False)
class Figure:
    """A diagram and what may be asked of it.

    Attributes:
        paths: Polylines, by the names of their points.
        facts: What the question states.
        tasks: For each set of labelled values, the values that may be asked for.
        construction: The action that its solutions take, where {NAME} is a labelled value. Without one, a solution
            marks what is asked for.
    """

    name: str
    family: str
    points: dict[str, tuple[int, int]]
    paths: tuple[str, ...]
    facts: str
    rules: list[Rule]
    tasks: dict[str, str]
    construction: tuple[str, str] | None = None


_PARALLEL_THROUGH_E = 'F = (E[0] {} 4, E[1])\nplt.plot(*zip(E, F), "k--")'
_ANGLE_AT_E = rule("AEC", SUM, "AEF", "CEF") + rule("CEF", REST, "AEC", "AEF")

FIGURES = (
    Figure(
        "triangle",
        "angle chasing",
        {"A": (6, 11), "B": (3, 2), "C": (9, 2), "D": (12, 2), "E": (0, 2)},
        ("ED", "BAC"),
        "",
        mutual(STRAIGHT, "ABC", "ABE") + mutual(STRAIGHT, "ACB", "ACD") + mutual(TRIANGLE, "BAC", "ABC", "ACB"),
        {"BAC ABC": "ACB ACD", "ABE ACD": "ABC BAC", "BAC ACD": "ABC ABE"},
    ),
    Figure(
        "bowtie",
        "angle chasing",
        {"A": (3, 11), "B": (9, 11), "C": (2, 1), "D": (10, 1), "E": (12, 1), "F": (0, 11), "G": (12, 11), "O": (6, 7)},
        ("FG", "AOD", "BOCE"),
        "",
        mutual(STRAIGHT, "OAB", "OAF")
        + mutual(STRAIGHT, "OBA", "OBG")
        + mutual(STRAIGHT, "ODC", "ODE")
        + mutual(TRIANGLE, "OAB", "OBA", "AOB")
        + mutual(VERTICAL, "AOB", "COD")
        + mutual(TRIANGLE, "COD", "OCD", "ODC"),
        {"OAF OBG OCD": "AOB COD ODC ODE", "AOB OCD": "COD ODC ODE"},
    ),
    Figure(
        "zigzag",
        "parallels",
        {"A": (1, 11), "B": (12, 11), "C": (1, 1), "D": (12, 1), "E": (8, 6)},
        ("BAECD",),
        "AB is parallel to CD.",
        mutual(ALTERNATE, "BAE", "AEF") + mutual(ALTERNATE, "DCE", "CEF") + _ANGLE_AT_E,
        {"BAE DCE": "AEC", "BAE AEC": "DCE"},
        ("auxiliary", _PARALLEL_THROUGH_E.format("-")),
    ),
    Figure(
        "arrow",
        "parallels",
        {"A": (6, 11), "B": (12, 11), "C": (6, 1), "D": (12, 1), "E": (1, 6)},
        ("BAECD",),
        "AB is parallel to CD.",
        mutual(COINTERIOR, "BAE", "AEF") + mutual(COINTERIOR, "DCE", "CEF") + _ANGLE_AT_E,
        {"BAE DCE": "AEC"},
        ("auxiliary", _PARALLEL_THROUGH_E.format("+")),
    ),
    Figure(
        "trapezoid",
        "parallels",
        {"A": (2, 10), "B": (9, 10), "C": (12, 2), "D": (0, 2)},
        ("ABCDAC",),
        "AB is parallel to CD.",
        mutual(COINTERIOR, "ADC", "BAD")
        + mutual(COINTERIOR, "ABC", "BCD")
        + mutual(ALTERNATE, "ACD", "BAC")
        + rule("ACB", REST, "BCD", "ACD"),
        {"ADC ABC": "BAD BCD", "ABC ACD": "BAC BCD ACB"},
    ),
    Figure(
        "isosceles",
        "isosceles triangles",
        {"A": (4, 11), "B": (1, 1), "C": (7, 1), "D": (12, 1)},
        ("ABDAC",),
        "AB = AC.",
        rule("ACB", APEX, "BAC")
        + rule("ABC", APEX, "BAC")
        + mutual(BASE, "ABC", "ACB")
        + mutual(STRAIGHT, "ACB", "ACD")
        + mutual(TRIANGLE, "BAC", "ABC", "ACB")
        + mutual(TRIANGLE, "ACD", "ADC", "CAD"),
        {"BAC ADC": "ABC ACB ACD CAD", "ABC ADC": "BAC ACD CAD"},
    ),
    Figure(
        "segments",
        "lengths",
        {"A": (0, 6), "B": (4, 6), "C": (8, 6), "D": (12, 6)},
        ("ABCD",),
        "M is the midpoint of AD.",
        rule("AC", SUM, "AB", "BC")
        + rule("BD", SUM, "BC", "CD")
        + rule("AD", SUM, "AC", "CD")
        + rule("AM", HALF, "AD")
        + rule("BM", REST, "AM", "AB"),
        {"AB BC CD": "BD AM BM"},
        ("coordinate", "set_frame(A, D)\nA, B = (0, 0), ({AB}, 0)"),
    ),
)
