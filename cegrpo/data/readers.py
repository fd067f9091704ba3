"""Streams the rows of a JSON Lines, JSON, CSV or parquet file."""

import collections
import csv
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from cegrpo.data.schema import MAX_ROW_CHARS, Pairs, parse_record, read_record, to_record
from cegrpo.runtime.errors import DataError

MAX_JSON_BYTES = 1 << 30
_MAX_TITLE_LINES = 20
_REFUSED = {
    ".pk .pkl .pickle .pt": "is a pickle, which can run code and is never loaded; use a JSON or parquet copy",
    ".xls .xlsx .ods .numbers": "is a spreadsheet; save it as CSV UTF-8",
    ".zip .gz .tgz .tar .bz2 .xz .zst": "is an archive; unpack it first",
    ".arrow": "is an Arrow file; save the data set with to_parquet",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One row of a file.

    Attributes:
        name: "line N", "row N", or the row's key in a JSON object.
        record: Its fields, or what is wrong with it. Only parquet gives values that are not JSON, and those are bytes.
    """

    name: str
    record: dict[str, Any] | DataError


def entries(path: Path, columns: Collection[str] = ()) -> Iterator[Entry]:
    """The rows of a file in the format that its suffix names, which is otherwise JSON Lines.

    `columns` are the names, in lower case, that the caller looks for. They tell a CSV file's header from a title.

    Raises:
        DataError: It cannot be read, or is not in that format.
    """
    suffix = path.suffix.lower()
    for suffixes, reason in _REFUSED.items():
        if suffix in suffixes.split():
            raise DataError(f"{path} {reason}")
    try:
        if suffix in (".csv", ".tsv"):
            yield from _csv(path, columns)
        elif suffix in (".parquet", ".pq"):
            yield from _parquet(path)
        elif suffix == ".json":
            yield from _json(path)
        else:
            yield from _json_lines(path)
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None


def whole_file(path: Path) -> Iterator[Entry]:
    """The one row that fills a JSON file, which is named after it."""
    yield _entry(path.stem, read_record, path)


def _entry(name: str, make: Callable[..., dict[str, Any]], *arguments: Any) -> Entry:
    try:
        return Entry(name, make(*arguments))
    except DataError as error:
        return Entry(name, error)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, each cut just past the size limit so that a huge one is never held whole."""
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), start=1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_ROW_CHARS)
            text = line.removesuffix("\n").removeprefix("\ufeff")  # Files joined by `cat` keep their marks.
            if text.strip() or len(text) > MAX_ROW_CHARS:
                yield number, text


def _json_lines(path: Path) -> Iterator[Entry]:
    found = (_entry(f"line {number}", parse_record, line) for number, line in _lines(path))
    leading: list[Entry] = []
    for entry in found:
        leading.append(entry)
        if isinstance(entry.record, dict):
            yield from itertools.chain(leading, found)
            return
    if leading:
        cause = f"{leading[0].name}: {leading[0].record}"
        hint = "other formats need the suffix .json, .csv, .tsv or .parquet"
        raise DataError(f"{path} is not UTF-8 JSON Lines, one object on each line ({cause}); {hint}")


def _json(path: Path) -> Iterator[Entry]:
    """A list of rows, an object of rows by id, an object around one list, or a single row."""
    if _looks_like_json_lines(path):
        yield from _json_lines(path)  # Data frames and the datasets library write JSON Lines under this suffix.
        return
    if path.stat().st_size > MAX_JSON_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_JSON_BYTES:,} bytes for JSON; save it as JSON Lines")
    text = path.read_text(encoding="utf-8-sig")
    try:
        document = json.loads(text, object_pairs_hook=Pairs)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not JSON: {error}") from None
    if isinstance(document, Pairs) and len(document.items) == 1 and isinstance(document.items[0][1], list):
        document = document.items[0][1]
    if isinstance(document, list):
        rows = [(f"row {number}", row) for number, row in enumerate(document, start=1)]
    elif isinstance(document, Pairs):
        objects = sum(isinstance(value, Pairs) for _, value in document.items)
        rows = document.items if 2 * objects > len(document.items) else [("line 1", document)]
    else:
        raise DataError(f"{path} holds neither a list nor an object")
    yield from (_entry(name, to_record, row) for name, row in rows)


def _looks_like_json_lines(path: Path) -> bool:
    """From its first two lines. An empty file does, and a file of one line does not."""
    top = [line.strip() for _, line in itertools.islice(_lines(path), 2)]
    if not top or not top[0]:
        return True
    if len(top) == 1 or not top[1] or top[0].startswith("["):
        return False
    first, second = top
    return first.endswith("}") or (second.startswith("{") and not first.endswith(("[", ":", ",")))


def _csv(path: Path, columns: Collection[str]) -> Iterator[Entry]:
    def is_header(line: str) -> bool:
        return sum(name.strip().strip('"').lower() in columns for name in re.split("[,\t;]", line)) > 1

    if not (top := list(itertools.islice(_lines(path), _MAX_TITLE_LINES))):
        return
    start, header_line = next((line for line in top if is_header(line[1])), top[0])
    if "\0" in header_line:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8")
    delimiter, line = max(",\t;", key=header_line.count), start
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with path.open(encoding="utf-8-sig") as file:
        lines = itertools.islice(iter(lambda: file.readline(2 * MAX_ROW_CHARS), ""), start - 1, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
        try:
            header = [name.strip() for name in next(reader)]
            for name, count in collections.Counter(filter(None, header)).items():
                if count > 1:
                    raise DataError(f"{path} has {count} columns called {name!r}")
            line = start + reader.line_num
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield _entry(f"line {line}", _csv_record, header, cells, delimiter, columns)
                line = start + reader.line_num
        except csv.Error as error:
            # After a stray quotation mark there is no telling where rows start.
            raise DataError(f"{path} is not CSV from line {line} on: {error}") from None


def _csv_record(header: list[str], cells: list[str], delimiter: str, columns: Collection[str]) -> dict[str, Any]:
    if any(map(str.strip, cells[len(header) :])) or any(header[len(cells) :]):
        hint = f"; quote a cell that holds {delimiter!r}" if len(cells) > len(header) else ""
        raise DataError(f"has {len(cells)} cells under {len(header)} columns{hint}")
    record = {name: cell if cell.strip() else None for name, cell in zip(header, cells, strict=False) if name}
    for name, cell in record.items():
        # Spreadsheets write semicolons where the decimal mark is a comma.
        if delimiter == ";" and name.lower() in columns and re.fullmatch(r"-?[\d.]+,\d+", cell or ""):
            raise DataError(
                f"{name} {cell!r:.40} may be a decimal or a list; write a point, or a space after the comma"
            )
    return to_record(record)


def _parquet(path: Path) -> Iterator[Entry]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Unbuffered, a row group is read whole, and one group may be the whole file.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            batches = file.iter_batches(batch_size=16, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield _entry(f"row {number}", to_record, row)
    except (pa.ArrowException, OverflowError) as error:
        hint = "; it is a Git LFS pointer, so run git lfs pull" if _is_pointer(path) else ""
        raise DataError(f"{path} is not a whole parquet file ({error}){hint}") from None


def _is_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(24) == b"version https://git-lfs."
