"""What is particular to SQLite."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Collection, Hashable
from functools import partial
from time import monotonic, sleep
from typing import Any

from ringfence.errors import UsageError
from ringfence.store import schema
from ringfence.store.sql import SqlStore
from ringfence.store.turns import Turns
from ringfence.store.waits import STEP_SECONDS, WAIT_SECONDS, check_wait

QUEUE_SECONDS = 30
# A rewrite holds every writer and heartbeat, so a long one would cost other owners their leases.
MAX_VACUUM_BYTES = 32 << 20
_SIZE = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
_HELD = (
    "Other writers held the database for {}, so nothing was written. "
    "Look for a process with an open transaction, or use PostgreSQL."
)
_PASSING = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_PROTOCOL")


class SqliteStore(SqlStore):
    """One file in WAL mode, shared by the threads and processes of one machine."""

    _error = sqlite3.Error
    _begin_alone = "BEGIN IMMEDIATE"
    _begin_reading = "BEGIN"
    _tables = "SELECT name FROM sqlite_master WHERE name LIKE 'ringfence%'"
    _now = "((julianday('now') - 2440587.5) * 86400)"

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
        # The driver's own wait is short, since nothing can end it. `_recover` waits on.
        connection = sqlite3.connect(
            self._path, timeout=STEP_SECONDS, isolation_level=None, check_same_thread=False
        )
        connection.execute("PRAGMA secure_delete = ON")  # `erase` cannot reach what went before it.
        return connection

    def _start(self) -> None:
        super()._start()
        self._writer = Turns()

    def _begin(self, owners: Collection[str], *, alone: bool, idle: float = 5) -> str:
        return self._begin_alone

    def _extend(self, connection: Any, *, create: bool) -> bool:
        try:
            for statement in schema.ADDED if create else ():
                connection.execute(statement.format(serial="INTEGER", compact=" WITHOUT ROWID"))
        except sqlite3.Error as error:
            if not _name(error).startswith("SQLITE_READONLY"):
                raise
            return False
        return True

    def _passing(self, error: Exception) -> bool:
        return _name(error).startswith(_PASSING)

    def _recover(self, connection: Any, error: Exception, since: float) -> Any:
        if not _name(error).startswith("SQLITE_BUSY"):
            raise error
        check_wait(since, WAIT_SECONDS, _HELD)
        sleep(0.001)  # A change of journal mode does not wait by itself.
        return connection

    def _writing(self, whose: Hashable) -> Turns:
        # SQLite makes a second writer sleep and poll. Threads queue faster here, and they do so
        # before they take a connection, so that waiting writers leave the pool to readers.
        return self._writer.take(whose, partial(check_wait, monotonic(), QUEUE_SECONDS, _HELD))

    def _prepare(self, connection: sqlite3.Connection) -> None:
        super()._prepare(connection)  # first, so that a database that we refuse stays as it was
        since = monotonic()
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.Error as error:
                self._recover(connection, error, since)

    def _erase(self, owner: str) -> None:
        super()._erase(owner)
        # Stray copies linger in the log, and in the gaps of pages that were split.
        if self._run(lambda db: db.execute(_SIZE).fetchone()[0]) <= MAX_VACUUM_BYTES:
            with self._writing(owner):
                self._run(lambda db: db.execute("VACUUM"))
        since = monotonic()
        while self._run(lambda db: db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]):
            problem = (
                "The owner's rows are deleted, but a reader kept the database's log in use for "
                "{}, so their text may still be in it. End that transaction, and erase again."
            )
            check_wait(since, WAIT_SECONDS, problem)
            sleep(0.01)


def _name(error: Exception) -> str:
    return getattr(error, "sqlite_errorname", "")
