"""Which options of a multiple-choice question an answer picks."""

import functools
import re
from collections.abc import Sequence
from string import ascii_uppercase

from cegrpo.tasks.grading.answer import read_answer
from cegrpo.tasks.grading.distance import EXACT, distance
from cegrpo.tasks.grading.notation import normalize, spelling, trim

_WORDING = re.compile(
    r"^(?:option|choice|选项?) ?:? ?"
    r"|(?: is (?:correct|the (?:correct |right )?(?:answer|option|choice))|选?项| ?正确)$",
    re.IGNORECASE,
)
_LETTERS = re.compile(r"[A-Z]{1,26}|[(\[{]?[A-Za-z][)\]}]?(?:(?:[ ,;\n和]|and){1,4}[(\[]?[A-Za-z][)\]]?){0,25}")
_LETTER_AND_VALUE = re.compile(
    r"(?:[(\[] ?(?P<a>[A-Za-z]) ?[)\]][.:,]?|(?P<b>[A-Za-z]) ?[.:)]|(?P<c>[A-Z])(?:,| -(?= )|(?=[ \n(])))(?P<after>.+)"
    r"|(?P<before>.+[ \n])(?:\((?:[Oo]ption )?(?P<d>[A-Z])\)|(?:[Oo]ption |选项?)(?P<e>[A-Z]))",
    re.DOTALL,
)
_normalize_option = functools.lru_cache(maxsize=4096)(normalize)


def read_letters(text: str) -> frozenset[str]:
    """The option letters of `text` in capitals, if it holds nothing else."""
    text = _WORDING.sub("", text)
    return frozenset(re.findall("[A-Z]", text.replace("and", "").upper()) if _LETTERS.fullmatch(text) else ())


def split_letter(text: str) -> tuple[str, str] | None:
    """The letter and the value of an answer like "B. 40°" or "40° (B)"."""
    match = _LETTER_AND_VALUE.fullmatch(_WORDING.sub("", text))
    if not match or re.match(r" ?[=+*/^<>≈]", match["after"] or ""):
        return None
    return next(filter(None, match.group(*"abcde"))).upper(), trim(match["after"] or match["before"])


def _spelled(text: str, options: dict[str, str]) -> set[str]:
    key = spelling(text)
    return {letter for letter, option in options.items() if spelling(option) == key}


def quotes(text: str, choices: Sequence[str]) -> bool:
    """Whether normalized `text` is an option word for word, with or without a letter."""
    options = dict(zip(ascii_uppercase, map(_normalize_option, choices), strict=False))
    return bool(_spelled(text, options) or ((pair := split_letter(text)) and _spelled(pair[1], options)))


def _nearest(text: str, options: dict[str, str], tolerance: float) -> set[str]:
    """The option that the value `text` fits best, with its duplicates. Empty if none fits or different ones tie."""
    if spelled := _spelled(text, options):
        return spelled
    value, values = read_answer(text), {letter: read_answer(option) for letter, option in options.items()}
    errors = {letter: distance(value, option) for letter, option in values.items()}
    best = min(errors.values())
    nearest = {letter for letter, error in errors.items() if error == best}
    if best > tolerance + EXACT or any(distance(values[a], values[b]) for a in nearest for b in nearest):
        return set()
    return nearest


def picks(text: str, right: frozenset[str], choices: Sequence[str], tolerance: float) -> bool:
    """Whether normalized `text` picks the options with the letters `right`, and no others."""
    options = dict(zip(ascii_uppercase, map(_normalize_option, choices), strict=False))
    letters = read_letters(text)
    if len(right) > 1:
        return letters == right
    # A lone capital is a letter even among options that name points, but "a" may be an option's own text.
    is_value = text not in options and _spelled(text, options)
    if len(letters) == 1 and letters <= options.keys() and not is_value:
        return letters == right
    if not is_value and (pair := split_letter(text)) and pair[0] in options:
        return pair[0] in right and pair[0] in _nearest(pair[1], options, tolerance)
    return right <= _nearest(text, options, tolerance)
