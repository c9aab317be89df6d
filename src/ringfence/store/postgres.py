"""What is particular to PostgreSQL. Nothing outlasts a transaction, so PgBouncer works."""

from __future__ import annotations

import threading
from collections.abc import Collection, Generator
from concurrent.futures import Future, wait
from contextvars import Context
from math import inf
from time import monotonic
from typing import Any

from ringfence.errors import StoreError, UsageError, missing_extra
from ringfence.store import schema
from ringfence.store.erasure import owner_mark
from ringfence.store.sql import SqlStore
from ringfence.store.waits import STEP_SECONDS, WAIT_SECONDS, check_wait

try:
    import psycopg
    from psycopg import errors
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise missing_extra("postgres") from error

SILENT_SECONDS = 35  # over the wait for a lock, which the server ends with a better message
_SILENT = "The database gave no answer for {}. Check that it is running, and not overloaded."
# At this level a write that loses a race sees the winner's version, and is a plain conflict.
_BEGIN = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{WAIT_SECONDS}s'"
_RECEIPTS = (
    "CREATE TABLE ringfence_receipts"
    " (stamp BIGINT PRIMARY KEY, at TIMESTAMPTZ NOT NULL DEFAULT now())"
)
# It reads nothing, and fails unless this user may change every added table.
_PROBE = "; ".join(
    f"DELETE FROM {table} WHERE false AND {table} IS NULL"  # noqa: S608
    for table in schema.ADDED_TABLES
)
_TIDY = (
    "DELETE FROM ringfence_receipts WHERE stamp IN (SELECT stamp FROM ringfence_receipts"
    " WHERE at < now() - interval '1 day' FOR UPDATE SKIP LOCKED)"
)
_STALE = (errors.ReadOnlySqlTransaction, errors.IdleInTransactionSessionTimeout)


class _Connection(psycopg.Connection[Any]):
    """It gives up on a silent server. A frozen one cannot apply `statement_timeout` itself."""

    def wait(self, gen: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().wait(_watched(gen), *args, **kwargs)
        except StoreError:
            self.close()
            raise


def _watched(steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    heard = monotonic()
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                heard = monotonic()
            else:
                check_wait(heard, SILENT_SECONDS, _SILENT)
            wanted = steps.send(ready)
    except StopIteration as stop:
        return stop.value


class PostgresStore(SqlStore):
    """One database, shared by any number of machines."""

    _error = psycopg.Error
    _marker = "%s"
    _committers = 3
    _begin_alone = _BEGIN + "; SELECT pg_advisory_xact_lock(hashtext('ringfence_schema'))"
    _begin_reading = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
    _tables = (
        "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        " AND tablename LIKE 'ringfence%'"
    )
    _now = "date_part('epoch', statement_timestamp())"

    def __init__(self, url: str) -> None:
        try:
            options: dict[str, Any] = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            options = {"host": "@"}
        # The driver would quote the URL, or a piece of a password that it took for a host.
        if any("@" in options.get(part, "") for part in ("host", "port", "dbname")):
            raise UsageError(
                "The PostgreSQL URL is not valid. Write 'postgresql://user:password@host/db', "
                "and percent-encode any of @ / % in the password."
            )
        self._options = {"connect_timeout": 10, **options}
        super().__init__()

    def _connect(self) -> Any:
        # On a thread, since the driver's wait for a connection cannot be ended.
        made, since = Future[Any](), monotonic()

        def connect() -> None:
            try:
                made.set_result(
                    _Connection.connect(autocommit=True, prepare_threshold=None, **self._options)
                )
            except Exception as error:
                made.set_exception(error)

        Context().run(threading.Thread(target=connect, name="ringfence-connect", daemon=True).start)
        try:
            while not wait([made], STEP_SECONDS).done:
                check_wait(since, inf, _SILENT)
        except BaseException:
            made.add_done_callback(lambda late: late.exception() or late.result().close())
            raise
        return made.result()

    def _begin(self, owners: Collection[str], *, alone: bool, idle: float = 5) -> str:
        # The server ends the transaction of a frozen client, whose locks others are waiting for.
        limit = f"SET LOCAL idle_in_transaction_session_timeout = {idle * 1000:.0f}"
        lock = "pg_advisory_xact_lock" if alone else "pg_advisory_xact_lock_shared"
        locks = ", ".join(f"{lock}({mark})" for mark in sorted(map(owner_mark, owners)))
        return f"{_BEGIN}; {limit}; SELECT {locks}"

    def _extend(self, connection: Any, *, create: bool) -> bool:
        made = [s.format(serial="BIGSERIAL", compact="") for s in (*schema.ADDED, _RECEIPTS)]
        try:
            connection.execute("; ".join(["SAVEPOINT added", *made * create, _PROBE, _TIDY]))
        except (errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction):
            connection.execute("ROLLBACK TO added")
            return False
        return True

    def _passing(self, error: Exception) -> bool:
        return isinstance(error, (psycopg.OperationalError, *_STALE))

    def _recover(self, connection: Any, error: Exception, since: float) -> None:
        # Dropped while idle, as by a restart, or left on a standby by a failover.
        if not (connection.closed or isinstance(error, _STALE)):
            raise error
        connection.close()

    def _unconfirmed(self, error: Exception) -> bool:
        return not isinstance(error, _STALE)

    def _lost(self, connection: Any) -> bool:
        return bool(connection.closed)

    def _clock(self, connection: Any) -> float:
        return float(connection.execute(f"SELECT {self._now}").fetchone()[0])
