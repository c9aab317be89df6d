"""Journals on the memory store."""

from __future__ import annotations

import builtins
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from time import monotonic

from ringfence.errors import ConflictError
from ringfence.store.erasure import Erased
from ringfence.store.heads import Head, Key, Lease
from ringfence.store.journal.backend import Backend, Batch
from ringfence.store.memory import MemoryStore


class InMemory(Backend):
    threads = 0

    def __init__(self, store: MemoryStore) -> None:
        self._store = store
        self._rows = store._rows

    def commit(self, batch: Batch) -> None:
        [job], store, rows = batch.jobs, self._store, self._rows
        with store._lock:
            try:
                erased = store._erased_at(job.owner)
                steps = job.work_out(rows.heads, monotonic(), rows.numbers.__next__, erased)
                store._apply(job.owner, job.writes)
            except (ConflictError, Erased) as error:
                job.error = error
                return
            for change, row in steps:
                rows.put(change.key, row, change.entries)

    def renew(self, leases: Sequence[Lease], *, extend: bool) -> dict[int, float]:
        left = {}
        with self._store._lock:
            self._store._check_open()
            now, heads = monotonic(), self._rows.heads
            for lease in leases:
                if (row := heads.get(lease.key)) and row.token == lease.token:
                    heads[lease.key] = row = row._replace(expires=now + row.term) if extend else row
                    left[row.token] = row.expires - now
        return left

    def read(self, key: Key, after: int) -> tuple[Head | None, builtins.list[str]]:
        with self._store._lock:
            row = self._rows.heads.get(key)
            return row.head(key, monotonic()) if row else None, self._rows.entries(key, after)

    def list(
        self, owner: str, kind: str, state: str | None, queue: str | None, limit: int, oldest: bool
    ) -> builtins.list[Head]:
        with self._store._lock:
            rows = ((k, self._rows.heads[k]) for k in self._rows.by_age(owner, kind, queue, oldest))
            fit = (x for x in rows if state in (None, x[1].state) and queue in (None, x[1].queue))
            return [row.head(key, monotonic()) for key, row in islice(fit, limit)]

    def due(self, kind: str, lanes: Sequence[str], limit: int, last: str) -> builtins.list[Head]:
        rows, turns, ranked = self._rows, Counter[str](), []
        with self._store._lock:
            now = monotonic()
            found = [(key, rows.heads[key]) for lane in lanes for key in rows.due(kind, lane, now)]
            found.sort(key=lambda item: (item[1].expires <= now, item[1].due, item[1].number))
            for key, row in found:
                if not row.queue or key == next(rows.by_age(key.owner, kind, row.queue, True)):
                    turns[key.owner] += 1
                    if row.expires <= now:
                        ranked.append((turns[key.owner], key.owner <= last, key, row))
        return [row.head(key, now) for *_, key, row in sorted(ranked)[:limit]]
