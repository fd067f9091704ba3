"""Turns the name of a source into problems."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from cegrpo.data import geometry3k, problem_file
from cegrpo.data.images import open_image
from cegrpo.data.problem import DataError, Problem, Skipped

Reader = Callable[[Path, str | None], Iterable[Problem | Skipped]]

READERS: dict[str, Reader] = {"geometry3k": geometry3k.rows}


def read(source: str, split: str | None = None, limit: int | None = None) -> tuple[list[Problem], list[Skipped]]:
    """Reads every row of a source, in order, and decodes every image once to check it.

    Args:
        source: The path of a problem file, or `NAME:PATH` with a name from `READERS`.
        split: One of the data set's splits, or None for all. A problem file has none.
        limit: Reads only the first so many rows, usable or not.

    Returns:
        The usable problems, and each other row with its reason. Of usable rows with one id, the first is kept.

    Raises:
        DataError: The source cannot be read, has no rows, or lacks the split.
    """
    problems: dict[str, Problem] = {}
    skipped: list[Skipped] = []
    decoded: set[Path | bytes] = set()
    try:
        reader, path = _locate(source)
        rows = list(itertools.islice(reader(path, split), limit))
    except OSError as error:
        raise DataError(f"cannot read {source}: {error.strerror}") from error
    if not rows:
        raise DataError(f"{path} has no rows")
    for row in rows:
        if isinstance(row, Skipped):
            skipped.append(row)
            continue
        try:
            if row.id in problems:
                raise DataError("duplicate id")
            if row.image is not None and row.image not in decoded:
                open_image(row.image)
                decoded.add(row.image)
            problems[row.id] = row
        except DataError as error:
            skipped.append(Skipped(row.id, str(error)))
    return list(problems.values()), skipped


def _locate(source: str) -> tuple[Reader, Path]:
    name, colon, rest = source.partition(":")
    reader = READERS.get(name.lower()) if colon else None
    path = Path(rest if reader else source).expanduser().absolute()
    if reader is None:
        forms = ", ".join(f"{known}:PATH" for known in READERS)
        if path.is_dir():
            raise DataError(f"{path} is a folder; give a problem file, or name its data set: {forms}")
        if colon and re.fullmatch(r"[\w-]{2,}", name) and not path.exists():
            raise DataError(f"unknown data set {name!r}; give a problem file, or one of: {forms}")
    if not path.exists():
        raise DataError(f"{path} does not exist")
    return reader or problem_file.rows, path
