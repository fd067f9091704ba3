"""Reads problem files: JSON Lines with one problem on each line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cegrpo.data.problem import DataError, Problem, Skipped
from cegrpo.data.records import MAX_ROW_CHARS, as_text, make_problem, parse_record

_FIELDS = ("id", "image", "question", "answer", "choices", "trace")
_MISNAMED_IMAGE = ("images", "image_path", "image_file", "image_url", "img", "img_path", "file_name", "diagram")


def rows(path: Path, split: str | None) -> Iterator[Problem | Skipped]:
    """One result for each line that is not blank. A row with no id is called "line N"."""
    if split is not None:
        raise DataError(f"{path} is a problem file, which has no splits, but split {split!r} was asked for")
    for place, record in records(path):
        id = place
        try:
            if isinstance(record, DataError):
                raise record
            fields, metadata = _divide(record)
            id = as_text(fields.pop("id", None), "id") or place
            image = _image(fields, metadata, path.parent)
            yield make_problem(
                id,
                image,
                question=fields.get("question"),
                answer=fields.get("answer"),
                choices=fields.get("choices"),
                trace=fields.get("trace"),
                metadata=metadata,
            )
        except DataError as error:
            yield Skipped(id, str(error))


def records(path: Path) -> list[tuple[str, dict[str, Any] | DataError]]:
    """("line N", its object or what is wrong with it) for a JSON Lines file. A DataError if it is no such file."""
    found: list[tuple[str, dict[str, Any] | DataError]] = []
    try:
        for number, line in enumerate(_lines(path), start=1):
            if line.strip() or len(line) > MAX_ROW_CHARS:
                try:
                    found.append((f"line {number}", parse_record(line)))
                except DataError as error:
                    found.append((f"line {number}", error))
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    if found and all(isinstance(record, DataError) for _, record in found):
        raise DataError(f"{path} is not UTF-8 JSON Lines, one object on each line ({found[0][0]}: {found[0][1]})")
    return found


def _lines(path: Path) -> Iterator[str]:
    """The file's lines, each cut just past the size limit so that a huge one is never held whole."""
    with path.open(encoding="utf-8-sig") as file:
        while line := file.readline(MAX_ROW_CHARS + 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_ROW_CHARS)
            yield line.removesuffix("\n").removeprefix("\ufeff")  # Files joined by `cat` keep their marks.


def _divide(record: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The known fields, whatever their case, and the others."""
    fields, metadata = {}, {}
    for key, value in record.items():
        name = key.strip().lower()
        if name in _FIELDS and name not in fields and (name == key or name not in record):
            fields[name] = value
        else:
            metadata[key] = value
    return fields, metadata


def _image(fields: dict[str, Any], metadata: dict[str, Any], folder: Path) -> Path | None:
    if "image" not in fields:
        # Otherwise a whole data set would train as text-only without a word.
        for key, value in metadata.items():
            if key.lower() in _MISNAMED_IMAGE and value:
                raise DataError(f'has "{key}" but no "image"; rename it, or add "image": null for a text-only problem')
    image = fields.get("image")
    if image is None:
        return None
    if not isinstance(image, str) or not image.strip() or image.startswith(("http://", "https://", "data:")):
        raise DataError("image must be the path of a file, or null for a text-only problem")
    return folder / as_text(image, "image").replace("\\", "/")
