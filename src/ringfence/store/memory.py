"""A store that lives and dies with its process."""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence

from ringfence.store.base import P, Record, Store, T, Write, conflict, copy_json


class MemoryStore(Store):
    """Records in a dict. They are replaced, never changed, so copying needs no lock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[tuple[str, str, str], Record] = {}
        self._ids: dict[tuple[str, str], list[str]] = {}  # sorted, for paging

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
        staged: dict[tuple[str, str, str], Record | None] = {}
        with self._lock:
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
