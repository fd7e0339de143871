"""The replies that a job has paid for, so that it does not pay again when it resumes."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any


class Receipts:
    """One file, which its job deletes once it has finished."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, request: Any) -> Any:
        if not self._path.exists():
            return None
        with self._table() as table:
            row = table.execute("SELECT reply FROM receipts WHERE request = ?", [digest(request)]).fetchone()
        return row and json.loads(row[0])

    def put(self, request: Any, reply: Any) -> None:
        with self._table() as table:
            table.execute("REPLACE INTO receipts VALUES (?, ?)", [digest(request), json.dumps(reply)])

    @contextmanager
    def _table(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.touch(0o600)
        with closing(sqlite3.connect(self._path, timeout=60)) as connection, connection:
            connection.execute("CREATE TABLE IF NOT EXISTS receipts (request TEXT PRIMARY KEY, reply TEXT)")
            yield connection


def digest(request: Any) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
