"""A store that lives and dies with its process."""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from time import time
from typing import Any

from ringfence._runtime.frozen import Shared
from ringfence.store.base import P, Record, Store, T, Write, conflict, copy_json
from ringfence.store.erasure import Erased, exported, owner_mark, work_began
from ringfence.store.memory_rows import Rows


class MemoryStore(Shared, Store):
    """Records in a dict. They are replaced, never changed, so copying needs no lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[tuple[str, str, str], Record] = {}
        self._ids: dict[tuple[str, str], list[str]] = {}  # sorted, for paging
        self._rows = Rows()
        self._erased: dict[int, float] = {}

    async def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._check_open()
        return fn(*args, **kwargs)

    def _get(self, owner: str, kind: str, id: str) -> Record | None:
        with self._lock:
            record = self._records.get((owner, kind, id))
        return record and Record(id, record.version, copy_json(record.data))

    def _list(self, owner: str, kind: str, prefix: str, start: str, limit: int) -> list[Record]:
        with self._lock:
            ids = self._ids.get((owner, kind), [])
            first = bisect_left(ids, start)
            page = [
                self._records[owner, kind, name]
                for name in ids[first : first + limit]
                if name.startswith(prefix)
            ]
        return [Record(record.id, record.version, copy_json(record.data)) for record in page]

    def _write(self, owner: str, writes: Sequence[Write]) -> None:
        with self._lock:
            if self._erased_at(owner) > work_began(owner):
                raise Erased
            self._apply(owner, writes)

    def _apply(self, owner: str, writes: Sequence[Write]) -> None:
        staged: dict[tuple[str, str, str], Record | None] = {}
        for write in writes:
            key = (owner, write.kind, write.id)
            present = staged[key] if key in staged else self._records.get(key)
            version = present.version if present else 0
            if write.version is not None and write.version != version:
                raise conflict(write)
            data = write.data
            staged[key] = None if data is None else Record(write.id, version + 1, dict(data))
        for key, record in staged.items():
            if record:
                if key not in self._records:
                    insort(self._ids.setdefault(key[:2], []), key[2])
                self._records[key] = record
            elif self._records.pop(key, None):
                ids = self._ids[key[:2]]
                del ids[bisect_left(ids, key[2])]
                if not ids:
                    del self._ids[key[:2]]

    def _export(self, owner: str) -> dict[str, Any]:
        with self._lock:
            records = [(kind, self._records[owner, kind, n]) for kind, n in self._names(owner)]
            journals = [
                (key.kind, key.id, row.state, row.data, self._rows.entries(key))
                for key, row in self._rows.of(owner)
            ]
        return exported(
            owner, ((kind, r.id, r.version, copy_json(r.data)) for kind, r in records), journals
        )

    def _erase(self, owner: str) -> None:
        with self._lock:
            for key, _ in self._rows.of(owner):
                self._rows.put(key, None, ())
            self._apply(owner, [Write(*name, None) for name in reversed(self._names(owner))])
            self._erased[owner_mark(owner)] = time()

    def _erased_at(self, owner: str) -> float:
        return self._erased.get(owner_mark(owner), 0.0) if self._erased else 0.0

    def _names(self, owner: str) -> list[tuple[str, str]]:
        kinds = sorted(kind for whose, kind in self._ids if whose == owner)
        return [(kind, name) for kind in kinds for name in self._ids[owner, kind]]
