"""What holds for the grader on any text."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import mpmath
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cegrpo.tasks.grading import MAX_LENGTH, grade
from cegrpo.tasks.grading.answer import read_answer

quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
PIECES = [
    *"0129.,;:=<≤≈±+-*/^_()[]{}|√π∠°'%²½①xmAB \n\\$或",
    *[
        "\\frac",
        "\\sqrt[",
        "\\text{",
        "\\boxed{",
        "sin",
        "tan^{-1}",
        "ln",
        "exp",
        "cm",
        " or ",
        " is ",
        "Answer:",
        "(1)",
        *["N", "W", ">", "∈", "inf", "domain", " on ", " g", "acos("],
    ],
]
texts = st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.text(max_size=30)


def combine(parts):
    (a_latex, a_plain, a), sign, (b_latex, b_plain, b) = parts
    if sign == "/" and b:
        return rf"\dfrac{{{a_latex}}}{{{b_latex}}}", f"({a_plain})÷({b_plain})", a / b
    if sign == "*":
        return rf"\left({a_latex}\right)\left({b_latex}\right)", f"({a_plain})×({b_plain})", a * b
    return rf"{a_latex} - \left({b_latex}\right)", f"{a_plain}−({b_plain})", a - b


# Each is (LaTeX, Unicode, exact value).
arithmetic = st.recursive(
    st.integers(0, 99).map(lambda n: (str(n), str(n), Fraction(n))),
    lambda inner: st.tuples(inner, st.sampled_from("-*/"), inner).map(combine),
    max_leaves=6,
)


@quick
@given(texts, texts, st.lists(texts, min_size=1, max_size=3))
def test_any_text_gets_a_verdict(prediction, reference, choices):
    assert isinstance(grade(prediction, reference), bool)
    assert isinstance(grade(prediction, "A", choices), bool)


@quick
@given(texts, texts)
def test_a_reference_matches_itself(before, after):
    assert grade(f"{before}3{after}", f"{before}3{after}")


@quick
@given(arithmetic)
def test_arithmetic_agrees_with_exact_fractions(case):
    *forms, value = case
    for form in forms:
        assert grade(form, str(value), tolerance=0)
        assert not grade(form, str(value * Fraction(102, 100) or 1))


@quick
@given(st.integers(1, 999), st.integers(1, 999), st.sampled_from([" or ", ", ", "或", " and ", "; ", "\n", " "]))
def test_a_hedge_earns_neither_answer(a, step, joint):
    values = [str(a), str(a + step)]
    for reference, letter in zip(values, "AB", strict=True):
        assert not grade(joint.join(values), reference)
        assert not grade(joint.join(values), letter, values)
        assert not grade(joint.join("AB"), letter, values)


@pytest.mark.parametrize("length", [390, MAX_LENGTH])
@pytest.mark.parametrize(
    "unit",
    ["(", "{", "9", "9^", "9^{", "√", "exp ", "x+", "x=", "1,", "(1,", "±", "|", "\\frac", "\\boxed{", "a ", "ﷺ"],
)
def test_degenerate_text_is_wrong(unit, length):
    text = unit * (length // len(unit) - 1) + "8"
    assert not grade(text, "3")
    assert not grade(text, "B", ["2", "3"])


@pytest.mark.parametrize("text", ["8^{8^{8^{8}}}", "((9^999)^999)^999", "sin(10^900)", "exp(exp(99))", "√[0.00001]9"])
def test_huge_values_are_not_computed(text):
    assert not grade(f"0 * {text}", "0")


def test_code_is_not_run(tmp_path):
    assert not grade(f"open({str(tmp_path / 'made')!r}, 'w').write('1')", "1")
    assert not list(tmp_path.iterdir())


def test_verdicts_ignore_threads_and_the_global_precision():
    def verdicts(n):
        return grade(f"√{n * n} + π - π", str(n), tolerance=0), grade(f"√{n * n + 1}", str(n), tolerance=0)

    read_answer.cache_clear()
    with mpmath.workdps(2), ThreadPoolExecutor(4) as pool:
        assert set(pool.map(verdicts, range(1000, 1100))) == {(True, False)}


def test_plain_answers_load_no_heavy_library():
    program = (
        "import sys; from cegrpo.tasks.grading import grade;"
        "assert grade('4.0', '4') and grade('B', 'B', ['π', '2π']) and grade('30°', 'A', ['30 degrees', '60 degrees']);"
        "assert not {'jax', 'lark', 'mpmath'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
