"""Leases on a store that has only `get`, `write` and `list`."""

from __future__ import annotations

import builtins
import json
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from math import inf
from time import time

from ringfence.errors import ConflictError, RingfenceError, StoreError
from ringfence.store.base import Record, Store, Write
from ringfence.store.heads import Head, Key, Lease, Row
from ringfence.store.journal.backend import DOUBT_SECONDS, RETRY_SECONDS, Backend, Batch, Job

LEASE = "ringfence.lease"
STAMPS = 4


class InRecords(Backend):
    """A head is a record. Only `delete` removes it, since a new one would repeat its versions."""

    keeps_entries = False
    threads = 8
    batch_size = 1

    def __init__(self, store: Store) -> None:
        self._store = store

    def commit(self, batch: Batch) -> None:
        [job] = batch.jobs
        try:
            job.context.run(self._commit, job, batch)  # The store may read the caller's request.
        except ConflictError as error:
            job.error = error

    def patience(self, error: Exception) -> float:
        if isinstance(error, StoreError | OSError):
            return RETRY_SECONDS
        return 0 if isinstance(error, RingfenceError) else DOUBT_SECONDS  # perhaps its driver's

    def _commit(self, job: Job, batch: Batch) -> None:
        records = self._records(job)
        # `rows` is set just before a write, so an earlier try may have landed.
        if job.rows and self._landed(job, records, batch.stamp):
            return None
        while True:
            before = {key: _row(record) for key, record in records.items()}
            job.work_out(before, time(), lambda: 1, 0.0)
            deleted = {change.key for change in job.changes if change.delete}
            heads = [
                Write(LEASE, _id(key), None, old.version if old else 0)
                if row is None and key in deleted
                else _write(key, row, old, batch.stamp)
                for key, row in job.rows.items()
                if (old := records[key], row) != (None, None)
            ]
            try:
                return self._store.write(job.owner, *heads, *job.writes)
            except ConflictError:
                # A heartbeat or a rival may have moved a head. Otherwise the conflict is real.
                if records == (records := self._records(job)):
                    raise

    def _records(self, job: Job) -> dict[Key, Record | None]:
        return {change.key: self._get(change.key) for change in job.changes}

    def _get(self, key: Key) -> Record | None:
        return self._store.get(key.owner, LEASE, _id(key))

    def _landed(self, job: Job, records: dict[Key, Record | None], stamp: int) -> bool:
        if any(record and str(stamp) in record.data["stamps"] for record in records.values()):
            return True
        if any(records.values()) or any(job.rows.values()):
            return False
        for write in job.writes:
            record = self._store.get(job.owner, write.kind, write.id)
            if (record and record.data) != write.data:
                return False
            if record and write.version not in (None, record.version - 1):
                return False
        return True

    def renew(self, leases: Sequence[Lease], *, extend: bool) -> dict[int, float]:
        left = {}
        for lease in leases:
            record, now = self._get(lease.key), time()
            if (row := _row(record)) and row.token == lease.token:
                if extend:
                    longer = row._replace(expires=now + row.term)
                    with suppress(ConflictError):  # The next beat sees who moved it.
                        self._store.write(lease.key.owner, _write(lease.key, longer, record, None))
                        row = longer
                left[row.token] = row.expires - now
        return left

    def read(self, key: Key, after: int) -> tuple[Head | None, builtins.list[str]]:
        row = _row(self._get(key))
        return row.head(key, time()) if row else None, []

    def list(
        self, owner: str, kind: str, state: str | None, queue: str | None, limit: int, oldest: bool
    ) -> builtins.list[Head]:
        raise self._store._unsupported("A durable run")

    def due(self, kind: str, lanes: Sequence[str], limit: int, last: str) -> builtins.list[Head]:
        raise self._store._unsupported("A durable run")


def _id(key: Key) -> str:
    """Short, so that a key at the limit of length can be leased."""
    return sha256(json.dumps(key[1:]).encode()).hexdigest()[:32]


def _row(record: Record | None) -> Row | None:
    if record is None or (row := record.data["row"]) is None:
        return None
    due = inf if row["due"] is None else row["due"]
    return Row(*(row[name] for name in Row._fields))._replace(due=due, token=int(row["token"]))


def _write(key: Key, row: Row | None, old: Record | None, stamp: int | None) -> Write:
    # Large numbers go as text, since some stores keep every number as a float.
    stamps = [*(old.data["stamps"] if old else ()), *([str(stamp)] if stamp else ())][-STAMPS:]
    fields = row and row._asdict() | {"token": str(row.token)}
    if fields and fields["due"] == inf:
        fields["due"] = None
    data = {"format": 1, "row": fields, "stamps": stamps}
    return Write(LEASE, _id(key), data, old.version if old else 0)
