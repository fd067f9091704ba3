"""Keeps two processes from working in one run folder: a kernel lock on a disk, and a renewed lease in a bucket."""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from cegrpo.runtime import files
from cegrpo.runtime.errors import StorageError, UserError

FILE = ".lease"
FORMAT = 1
BEAT_SECONDS = 10.0
LAPSE_SECONDS = 60.0


class Locked(UserError):
    """Another process has the folder."""


class Lock:
    def check(self) -> None:
        """Raises `Locked` if the folder has passed to another process, as it never can from a kernel lock."""


def held(folder: str | os.PathLike[str]) -> contextlib.AbstractContextManager[Lock]:
    """Takes a folder, which need not exist, or raises `Locked`. It leaves nothing behind unless it is killed."""
    path = files.locate(folder)
    return _leased(path) if files.in_bucket(path) else _locked(Path(path))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[Lock]:
    file = folder / FILE
    lock = filelock.FileLock(file, thread_local=False)
    with files.writing(folder):
        absent = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise _locked_by(folder, files.read(file)) from None
    try:
        with files.writing(file):
            file.write_bytes(_signature())
        yield Lock()
    finally:
        with contextlib.suppress(OSError):  # A file that stays blocks nobody.
            file.unlink()  # While it is locked: filelock does not accept a lock on an unlinked file.
        lock.release()
        with contextlib.suppress(OSError):
            for path in absent:
                path.rmdir()


@contextlib.contextmanager
def _leased(folder: epath.Path) -> Iterator[Lock]:
    lease, stop = _BucketLease(folder), threading.Event()
    lease.take()

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            with contextlib.suppress(StorageError, Locked):  # `check` reports a failure that lasts.
                lease.renew()

    heart = threading.Thread(target=beat, name="lease", daemon=True)
    heart.start()
    try:
        yield lease
    finally:
        stop.set()
        heart.join()
        lease.release()


class _BucketLease(Lock):
    """Each write makes a new generation of the object, and succeeds only over the generation that it expects."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._signature = _signature()
        self._mutex = threading.Lock()
        self._generation = 0  # Cloud Storage's word for no object.
        self._renewed = 0.0
        self._lost: Locked | None = None

    def take(self) -> None:
        """Hosts' clocks may disagree, so a holder is dead only once its generation has been seen to stand still."""
        first, holder = self._read()
        files.require_format(_fields(holder).get("format", FORMAT), FORMAT, self._folder / FILE)
        self._generation = first
        deadline = time.monotonic() + LAPSE_SECONDS
        if first:
            notice = "%s was taken by %s. Waiting up to %.0f seconds to see if it is alive"
            logging.getLogger(__name__).warning(notice, self._folder, _name(holder), LAPSE_SECONDS)
        while self._generation and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 5)
            self._generation, holder = self._read()
            if self._generation not in (0, first):
                raise _locked_by(self._folder, holder)
        self.renew()

    def renew(self) -> None:
        with self._mutex:
            if self._lost:
                raise self._lost
            start = time.monotonic()
            try:
                with files.blob(self._folder / FILE) as blob:
                    blob.upload_from_string(self._signature, if_generation_match=self._generation)
                    self._generation, self._renewed = blob.generation, start
            except files.Conflict:
                generation, holder = self._read()
                if holder != self._signature:
                    self._lost = _locked_by(self._folder, holder)
                    raise self._lost from None
                self._generation = generation  # A write of ours arrived, and its reply did not.

    def check(self) -> None:
        """Costs a request only if the heartbeat has stalled for so long that the lease may be about to lapse."""
        if self._lost or time.monotonic() - self._renewed > LAPSE_SECONDS / 2:
            self.renew()

    def release(self) -> None:
        with contextlib.suppress(StorageError), files.blob(self._folder / FILE) as blob:  # Failing this, it lapses.
            blob.delete(if_generation_match=self._generation, retry=None)

    def _read(self) -> tuple[int, bytes | None]:
        with contextlib.suppress(files.NotFound), files.blob(self._folder / FILE) as blob:
            holder = blob.download_as_bytes()
            return blob.generation, holder
        return 0, None


def _signature() -> bytes:
    holder = {"format": FORMAT, "host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}
    return json.dumps(holder).encode()


def _fields(signature: bytes | None) -> dict[str, Any]:
    """A lock's file is empty for a moment after it is taken."""
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(signature or b""))
    return {}


def _name(signature: bytes | None) -> str:
    fields = _fields(signature)
    return f"pid {fields.get('pid')} on host {fields.get('host')}" if fields else "another process"


def _locked_by(folder: os.PathLike[str], signature: bytes | None) -> Locked:
    return Locked(f"{folder} is in use by {_name(signature)}: stop that run, or choose another folder")
