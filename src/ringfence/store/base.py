"""The contract that every back end keeps, and the checks that they share."""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any, ParamSpec, Self, TypeVar

from ringfence._runtime.checks import check_limit
from ringfence.errors import ConflictError, LimitError, StoreError, UsageError

P = ParamSpec("P")
T = TypeVar("T")

MAX_KEY_BYTES = 2000  # PostgreSQL cannot index much more.
MAX_DEPTH = 100


@dataclass(frozen=True, slots=True)
class Record:
    """A stored record, as it was when it was read.

    Attributes:
        id: Unique within one owner and kind.
        version: 1 for a new record. Each write adds 1.
        data: The reader's own copy.
    """

    id: str
    version: int
    data: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Write:
    """One change to one record.

    Attributes:
        kind: The collection that holds the record.
        id: The record's id.
        data: A JSON object, or `None` to delete the record.
        version: The version that the record must have now: 0 if it must not exist, `None` for any.
    """

    kind: str
    id: str
    data: Mapping[str, Any] | None
    version: int | None = None


class Store(ABC):
    """Versioned JSON records, by owner, kind and id. Make one with `open_store`.

    One store serves any number of threads and event loops. As a context manager it closes on exit.
    """

    _closed = False
    _journals: Any = None  # made by `inner.journals`

    def get(self, owner: str, kind: str, id: str) -> Record | None:
        """Read one record, or `None` if this owner has none with that id."""
        self._check(owner, kind, id)
        return self._get(owner, kind, id)

    def write(self, owner: str, *writes: Write) -> None:
        """Make all of the changes, in order, or none of them.

        Raises:
            ConflictError: A record does not have the version that its `Write` expects.
        """
        self._check(owner)
        self._write(owner, [checked(owner, write) for write in writes])

    def list(
        self, owner: str, kind: str, *, prefix: str = "", after: str = "", limit: int = 100
    ) -> builtins.list[Record]:
        """Read one page of records, in the order of their ids' code points.

        Args:
            owner: Whose records to read.
            kind: The collection.
            prefix: Only ids that start with this.
            after: Only ids after this one: the last id of the page before.
            limit: The most records to return.
        """
        self._check(owner, kind, prefix, after)
        check_limit("limit", limit, least=1, required=True)
        # NUL is the least character, so this is the least id that both conditions allow.
        return self._list(owner, kind, prefix, max(prefix, after + "\0"), limit)

    @abstractmethod
    async def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a sync function that uses this store, without blocking the event loop.

        It runs inline on the memory store, and otherwise on one of the store's threads, in the
        caller's context. If the caller is cancelled, a queued call is withdrawn. One that has
        begun is waited for, so that no later call overtakes it, but stops waiting for the database.
        """

    def export(self, owner: str) -> dict[str, Any]:
        """All that is stored for one owner, read at one moment, as a JSON object.

        It has `records` (`kind`, `id`, `version`, `data`) and `journals` (`kind`, `id`, `state`,
        `data`, `entries`). A `TokenStore`'s tokens are left out.
        """
        self._check(owner)
        return self._export(owner)

    def erase(self, owner: str) -> None:
        """Delete all that is stored for one owner, and stop that owner's runs and plans.

        The owner's requests that began before this call can write nothing more, in any process.
        """
        self._check(owner)
        try:
            self._erase(owner)
        finally:
            if self._journals:
                self._journals.after_erase(owner)

    def close(self) -> None:
        """Release what the store holds. Any later use raises `StoreError`."""
        if self._journals:
            self._journals.finish()
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @abstractmethod
    def _get(self, owner: str, kind: str, id: str) -> Record | None: ...

    @abstractmethod
    def _write(self, owner: str, writes: Sequence[Write]) -> None: ...

    @abstractmethod
    def _list(
        self, owner: str, kind: str, prefix: str, start: str, limit: int
    ) -> builtins.list[Record]: ...

    def _export(self, owner: str) -> dict[str, Any]:
        raise self._unsupported("export")

    def _erase(self, owner: str) -> None:
        raise self._unsupported("erase")

    def _erased_at(self, owner: str) -> float:
        """When the owner was last erased, by this machine's clock, or 0."""
        return 0.0

    def _unsupported(self, what: str) -> UsageError:
        return UsageError(
            f"{what} needs more than get, write and list, which are all that "
            f"{type(self).__name__} has. Use a store from open_store()."
        )

    def _check_open(self) -> None:
        if self._closed:
            raise StoreError("This store is closed. Keep it open until its last user has finished.")

    def _check(self, owner: str, *names: str) -> None:
        self._check_open()
        if not owner or not isinstance(owner, str):
            raise UsageError(
                "Stored records belong to an owner, and none was named. "
                "Set one, as text, with `RequestContext(owner=...)`."
            )
        for name in names:
            if not isinstance(name, str):
                raise UsageError(f"An id or a kind cannot be {name!r:.40}. Give it as text.")


def conflict(write: Write) -> ConflictError:
    """The error for a write whose expected version is wrong."""
    state = f"is not at version {write.version}" if write.version else "exists already"
    return ConflictError(
        f"The {write.kind} record {write.id!r} {state}, so nothing was written. Read it again."
    )


def encode(text: str) -> bytes:
    """UTF-8 that keeps lone surrogates. Its byte order is the order of the code points."""
    return text.encode("utf-8", "surrogatepass")


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")


def copy_json(value: Any, depth: int = 0) -> Any:
    """A deep copy, as JSON would give it back. Strings are shared, so long ones cost nothing."""
    kind = type(value)
    if kind is str or value is None or kind is bool or (kind is int and value.bit_length() < 2000):
        return value
    if depth > MAX_DEPTH:
        raise LimitError(f"The data nests over {MAX_DEPTH} deep, or holds itself. Flatten it.")
    if kind is dict or isinstance(value, Mapping):
        return {
            key if type(key) is str else _key(key): (
                item if type(item) is str else copy_json(item, depth + 1)
            )
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [copy_json(item, depth + 1) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) and value.bit_length() < 2000:
        return int(value)
    if isinstance(value, float) and isfinite(value):
        return float(value)
    raise UsageError(f"This {kind.__name__} is not a JSON value. Convert it, say to text, first.")


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise UsageError(f"A JSON object cannot have the key {key!r:.40}. Give it as text.")
    return str.__str__(key)


def checked(owner: str, write: Write) -> Write:
    if not isinstance(write, Write):
        raise UsageError("Each change must be a Write. For a list, use write(owner, *writes).")
    kind, key, data, version = write.kind, write.id, write.data, write.version
    if not (isinstance(kind, str) and isinstance(key, str) and kind and key):
        raise UsageError("A Write needs a kind and an id. Give both as text that is not empty.")
    if len(encode(owner + kind + key)) > MAX_KEY_BYTES:
        raise LimitError(f"Owner, kind and id are over {MAX_KEY_BYTES} bytes in all. Shorten them.")
    if version is not None and (type(version) is not int or not 0 <= version < 2**63):
        raise UsageError(f"A version cannot be {version!r:.40}. Give the one that you read, or 0.")
    if data is not None and type(data) is not dict and not isinstance(data, Mapping):
        raise UsageError("A record's data must be a JSON object. Wrap it: {'value': ...}.")
    return Write(kind, key, copy_json(data), version)
