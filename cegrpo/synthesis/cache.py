"""Keeps results on disk, so that a job that is killed does no work twice."""

import hashlib
import json
import sqlite3
import threading
from pathlib import Path
from typing import Any

from cegrpo.runtime import files
from cegrpo.runtime.errors import StorageError, UserError

FORMAT = 1


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


class Cache:
    """JSON objects by key, in a SQLite file. Each is committed as it comes. Threads and processes may share it."""

    def __init__(self, path: Path) -> None:
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise StorageError(f"cannot open the cache {path}: {error}") from None
        try:
            [version] = self._run("PRAGMA user_version")
            if version == 0:  # A new file.
                self._run("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
                self._run(f"PRAGMA user_version = {FORMAT}")
            else:
                files.require_format(version, FORMAT, f"the cache {path}")
        except UserError:
            self.close()
            raise

    def get(self, key: str) -> dict[str, Any] | None:
        row = self._run("SELECT value FROM entries WHERE key = ?", key)
        return None if row is None else json.loads(row[0])

    def put(self, key: str, value: dict[str, Any]) -> None:
        """A key keeps its first value."""
        self._run("INSERT OR IGNORE INTO entries VALUES (?, ?)", key, json.dumps(value))

    def total(self, field: str) -> int:
        """The sum of a field over all entries."""
        return int(self._run("SELECT total(json_extract(value, ?)) FROM entries", f"$.{field}")[0])

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _run(self, statement: str, *values: str) -> Any:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise StorageError(f"cannot use the cache {self._path}: {error}") from None
