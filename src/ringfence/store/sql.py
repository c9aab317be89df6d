"""The store on SQL. SQLite and PostgreSQL differ only in how they connect and lock."""

from __future__ import annotations

import errno
import json
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from math import inf
from time import monotonic, time
from typing import Any

from ringfence.errors import StoreError, UsageError
from ringfence.store import schema
from ringfence.store.base import P, Record, Store, T, Write, conflict, decode, encode
from ringfence.store.calls import Calls, modest
from ringfence.store.connections import Connections
from ringfence.store.erasure import Erased, exported, owner_mark, work_began
from ringfence.store.waits import unavailable

CONNECTIONS, RESERVE = 8, 2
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
_EXPORT = (
    "SELECT kind, id, version, data FROM ringfence_records WHERE owner = ? ORDER BY kind, id",
    "SELECT number, kind, id, state, data FROM ringfence_heads WHERE owner = ?"
    " ORDER BY kind, number",
    "SELECT head, entry FROM ringfence_heads JOIN ringfence_entries ON head = number"
    " WHERE owner = ? ORDER BY head, position",
)
_ERASE = (
    "DELETE FROM ringfence_entries"
    " WHERE head IN (SELECT number FROM ringfence_heads WHERE owner = ?)",
    "DELETE FROM ringfence_heads WHERE owner = ?",
    "DELETE FROM ringfence_records WHERE owner = ?",
)
_MARK = (
    "INSERT INTO ringfence_erasures VALUES (?, ?)"
    " ON CONFLICT (owner) DO UPDATE SET at = excluded.at"
)


class SqlStore(Store):
    """Pools of DB-API connections in autocommit mode, and the statements that run on them."""

    _error: type[Exception]  # the base of the driver's errors
    _begin_alone: str  # starts a transaction that excludes all others of its kind
    _begin_reading: str  # starts a transaction that sees one moment
    _tables: str  # lists those of our tables that exist
    _now: str  # the database's clock, in seconds
    _marker = "?"
    _committers = 1
    _extended = False  # whether it has the use of the tables for journals and erasures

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

    @abstractmethod
    def _begin(self, owners: Collection[str], *, alone: bool, idle: float = 5) -> str:
        """Start a write for these owners. If `alone`, no other write for them runs beside it."""

    @abstractmethod
    def _extend(self, connection: Any, *, create: bool) -> bool:
        """Make the added tables if asked, and say whether this user may use them."""

    @abstractmethod
    def _passing(self, error: Exception) -> bool:
        """Whether the error may be gone in a moment."""

    @abstractmethod
    def _recover(self, connection: Any, error: Exception, since: float) -> Any:
        """The connection on which to go again, or `None` for a new one. Otherwise raise."""

    def _unconfirmed(self, error: Exception) -> bool:
        """Whether a commit that ended with this error may have landed."""
        return False

    def _lost(self, connection: Any) -> bool:
        return False

    def _writing(self) -> AbstractContextManager[object]:
        """Held around each write, before its connection is taken."""
        return nullcontext()

    def _clock(self, connection: Any) -> float:
        return time()

    def _start(self) -> None:
        self._calls = Calls()
        # Commits and heartbeats have their own, so that no number of other calls holds them up.
        self._pools = [Connections(size) for size in (CONNECTIONS, RESERVE, self._committers, 1)]
        self._pool, self._reserve, self._commit_pool, self._beat_pool = self._pools

    def _pause(self) -> None:
        for pool in self._pools:
            pool.pause()

    def _resume(self) -> None:
        for pool in self._pools:
            pool.resume()

    def close(self) -> None:
        super().close()
        self._calls.close()
        self._pause()
        self._resume()

    async def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._check_open()
        return await self._calls.run(fn, args, kwargs)

    def _run(self, work: Callable[[Any], T], pool: Connections | None = None) -> T:
        if pool is None:
            pool = self._reserve if modest.get() and not self._pool.has_spare() else self._pool
        since, connection = monotonic(), pool.take()
        try:
            while True:
                self._check_open()
                fresh = connection is None
                connection = connection or self._connect()
                try:
                    return work(connection)
                except self._error as error:
                    # Nothing was committed, so it is safe to go again.
                    if (connection := self._recover(connection, error, since)) is None and fresh:
                        raise
        except (self._error, OSError) as error:
            raise self._failure(error) from None
        finally:
            pool.give(None if connection is None or self._lost(connection) else connection)

    def _failure(self, error: Exception) -> StoreError:
        if _out_of_descriptors():
            return unavailable(
                "The database cannot be opened, because this process has too many open files. "
                "Close some, do less at once, or raise the limit with `ulimit -n`."
            )
        return (unavailable if self._passing(error) else StoreError)(
            f"The database failed: {str(error).strip()}. Check the store's URL, and that the "
            "database is reachable and writable. If it is damaged, restore it from a backup."
        )

    def _execute(self, connection: Any, statement: str, *values: object) -> Any:
        return connection.execute(statement.replace("?", self._marker), values)

    @contextmanager
    def _transaction(self, connection: Any, begin: str) -> Iterator[Any]:
        try:
            yield connection.execute(begin)
            try:
                connection.execute("COMMIT")
            except (self._error, StoreError) as error:
                if not self._unconfirmed(error):
                    raise
                # Not the driver's error, or `_run` might repeat a write that did land.
                raise unavailable(
                    f"The database did not confirm a write: {str(error).strip().rstrip('.')}. "
                    "Read the records to see whether it took effect."
                ) from None
        except BaseException:
            if not self._lost(connection):
                connection.rollback()
            raise

    def _prepare(self, connection: Any) -> None:
        with self._transaction(connection, self._begin_alone):
            tables = {name for (name,) in connection.execute(self._tables).fetchall()}
            schema.create_or_check(connection, tables)
            self._extended = self._extend(connection, create=tables.isdisjoint(schema.ADDED_TABLES))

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
        changes, began = in_lock_order(writes), work_began(owner)

        def work(connection: Any) -> None:
            with self._transaction(connection, self._begin([owner], alone=False)):
                if began < inf and self._erasures(connection, [owner]).get(owner, 0) > began:
                    raise Erased
                self._apply(connection, owner, changes)

        with self._writing():
            self._run(work)

    def _apply(self, connection: Any, owner: str, changes: list[tuple[Write, bytes]]) -> None:
        for write, data in changes:
            if not self._change(connection, owner, write, data):
                raise conflict(write)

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

    def _erasures(self, connection: Any, owners: Collection[str]) -> dict[str, float]:
        """When each of these owners was last erased, by this machine's clock."""
        if not (self._extended and owners):
            return {}
        marks = {owner_mark(owner): owner for owner in owners}
        select = f"SELECT owner, at FROM ringfence_erasures WHERE owner IN ({slots(len(marks))})"  # noqa: S608
        if not (rows := self._execute(connection, select, *marks).fetchall()):
            return {}
        # Of all the differences between the two clocks that this reading allows, the smallest.
        before, theirs, after = time(), self._clock(connection), time()
        ahead = theirs - min(max(theirs, before), after)
        return {marks[mark]: at - ahead for mark, at in rows}

    def _erased_at(self, owner: str) -> float:
        return self._run(lambda db: self._erasures(db, [owner]).get(owner, 0.0))

    def _export(self, owner: str) -> dict[str, Any]:
        def work(db: Any) -> list[list[Any]]:
            with self._transaction(db, self._begin_reading):
                return [self._execute(db, select, encode(owner)).fetchall() for select in _EXPORT]

        self._require_extended("export")
        records, heads, rows = self._run(work)
        entries: dict[int, list[str]] = {head[0]: [] for head in heads}
        for number, entry in rows:
            entries[number].append(decode(entry))
        return exported(
            owner,
            ((decode(kind), decode(row[0]), row[1], _record(*row).data) for kind, *row in records),
            ((decode(k), decode(i), decode(s), decode(d), entries[n]) for n, k, i, s, d in heads),
        )

    def _erase(self, owner: str) -> None:
        def work(db: Any) -> None:
            with self._transaction(db, self._begin([owner], alone=True)):
                for delete in _ERASE:
                    self._execute(db, delete, encode(owner))
                self._execute(db, _MARK, owner_mark(owner), self._clock(db))

        self._require_extended("erase")
        # A request that begins during the first commit can still read. The second mark is after it.
        for _ in range(2):
            with self._writing():
                self._run(work)

    def _require_extended(self, what: str) -> None:
        if not self._extended:
            raise self._unsupported(what)

    def _unsupported(self, what: str) -> UsageError:
        return UsageError(
            f"{what} needs tables that this database user may not make or use. Open the store once "
            "as the database's owner, and grant this user the tables and sequences `ringfence_*`."
        )


def slots(count: int, slot: str = "?") -> str:
    return ", ".join([slot] * count)


def in_lock_order(writes: Sequence[Write]) -> list[tuple[Write, bytes]]:
    """Each write with its bytes. Every writer locks rows in one order, so no two can deadlock."""
    ordered = sorted(writes, key=lambda write: (write.kind, write.id))
    return [(write, encode(json.dumps(write.data, ensure_ascii=False))) for write in ordered]


def _out_of_descriptors() -> bool:
    """Drivers hide this cause. A connection needs up to three descriptors, so ask for as many."""
    with ExitStack() as opened:
        try:
            for _ in range(3):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error.errno in (errno.EMFILE, errno.ENFILE)
    return False


def _record(id: bytes, version: int, data: bytes) -> Record:
    try:
        value = json.loads(decode(data))
        if isinstance(value, dict):
            return Record(decode(id), version, value)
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
