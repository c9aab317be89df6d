"""The store on SQL. SQLite and PostgreSQL differ only in how they connect and lock."""

from __future__ import annotations

import asyncio
import json
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from functools import partial
from queue import LifoQueue
from typing import Any

from ringfence.errors import StoreError
from ringfence.store.base import P, Record, Store, T, Write, conflict, encode

SCHEMA_VERSION = 1
CONNECTIONS = 8
WAIT_SECONDS = 30
_in_call = ContextVar("ringfence.in_store_call", default=False)

# Bytes, not text: they sort alike under every collation, and can hold NUL and lone surrogates.
_SCHEMA = (
    "CREATE TABLE ringfence_schema (version INTEGER NOT NULL)",
    "CREATE TABLE ringfence_records (owner BYTEA NOT NULL, kind BYTEA NOT NULL, id BYTEA NOT NULL,"
    " version BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (owner, kind, id))",
)
_SELECT = "SELECT id, version, data FROM ringfence_records WHERE owner = ? AND kind = ? AND "
_INSERT = (
    "INSERT INTO ringfence_records (data, owner, kind, id, version) VALUES (?, ?, ?, ?, 1)"
    " ON CONFLICT (owner, kind, id) DO "
)
_REPLACE = "UPDATE SET data = excluded.data, version = ringfence_records.version + 1"
_UPDATE = (
    "UPDATE ringfence_records SET data = ?, version = version + 1"
    " WHERE owner = ? AND kind = ? AND id = ? AND version = ?"
)
_DELETE = "DELETE FROM ringfence_records WHERE owner = ? AND kind = ? AND id = ?"


class SqlStore(Store):
    """A pool of DB-API connections in autocommit mode, and the statements that run on them."""

    _error: type[Exception]  # the base of the driver's errors
    _begin: str
    _begin_alone: str  # starts a transaction that excludes all others of its kind
    _tables: str  # lists those of our tables that exist
    _marker = "?"

    def __init__(self) -> None:
        self._start()
        try:
            self._run(self._prepare)
        except BaseException:
            self.close()
            raise
        if hasattr(os, "register_at_fork"):  # pragma: no branch
            # A child that inherits a connection shares its socket, or believes that it holds its
            # file locks. So no connection is open while the process forks.
            os.register_at_fork(
                before=_weakly(self._pause),
                after_in_parent=_weakly(self._resume),
                after_in_child=_weakly(self._start),
            )

    @abstractmethod
    def _connect(self) -> Any: ...

    def _lost(self, connection: Any) -> bool:
        """Whether the server has dropped this connection."""
        return False

    def _start(self) -> None:
        self._threads = ThreadPoolExecutor(2 * CONNECTIONS, "ringfence-store")
        self._pausing = threading.Lock()
        self._pool: LifoQueue[Any] = LifoQueue()  # None is the right to make a connection
        for _ in range(CONNECTIONS):
            self._pool.put(None)

    def _pause(self) -> None:
        """Wait for the statements under way, and close every connection."""
        self._pausing.acquire()
        for _ in range(CONNECTIONS):
            if connection := self._pool.get():
                connection.close()

    def _resume(self) -> None:
        for _ in range(CONNECTIONS):
            self._pool.put(None)
        self._pausing.release()

    def close(self) -> None:
        super().close()
        self._threads.shutdown(wait=False)
        self._pause()
        self._resume()

    async def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._check_open()
        # A call within a call, as when `fn` runs an agent, must not queue behind its own caller.
        threads = None if _in_call.get() else self._threads
        context = copy_context()
        context.run(_in_call.set, True)
        work = partial(context.run, fn, *args, **kwargs)
        # Submitted from an empty Context, so that a new thread cannot inherit this request.
        submit = partial(asyncio.get_running_loop().run_in_executor, threads, work)
        future = Context().run(submit)
        cancelled = None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled from future.exception()
        return future.result()

    def _run(self, work: Callable[[Any], T]) -> T:
        connection = self._pool.get()
        try:
            self._check_open()
            if connection:
                try:
                    return work(connection)
                except self._error:
                    # Dropped while idle, as by a restart. Nothing was committed, so go again.
                    if not self._lost(connection):
                        raise
                    connection.close()
            connection = self._connect()
            return work(connection)
        except self._error as error:
            raise StoreError(
                f"The database failed: {str(error).strip()}. Check the store's URL, and that the "
                "database is reachable and writable. If it is damaged, restore it from a backup."
            ) from None
        finally:
            self._pool.put(connection)

    def _execute(self, connection: Any, statement: str, *values: object) -> Any:
        return connection.execute(statement.replace("?", self._marker), values)

    @contextmanager
    def _transaction(self, connection: Any, begin: str) -> Iterator[None]:
        try:
            connection.execute(begin)
            yield
            try:
                connection.commit()
            except self._error as error:
                # Not the driver's error, or `_run` might repeat a write that did land.
                raise StoreError(
                    f"The database did not confirm a write: {str(error).strip()}. "
                    "Read the records to see whether it took effect."
                ) from None
        except BaseException:
            if not self._lost(connection):
                connection.rollback()
            raise

    def _prepare(self, connection: Any) -> None:
        with self._transaction(connection, self._begin_alone):
            tables = connection.execute(self._tables).fetchall()
            if not tables:
                for statement in _SCHEMA:
                    connection.execute(statement)
                self._execute(connection, "INSERT INTO ringfence_schema VALUES (?)", SCHEMA_VERSION)
                return
            versions = []
            if ("ringfence_schema",) in tables:  # A newer release may have other tables.
                rows = connection.execute("SELECT version FROM ringfence_schema")
                versions = [version for (version,) in rows]
            if any(isinstance(version, int) and version > SCHEMA_VERSION for version in versions):
                raise StoreError(
                    f"The database has schema version {versions[0]}, and this release reads "
                    f"version {SCHEMA_VERSION}. It was left as it is. Upgrade ringfence."
                )
            if versions != [SCHEMA_VERSION] or len(tables) < len(_SCHEMA):
                raise StoreError(
                    "The database is damaged: a ringfence table or the schema version is missing. "
                    "It was left as it is. Restore it from a backup."
                )

    def _select(self, condition: str, *values: object) -> list[Record]:
        rows = self._run(lambda db: self._execute(db, _SELECT + condition, *values).fetchall())
        return [_record(*row) for row in rows]

    def _get(self, owner: str, kind: str, id: str) -> Record | None:
        found = self._select("id = ?", encode(owner), encode(kind), encode(id))
        return found[0] if found else None

    def _list(self, owner: str, kind: str, prefix: str, start: str, limit: int) -> list[Record]:
        end = encode(prefix) + b"\xff"  # a byte that UTF-8 never uses
        condition = "id >= ? AND id < ? ORDER BY id LIMIT ?"
        return self._select(condition, encode(owner), encode(kind), encode(start), end, limit)

    def _write(self, owner: str, writes: Sequence[Write]) -> None:
        # Every writer locks rows in one order, so no two can deadlock.
        ordered = sorted(writes, key=lambda write: (write.kind, write.id))
        encoded = [encode(json.dumps(write.data, ensure_ascii=False)) for write in ordered]

        def work(connection: Any) -> None:
            with self._transaction(connection, self._begin):
                for write, data in zip(ordered, encoded, strict=True):
                    if not self._change(connection, owner, write, data):
                        raise conflict(write)

        self._run(work)

    def _change(self, connection: Any, owner: str, write: Write, data: bytes) -> bool:
        """Make one change, and say whether the record had the expected version."""

        def changed(statement: str, *values: object) -> bool:
            return bool(self._execute(connection, statement, *values).rowcount)

        key, version = (encode(owner), encode(write.kind), encode(write.id)), write.version
        if write.data is None:
            if version:
                return changed(_DELETE + " AND version = ?", *key, version)
            return not changed(_DELETE, *key) or version is None
        if version:
            return changed(_UPDATE, data, *key, version)
        return changed(_INSERT + (_REPLACE if version is None else "NOTHING"), data, *key)


def _record(id: bytes, version: int, data: bytes) -> Record:
    try:
        value = json.loads(data.decode("utf-8", "surrogatepass"))
        if isinstance(value, dict):
            return Record(id.decode("utf-8", "surrogatepass"), version, value)
    except (ValueError, AttributeError, RecursionError):
        pass
    raise StoreError(f"The record {id!r} is damaged. Restore the database from a backup.")


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """A fork hook cannot be removed, so it must not keep its store alive."""
    reference = weakref.WeakMethod(method)

    def hook() -> None:
        if alive := reference():
            alive()

    return hook
