"""Tables for people. Every cell is escaped, so that text from a model or a data set stays text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def escape(text: object) -> str:
    printable = "".join(character if character.isprintable() else " " for character in str(text))
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable.split()))


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], left: int = 1) -> str:
    """The first `left` columns are aligned left, and the others right. None is an empty cell."""
    lines = [["" if cell is None else escape(cell) for cell in line] for line in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * (width - 1) + ("-" if index < left else ":") for index, width in enumerate(widths)])
    aligned = [
        [(cell.ljust if index < left else cell.rjust)(widths[index]) for index, cell in enumerate(line)]
        for line in lines
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in aligned)


def percent(share: float | None, sign: str = "") -> str | None:
    return None if share is None else f"{100 * share:{sign}.2f}"


def interval(estimate: Mapping[str, float] | None, sign: str = "") -> str | None:
    if estimate is None:
        return None
    return (
        f"{percent(estimate['value'], sign)} ({100 * estimate['low']:{sign}.1f} to {100 * estimate['high']:{sign}.1f})"
    )
