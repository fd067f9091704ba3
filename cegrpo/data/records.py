"""What every reader does to a row: JSON text to a record, and a record's fields to a problem."""

import collections
import json
import math
import re
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cegrpo.data.problem import DataError, Problem

MAX_ROW_CHARS = 1_000_000
MAX_DEPTH = 32


def parse_record(text: str) -> dict[str, Any]:
    """The JSON object in `text`, or a DataError. NaN, which data frames write for an empty cell, reads as null."""
    if len(text) > MAX_ROW_CHARS:
        raise DataError(f"over the limit of {MAX_ROW_CHARS:,} characters")
    too_deep = DataError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        record = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise DataError(f"bad JSON: {error}") from None
    if not isinstance(record, dict):
        raise DataError("not a JSON object")
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return record


def read_record(path: Path) -> dict[str, Any]:
    """The JSON object that fills a file, or a DataError."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return parse_record(file.read(MAX_ROW_CHARS + 1))
    except OSError as error:
        raise DataError(f"{path.name}: {error.strerror}") from None
    except ValueError as error:
        raise DataError(f"{path.name}: {error}") from None


def as_text(value: Any, field: str) -> str:
    """A string, number or boolean as stripped text, and null as "". Anything else is a DataError."""
    if isinstance(value, dict | list) or (isinstance(value, float) and not math.isfinite(value)):
        raise DataError(f"{field} must be text or a finite number")
    text = "" if value is None else str(value).strip()
    if re.search("[\ud800-\udfff]", text):  # JSON can spell one, but no tokenizer takes it.
        raise DataError(f"{field} holds half of a Unicode surrogate pair")
    return text


def make_problem(
    id: str,
    image: Path | bytes | None,
    *,
    question: Any,
    answer: Any,
    choices: Any = None,
    trace: Any = None,
    metadata: Mapping[str, Any],
) -> Problem:
    """A problem from raw JSON values, or a DataError that names the field at fault."""
    question, answer, options = as_text(question, "question"), as_text(answer, "answer"), _options(choices)
    if not question:
        raise DataError("no question")
    if not answer:
        raise DataError("no answer")
    if options:
        answer = _letter(answer, options)
    return Problem(id, image, question, answer, options, as_text(trace, "trace") or None, metadata)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once")
    return record


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)


def _options(choices: Any) -> tuple[str, ...] | None:
    if choices in (None, [], ""):
        return None
    if not isinstance(choices, list) or not 2 <= len(choices) <= len(string.ascii_uppercase):
        raise DataError("choices must be a list of 2 to 26 options")
    options = tuple(as_text(choice, "a choice") for choice in choices)
    lettered = [
        re.fullmatch(rf"\(?{letter}[.:)]\s*(.+)", option, re.DOTALL | re.IGNORECASE)
        for letter, option in zip(string.ascii_uppercase, options, strict=False)
    ]
    if all(lettered):  # The prompt adds the letters, so they would show twice.
        options = tuple(match[1] for match in lettered if match)
    if not all(options):
        raise DataError("a choice is empty")
    return options


def _letter(answer: str, options: tuple[str, ...]) -> str:
    letters = list(string.ascii_uppercase[: len(options)])
    # "b" is the letter B, unless it could as well be an option's text.
    letter = answer if answer in options else answer.strip("().").upper()
    if letter not in letters:
        raise DataError(f"answer {answer[:40]!r} is not a letter of its choices, A to {letters[-1]}")
    return letter
