"""What is particular to SQLite."""

from __future__ import annotations

import os
import sqlite3
import threading
import time

from ringfence.errors import UsageError
from ringfence.store.sql import WAIT_SECONDS, SqlStore


class SqliteStore(SqlStore):
    """One file in WAL mode, shared by the threads and processes of one machine."""

    _error = sqlite3.Error
    _begin = _begin_alone = "BEGIN IMMEDIATE"
    _tables = (
        "SELECT name FROM sqlite_master WHERE name IN ('ringfence_schema', 'ringfence_records')"
    )

    def __init__(self, path: str) -> None:
        if path in ("", ":memory:") or "\0" in path:
            raise UsageError("Name a file, as in 'sqlite:///state.db', or use 'memory:'.")
        self._path = os.path.abspath(os.path.expanduser(path))
        if not os.path.isdir(folder := os.path.dirname(self._path)):
            raise UsageError(
                f"There is no folder {folder!r} for the database. Make it first. "
                "An absolute path has four slashes: 'sqlite:////var/lib/state.db'."
            )
        self._writer = threading.Lock()
        super().__init__()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _writing(self) -> threading.Lock:
        # SQLite makes a second writer sleep and poll. Threads queue faster on a lock.
        return self._writer

    def _prepare(self, connection: sqlite3.Connection) -> None:
        super()._prepare(connection)  # first, so that a database that we refuse stays as it was
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                # This statement does not wait for other processes that are opening the file.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
