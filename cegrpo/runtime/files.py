"""Whole files on a local disk or in a Cloud Storage bucket. Every failure of either is an OSError."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from cegrpo.runtime.errors import DataError, UserError


def locate(path: str | os.PathLike[str]) -> epath.Path:
    """An absolute local path, or a gs:// one. Other schemes are refused."""
    text = os.fspath(path)
    if not (match := re.match(r"(\w[\w+]+):/+(.*)", text)):  # One slash will do, because pathlib drops the second.
        return epath.Path(Path(text).expanduser().absolute())
    if match[1] != "gs" or not match[2]:
        raise UserError(f"A run's folder must be a local path or gs://BUCKET/FOLDER, which {text} is not")
    if re.search(r"[#?*\[\]]|/\.\.(/|$)", text):
        raise UserError(f"{text} has .. or one of # ? * [ ], which Cloud Storage's clients each read in their own way")
    import fsspec.config

    # Orbax and epath list through gcsfs, whose cache would never show what another client or host has written.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    return epath.Path(f"gs://{match[2]}")


def cache_folder() -> Path:
    """Where this machine keeps what can be made or fetched again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "cegrpo"


def local_folder(kind: str, key: str) -> Path:
    """Where this machine keeps what it has of something remote, which `key` names. The folder may not exist yet."""
    return cache_folder() / kind / hashlib.sha256(key.encode()).hexdigest()[:24]


def in_bucket(path: epath.Path) -> bool:
    return os.fspath(path).startswith("gs://")


def require_format(found: object, known: int, what: object) -> None:
    """Refuses stored data, which `what` names, of any version but the one that this release reads."""
    if found != known:
        raise DataError(f"{what} has format {found}, and this cegrpo reads {known}: upgrade it")


def names(folder: epath.Path) -> list[str]:
    """What a folder holds, which is nothing if it is absent. An absent bucket is an error."""
    if not in_bucket(folder):
        return sorted(entry.name for entry in folder.iterdir()) if folder.exists() else []
    with blob(folder / "_") as child:
        prefix = child.name.removesuffix("_")
        listing = child.bucket.list_blobs(prefix=prefix, delimiter="/")
        found = [*(item.name for item in listing), *listing.prefixes]
    return sorted(name.removeprefix(prefix).rstrip("/") for name in found if name != prefix)


def read(file: epath.Path) -> bytes | None:
    """None if there is no such file."""
    with contextlib.suppress(FileNotFoundError):
        if not in_bucket(file):
            return file.read_bytes()
        with blob(file) as stored:
            return stored.download_as_bytes()
    return None


def write(file: epath.Path, data: bytes) -> None:
    """Replaces a file whole or not at all, whenever the process or the machine stops."""
    if in_bucket(file):
        with blob(file) as stored:
            stored.upload_from_string(data)
        return
    partial = Path(file).with_name(f".{file.name}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    try:
        with writing(file), partial.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(file: os.PathLike[str]) -> Iterator[None]:
    """Adds the file's name to the error of a full disk, which comes without one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(file)) from error


@contextlib.contextmanager
def blob(file: epath.Path) -> Iterator[Any]:
    """The object at a gs:// path. An absent one raises FileNotFoundError, and a failed precondition FileExistsError."""
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError

    bucket, _, name = os.fspath(file).removeprefix("gs://").partition("/")
    try:
        yield _client().bucket(bucket).blob(name)
    except (exceptions.GoogleAPIError, GoogleAuthError) as error:
        kinds = {404: FileNotFoundError, 412: FileExistsError}
        raise kinds.get(getattr(error, "code", 0), OSError)(f"Cannot use {file.parent}: {error}") from error


@functools.cache
def _client() -> Any:
    import google.cloud.storage

    return google.cloud.storage.Client(project=None)
