"""Lets a harvest or a test resume: it samples a part at a time, and saves each until the whole result is stored."""

from collections.abc import Callable, Sequence
from typing import Any

from tqdm.auto import tqdm

from cegrpo.rollout.rollout import Progress
from cegrpo.runtime import digests, files, multihost
from cegrpo.runtime.workdir import Workdir
from cegrpo.stages import progress
from cegrpo.stages.setup import Setup

FOLDER = "parts"
RESPONSES_PER_SLOT = 4  # In a part. With fewer, slots would stand empty for much of it.


def size(setup: Setup) -> int:
    """The responses in a part."""
    return RESPONSES_PER_SLOT * setup.slots


def collect(
    workdir: Workdir,
    name: str,
    basis: Any,
    total: int,
    per_part: int,
    make: Callable[[range, Progress], Sequence[Any]],
    branches: int = 1,
) -> list[Any]:
    """A JSON value for each of `total` problems. All hosts call this together.

    Args:
        basis: All that the values depend on. Parts that were made on another are not used.
        make: From the problems' numbers to their values, which must not depend on where the parts begin.
        branches: The responses to each problem.
    """
    key, rows = digests.of_value(basis), list[Any]()
    while (saved := progress.read_json(workdir, _file(name, len(rows)))) and saved.get("key") == key:
        rows += saved["rows"]
    done, all_of_them = (count * branches // multihost.count() for count in (len(rows), total))  # Of this host.
    look = {"unit": "response", "leave": False, "mininterval": 1, "disable": not multihost.is_main()}
    with tqdm(desc=name, initial=done, total=all_of_them, **look) as bar:
        for start in range(len(rows), total, per_part):
            part = make(range(start, min(start + per_part, total)), bar.update)
            workdir.lock.check()
            workdir.write_json(_file(name, start), {"key": key, "rows": part}, indent=None)
            rows += part
    return rows


def discard(workdir: Workdir, name: str) -> None:
    for file in files.names(workdir.path / FOLDER) if workdir.writes else ():
        if file.rpartition("-")[0] == name:
            workdir.delete(f"{FOLDER}/{file}")


def _file(name: str, start: int) -> str:
    return f"{FOLDER}/{name}-{start:07}.json"
