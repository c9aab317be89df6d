"""What is particular to PostgreSQL."""

from __future__ import annotations

from typing import Any

from ringfence.errors import UsageError, missing_extra
from ringfence.store.sql import WAIT_SECONDS, SqlStore

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise missing_extra("postgres") from error


class PostgresStore(SqlStore):
    """One database, shared by any number of machines."""

    _error = psycopg.Error
    _marker = "%s"
    # At this level a write that loses a race sees the winner's version, and is a plain conflict.
    _begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '{WAIT_SECONDS}s'"
    _begin_alone = _begin + "; SELECT pg_advisory_xact_lock(hashtext('ringfence_schema'))"
    _tables = (
        "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        " AND tablename IN ('ringfence_schema', 'ringfence_records')"
    )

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

    def _connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(autocommit=True, **self._options)

    def _lost(self, connection: psycopg.Connection[Any]) -> bool:
        return connection.closed
