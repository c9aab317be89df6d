"""Journals on SQL. A batch takes the same few statements, however many jobs it has."""

# ruff: noqa: S608 (only constants and our own numbers are put into statements)

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count
from math import inf
from typing import Any

from ringfence.errors import ConflictError
from ringfence.store.base import decode, encode
from ringfence.store.erasure import Erased
from ringfence.store.heads import Head, Key, Lease, Row, compact
from ringfence.store.journal.backend import Backend, Batch, Job
from ringfence.store.sql import SqlStore, in_lock_order, slots

VALUES = 900  # in one statement; older SQLite takes 999
_ROW = ", ".join(Row._fields)
_ADD = "INSERT INTO ringfence_entries VALUES {}"
_PUT = (
    f"INSERT INTO ringfence_heads (owner, kind, id, {_ROW}) VALUES {{}} ON CONFLICT (number)"
    f" DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in Row._fields[1:])}"
)


class InSql(Backend):
    """As it stands it serves SQLite, where one writer at a time has the whole file."""

    _lock = ""
    _skip = ""

    def __init__(self, store: SqlStore) -> None:
        self._store = store
        self.threads = store._committers
        self._select = f"SELECT owner, kind, id, {store._now}, {_ROW} FROM ringfence_heads"
        self._step = (
            f"UPDATE ringfence_heads SET length = ?, expires = {store._now} + term,"
            " data = coalesce(?, data) WHERE number = ? AND token = ? AND length = ?"
        )

    def commit(self, batch: Batch) -> None:
        store, owners = self._store, {job.owner for job in batch.jobs}

        def work(db: Any) -> None:
            begin = store._begin(owners, alone=True, idle=2 ** min(batch.tries, 5))
            with store._transaction(db, begin):
                if self._is_new(db, batch) and not self._append(db, batch.jobs):
                    self._apply(db, batch.jobs)

        with store._writing(Batch):
            store._run(work, store._commit_pool)

    def _is_new(self, db: Any, batch: Batch) -> bool:
        return True  # SQLite always says how a commit ended.

    def _numbers(self, db: Any, wanted: int) -> Iterator[int]:
        (last,) = db.execute("SELECT max(number) FROM ringfence_heads").fetchone()
        return count((last or 0) + 1)

    def _append(self, db: Any, jobs: builtins.list[Job]) -> bool:
        """The commonest batch, one holder's next step, with no read. False if it did nothing."""
        job, change = jobs[0], jobs[0].changes[0]
        lease, at = change.lease, change.at
        if not (len(jobs) == len(job.changes) == 1 and lease and at and change.entries):
            return False
        if job.writes or change.take or change.force or change.release or change.delete:
            return False
        if (change.state, change.lane, change.queue, change.due_in) != (None,) * 4:
            return False
        data = None if change.data is None else encode(compact(change.data))
        values = (at + len(change.entries), data, lease.number, lease.token, at)
        if not self._store._execute(db, self._step, *values).rowcount:
            return False
        entries = [(lease.number, n, encode(text)) for n, text in enumerate(change.entries, at)]
        self._many(db, _ADD, entries)
        job.error, job.rows = None, {change.key: Row(lease.number, token=lease.token)}
        return True

    def _apply(self, db: Any, jobs: builtins.list[Job]) -> None:
        store = self._store
        names = {c.key: tuple(map(encode, c.key)) for job in jobs for c in job.changes}
        now, before = self._load(db, names)
        # An erase deletes every lease, so a job that holds one needs no other check.
        unsure = {j.owner for j in jobs if j.began < inf and not _holds(j)}
        erased, number = store._erasures(db, unsure), self._numberer(db, len(names))
        rows: dict[Key, Row | None] = dict(before)
        entries: builtins.list[tuple[int, int, bytes]] = []
        for job in jobs:
            job.error = None
            try:
                steps = job.work_out(rows, now, number, erased.get(job.owner, 0.0))
                self._write_records(db, job)
            except (ConflictError, Erased) as error:
                job.error = error
                continue
            rows.update(job.rows)
            for change, row in steps:
                if row:
                    texts = enumerate(change.entries, row.length - len(change.entries))
                    entries += [(row.number, at, encode(text)) for at, text in texts]
        alive = {row.number for row in rows.values() if row}
        if gone := ", ".join(str(r.number) for r in before.values() if r.number not in alive):
            db.execute(f"DELETE FROM ringfence_entries WHERE head IN ({gone})")
            db.execute(f"DELETE FROM ringfence_heads WHERE number IN ({gone})")
        heads = [(*names[k], *_stored(r)) for k, r in rows.items() if r and r != before.get(k)]
        self._many(db, _PUT, heads)
        kept = [entry for entry in entries if entry[0] in alive]
        self._many(db, _ADD, kept)

    def _load(self, db: Any, names: dict[Key, tuple[bytes, ...]]) -> tuple[float, dict[Key, Row]]:
        select = (
            f"SELECT owner, kind, id, {self._store._now}, {_ROW} FROM (VALUES {{}}) AS wanted"
            " CROSS JOIN ringfence_heads WHERE owner = column1 AND kind = column2 AND id = column3"
        )
        cursors = self._many(db, select + self._lock, [*names.values()])
        found = [_loaded(row) for cursor in cursors for row in cursor.fetchall()]
        now = found[0][1] if found else db.execute(f"SELECT {self._store._now}").fetchone()[0]
        return now, {key: row for key, _, row in found}

    def _numberer(self, db: Any, wanted: int) -> Callable[[], int]:
        def numbers() -> Iterator[int]:  # lazy, since most batches make no row
            while True:
                yield from self._numbers(db, wanted)

        return numbers().__next__

    def _write_records(self, db: Any, job: Job) -> None:
        if job.writes:
            db.execute("SAVEPOINT job")
            try:
                self._store._apply(db, job.owner, in_lock_order(job.writes))
            except ConflictError:
                db.execute("ROLLBACK TO job")
                raise
            db.execute("RELEASE job")

    def _many(self, db: Any, statement: str, rows: Sequence[Sequence[Any]]) -> builtins.list[Any]:
        if not rows:
            return []
        slot, step = f"({slots(len(rows[0]))})", VALUES // len(rows[0])
        return [
            self._store._execute(db, statement.format(slots(len(part), slot)), *chain(*part))
            for part in (rows[first : first + step] for first in range(0, len(rows), step))
        ]

    def renew(self, leases: Sequence[Lease], *, extend: bool) -> dict[int, float]:
        store = self._store
        numbers = ", ".join(str(lease.number) for lease in leases)
        tokens = ", ".join(str(lease.token) for lease in leases)
        ours = f"FROM ringfence_heads WHERE number IN ({numbers}) AND token IN ({tokens})"
        if extend:
            update = f"UPDATE ringfence_heads SET expires = {store._now} + term WHERE number IN"
            update += f" (SELECT number {ours}{self._skip})"
            with store._writing(Lease):
                store._run(lambda db: db.execute(update), store._beat_pool)
        select = f"SELECT token, expires - {store._now} {ours}"
        return dict(store._run(lambda db: db.execute(select).fetchall(), store._beat_pool))

    def _fetch(self, select: str, *values: object) -> builtins.list[Any]:
        store = self._store
        return store._run(lambda db: [*store._execute(db, select, *values)])

    def read(self, key: Key, after: int) -> tuple[Head | None, builtins.list[str]]:
        # One statement, so that the head and the entries are of one moment.
        where = "WHERE owner = ? AND kind = ? AND id = ?"
        select = (
            f"SELECT -1 AS position, NULL AS entry, owner, kind, id, {self._store._now}, {_ROW}"
            f" FROM ringfence_heads {where} UNION ALL SELECT position, entry, {slots(14, 'NULL')}"
            f" FROM ringfence_heads JOIN ringfence_entries ON head = number {where}"
            " AND position >= ? ORDER BY position"
        )
        name = [*map(encode, key)]
        if not (rows := self._fetch(select, *name, *name, after)):
            return None, []
        return _head(rows[0][2:]), [decode(row[1]) for row in rows[1:]]

    def list(
        self, owner: str, kind: str, state: str | None, queue: str | None, limit: int, oldest: bool
    ) -> builtins.list[Head]:
        equal = {"owner": owner, "kind": kind, "state": state, "queue": queue or None}
        given = {name: encode(value) for name, value in equal.items() if value is not None}
        where = " AND ".join(f"{name} = ?" for name in given) + " AND queue IS NULL" * (queue == "")
        select = f"{self._select} WHERE {where} ORDER BY number {'' if oldest else 'DESC'} LIMIT ?"
        return [*map(_head, self._fetch(select, *given.values(), limit))]

    def due(self, kind: str, lanes: Sequence[str], limit: int, last: str) -> builtins.list[Head]:
        now = self._store._now
        ranked = (
            f"SELECT number AS chosen, owner AS whose, expires <= {now} AS free, row_number()"
            f" OVER (PARTITION BY owner ORDER BY expires <= {now}, due, number) AS turn"
            f" FROM ringfence_heads AS this WHERE kind = ? AND lane IN ({slots(len(lanes))})"
            f" AND due <= {now} AND (queue IS NULL OR number = (SELECT min(number) FROM"
            " ringfence_heads WHERE owner = this.owner AND kind = this.kind"
            " AND queue = this.queue))"
        )
        select = (
            f"{self._select} JOIN (SELECT chosen, whose, turn, whose <= ? AS served"
            f" FROM ({ranked}) AS ranked WHERE free ORDER BY turn, served, whose LIMIT ?) AS page"
            " ON number = chosen ORDER BY turn, served, whose"
        )
        values = (encode(last), encode(kind), *map(encode, lanes), limit)
        return [*map(_head, self._fetch(select, *values))]


def _holds(job: Job) -> bool:
    return any(change.lease and not (change.take or change.force) for change in job.changes)


def _stored(row: Row) -> tuple[object, ...]:
    texts = encode(row.state), encode(row.lane), encode(row.queue) or None, encode(row.data)
    return *row[:2], *texts, None if row.due == inf else row.due, *row[7:]


def _loaded(values: Sequence[Any]) -> tuple[Key, float, Row]:
    owner, kind, name, now, number, length, state, lane, queue, data, due, *lease = values
    texts = decode(state), decode(lane), decode(queue or b""), decode(data)
    row = Row(number, length, *texts, inf if due is None else due, *lease)
    return Key(decode(owner), decode(kind), decode(name)), now, row


def _head(values: Sequence[Any]) -> Head:
    key, now, row = _loaded(values)
    return row.head(key, now)
