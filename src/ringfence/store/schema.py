"""The tables. Changes only add, so that an older release still opens the database."""

from __future__ import annotations

from typing import Any

from ringfence.errors import StoreError

VERSION = 1
# Bytes, not text: they sort alike under every collation, and can hold NUL and lone surrogates.
_KEY = "owner BYTEA NOT NULL, kind BYTEA NOT NULL, id BYTEA NOT NULL"
_FIRST = (
    "CREATE TABLE ringfence_schema (version INTEGER NOT NULL)",
    f"CREATE TABLE ringfence_records ({_KEY},"
    " version BIGINT NOT NULL, data BYTEA NOT NULL, PRIMARY KEY (owner, kind, id))",
    "INSERT INTO ringfence_schema VALUES (1)",
)
ADDED_TABLES = ("ringfence_heads", "ringfence_entries", "ringfence_erasures")
# `number` counts up, so it orders journals by age. A null `queue` or `due` is in no index.
ADDED = (
    f"CREATE TABLE ringfence_heads (number {{serial}} PRIMARY KEY, {_KEY},"
    " length BIGINT NOT NULL, state BYTEA NOT NULL, lane BYTEA NOT NULL, queue BYTEA,"
    " data BYTEA NOT NULL, due FLOAT8, token BIGINT NOT NULL, expires FLOAT8 NOT NULL,"
    " term FLOAT8 NOT NULL, UNIQUE (owner, kind, id))",
    "CREATE INDEX ringfence_heads_age ON ringfence_heads (owner, kind, number)",
    "CREATE INDEX ringfence_heads_due ON ringfence_heads (kind, lane, due) WHERE due IS NOT NULL",
    "CREATE INDEX ringfence_heads_queue ON ringfence_heads (owner, kind, queue, number)"
    " WHERE queue IS NOT NULL",
    "CREATE TABLE ringfence_entries (head BIGINT NOT NULL, position BIGINT NOT NULL,"
    " entry BYTEA NOT NULL, PRIMARY KEY (head, position)){compact}",
    "CREATE TABLE ringfence_erasures (owner BIGINT PRIMARY KEY, at FLOAT8 NOT NULL){compact}",
)


def create_or_check(connection: Any, tables: set[str]) -> None:
    """Make the first tables in a new database. Refuse one that is newer, or damaged."""
    first = tables & {"ringfence_schema", "ringfence_records"}
    if not first:
        for statement in _FIRST:
            connection.execute(statement)
        return
    versions = []
    if "ringfence_schema" in tables:  # A newer release may have other tables.
        rows = connection.execute("SELECT version FROM ringfence_schema")
        versions = [version for (version,) in rows]
    if any(isinstance(version, int) and version > VERSION for version in versions):
        raise StoreError(
            f"The database has schema version {versions[0]}, and this release reads "
            f"version {VERSION}. It was left as it is. Upgrade ringfence."
        )
    added = tables.intersection(ADDED_TABLES)
    if versions != [VERSION] or len(first) < 2 or 0 < len(added) < len(ADDED_TABLES):
        raise StoreError(
            "The database is damaged: a ringfence table or the schema version is missing. "
            "It was left as it is. Restore it from a backup."
        )
