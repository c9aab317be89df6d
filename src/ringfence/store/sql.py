"""Records on SQL, and an owner's data as a whole."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from math import inf
from time import time
from typing import Any

from ringfence.errors import StoreError, UsageError
from ringfence.store.base import Record, Write, conflict, decode, encode
from ringfence.store.database import Database
from ringfence.store.erasure import Erased, exported, owner_mark, work_began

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


class SqlStore(Database):
    """The statements that SQLite and PostgreSQL share."""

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

        with self._writing(owner):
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
            with self._writing(owner):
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


def _record(id: bytes, version: int, data: bytes) -> Record:
    try:
        value = json.loads(decode(data))
        if isinstance(value, dict):
            return Record(decode(id), version, value)
    except (ValueError, AttributeError, RecursionError):
        pass
    raise StoreError(f"The record {id!r} is damaged. Restore the database from a backup.")
