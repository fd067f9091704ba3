"""A run's mixes: so many problems from each of several prepared data sets."""

import collections
import contextlib
import dataclasses
import logging
import re
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from cegrpo.data import prepared_store
from cegrpo.data.prepared import Prepared, Rows
from cegrpo.runtime.errors import DataError

SCHEME = "tfds:"
_ENTRY = re.compile(rf"\s*({prepared_store.NAME})(?::({prepared_store.VERSION}))?\s*(?:=\s*([1-9][0-9]*)\s*)?")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Entry:
    """`NAME[:VERSION][=COUNT]`. By default it is the newest version, and all the problems that can be used."""

    name: str
    version: str | None
    count: int | None

    def place(self, folder: str) -> str:
        return f"{folder.rstrip('/')}/{self.name}" + (f":{self.version}" if self.version else "")


def place_of(source: str) -> str:
    """What follows `tfds:`, or "" for any other source."""
    return source[len(SCHEME) :] if source.lower().startswith(SCHEME) else ""


def entries(data: ConfigDict, name: str) -> list[Entry]:
    """The mix that replaces `data[name]`, or none."""
    return [_parse(text) for text in data.mix[name]] if data.prepared and name in data.mix else []


def check(data: ConfigDict) -> list[str]:
    """What is wrong with the mixes of a config's `data` section. It opens no file."""
    faults = []
    for name, texts in data.mix.items():
        try:
            names = collections.Counter(_parse(text).name for text in texts)
            faults += [f"data.mix.{name} names {twice} more than once" for twice in names if names[twice] > 1]
        except DataError as error:
            faults.append(f"data.mix.{name}: {error}")
    return faults


def pin(data: ConfigDict) -> None:
    """Writes absolute folders and versions into `data`, so that a resumed run reads the same rows.

    A data set that is not there stays as it was named: only the stage that needs it should fail.
    """
    if data.prepared:
        data.prepared = prepared_store.absolute(data.prepared)
        for name in data.mix:
            data.mix[name] = tuple(_pinned(entry, data.prepared) for entry in entries(data, name))
    for name in ("sft", "rl", "validation", "test"):
        if place := place_of(data[name]).replace("{root}", data.root):
            with contextlib.suppress(DataError):
                data[name] = SCHEME + prepared_store.locate(place)


def draw(
    mix: Sequence[Entry], folder: str, unfit: Callable[[Rows], Sequence[str | None]], apart_from: Rows | None = None
) -> Rows:
    """Each entry's problems, interleaved, with ids of the form NAME/ID.

    The choice and the order follow from the problems' content alone, and a larger count adds to a smaller one's choice.

    Args:
        mix: Its data sets are in `folder`.
        folder: Local or gs://.
        unfit: For each row, None or why it cannot be used.
        apart_from: No problem with the question and image of one of these is drawn, from any data set.

    Raises:
        DataError: Data sets are missing, or have too few problems. It names them all.
    """
    parts, faults = [], []
    for entry in mix:
        try:
            parts.append(_draw(entry, folder, unfit, apart_from))
        except DataError as error:
            faults.append(str(error))
    if faults:
        raise DataError("\n".join(faults))
    rows = Rows.join(parts)
    return rows[np.argsort(scattered(rows), kind="stable")]


def scattered(rows: Rows) -> np.ndarray:
    """For each row, a number from 0 to 1 that follows from its content and says nothing of whether it was drawn."""
    return (rows.table["content"] & np.uint64(2**32 - 1)) / 2**32


def _draw(entry: Entry, folder: str, unfit: Callable[[Rows], Sequence[str | None]], apart_from: Rows | None) -> Rows:
    data_set = Prepared.open(entry.place(folder), prefix=f"{entry.name}/")
    rows = data_set.rows()
    reasons = unfit(rows)
    left_out = collections.Counter(filter(None, reasons))
    rows = rows[np.array([not reason for reason in reasons])]
    if apart_from is not None:
        taken = np.isin(rows.table["content"], apart_from.table["content"])
        left_out["in the SFT set"] = int(taken.sum())
        rows = rows[~taken]
    account = "".join(f"; {count} x {reason}" for reason, count in left_out.most_common() if count)
    if len(rows) < (entry.count or 1):
        raise DataError(
            f"the mix asks for {entry.count or 'some'} problems of {data_set.place}, which has {len(rows)} to give"
            f"{account}. Lower the count, or write {entry.name} alone to take all"
        )
    log.info("%s: %d of %d problems%s", data_set.place, entry.count or len(rows), len(rows), account)
    return rows[np.argsort(rows.table["content"], kind="stable")[: entry.count]]


def _parse(text: object) -> Entry:
    if not (match := _ENTRY.fullmatch(text) if isinstance(text, str) else None):
        raise DataError(f'{text!r} is not NAME[:VERSION][=COUNT] with a count above 0; write ("a=100", "b=50")')
    return Entry(match[1], match[2], int(match[3]) if match[3] else None)


def _pinned(entry: Entry, folder: str) -> str:
    text = entry.name
    if entry.version:
        text += f":{entry.version}"
    elif versions := prepared_store.versions(entry.place(folder)):
        text += f":{versions[-1]}"
    if entry.count:
        text += f"={entry.count}"
    return text
