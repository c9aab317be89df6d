"""What is particular to SQLite."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Sequence

from ringfence.errors import StoreError, UsageError
from ringfence.store.base import Write
from ringfence.store.sql import WAIT_SECONDS, SqlStore

QUEUE_SECONDS = 30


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
        super().__init__()

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path, timeout=WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )

    def _start(self) -> None:
        super()._start()
        self._writer = threading.Lock()

    def _write(self, owner: str, writes: Sequence[Write]) -> None:
        # SQLite makes a second writer sleep and poll. Threads queue faster on a lock, and they
        # take it before a connection, so that waiting writers leave the pool to readers.
        if not self._writer.acquire(timeout=QUEUE_SECONDS):
            raise StoreError(
                f"Other writers held the database for {QUEUE_SECONDS} s, so nothing was written. "
                "Look for a process with an open transaction, or use PostgreSQL."
            )
        try:
            super()._write(owner, writes)
        finally:
            self._writer.release()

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
