"""Versioned JSON records, kept apart by owner: in memory, on SQLite or on PostgreSQL."""

from ringfence.errors import UsageError
from ringfence.store.base import Record, Store, Write
from ringfence.store.memory import MemoryStore

__all__ = ["Record", "Store", "Write", "open_store"]


def open_store(url: str) -> Store:
    """Open a store, and make its tables if they are new.

    Args:
        url: `memory:`, `sqlite:///relative/path`, `sqlite:////absolute/path` or `postgresql://…`.

    Raises:
        StoreError: The database cannot be reached, is damaged, or is from a newer release.
    """
    if url == "memory:":
        return MemoryStore()
    if isinstance(url, str) and url.startswith("sqlite:///"):
        from ringfence.store.sqlite import SqliteStore

        return SqliteStore(url.removeprefix("sqlite:///"))
    if isinstance(url, str) and url.startswith(("postgresql://", "postgres://")):
        from ringfence.store.postgres import PostgresStore

        return PostgresStore(url)
    # The URL is not repeated here, because it may hold a password.
    raise UsageError(
        "That is not a store URL. Use 'memory:', 'sqlite:///path' or 'postgresql://user@host/db'."
    )
