"""An endpoint's replies, and the cache that keeps them on disk."""

import dataclasses
import json
import sqlite3
import threading
from pathlib import Path
from typing import Any

VERSION = 1


@dataclasses.dataclass(frozen=True)
class Reply:
    """What a model said.

    Attributes:
        text: May be empty. It is when there is a refusal.
        truncated: The model ran into its limit of tokens.
        input_tokens: As the server counted them when it answered, or 0 if it did not.
        output_tokens: Likewise, with hidden reasoning.
        refusal: Why the server would not answer this request, such as its length or a content filter.
        cached: It came from the cache, and cost nothing this time.
    """

    text: str
    truncated: bool = False
    input_tokens: int = 0
    output_tokens: int = 0
    refusal: str | None = None
    cached: bool = False


class ReplyCache:
    """Replies by key, in `folder/replies.sqlite`. Each is committed as it comes. Threads and processes may share it."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / "replies.sqlite"
        self._lock = threading.Lock()
        try:
            self._database = sqlite3.connect(self._path, timeout=60, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise OSError(f"cannot open the cache {self._path}: {error}") from None
        [version] = self._run("PRAGMA user_version")
        if version > VERSION:
            self.close()
            raise ValueError(f"the cache {self._path} has format {version}, from a newer cegrpo; upgrade to use it")
        if version < VERSION:
            self._run("CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
            self._run(f"PRAGMA user_version = {VERSION}")

    def get(self, key: str) -> Reply | None:
        row = self._run("SELECT reply FROM replies WHERE key = ?", key)
        return None if row is None else Reply(**json.loads(row[0]) | {"cached": True})

    def put(self, key: str, reply: Reply) -> None:
        self._run("INSERT OR IGNORE INTO replies VALUES (?, ?)", key, json.dumps(dataclasses.asdict(reply)))

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _run(self, statement: str, *values: str) -> Any:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise OSError(f"cannot use the cache {self._path}: {error}") from None
