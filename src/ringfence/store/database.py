"""Connections, transactions and errors on SQL. The two databases fill in how they lock."""

from __future__ import annotations

import errno
import os
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from time import monotonic, time
from typing import Any

from ringfence._runtime.frozen import Shared
from ringfence.errors import StoreError
from ringfence.store import schema
from ringfence.store.base import P, Store, T
from ringfence.store.calls import Calls, modest
from ringfence.store.connections import Connections
from ringfence.store.waits import unavailable

CONNECTIONS, RESERVE = 8, 2


class Database(Shared, Store):
    """Pools of DB-API connections in autocommit mode, and the work that runs on them."""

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

    def _writing(self, whose: Hashable) -> AbstractContextManager[object]:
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


def _out_of_descriptors() -> bool:
    """Drivers hide this cause. A connection needs up to three descriptors, so ask for as many."""
    with ExitStack() as opened:
        try:
            for _ in range(3):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            return error.errno in (errno.EMFILE, errno.ENFILE)
    return False


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """A fork hook cannot be removed, so it must not keep its store alive."""
    reference = weakref.WeakMethod(method)

    def hook() -> None:
        if alive := reference():
            alive()

    return hook
