"""One owner's three tiers. The cold one, in the store, holds every entry from its first write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from secrets import token_hex
from threading import Lock, RLock
from time import sleep, time
from typing import Any, Literal

from ringfence._runtime.forks import PerProcess
from ringfence._runtime.gate import FairGate
from ringfence.errors import ConflictError, LimitError, StoreError
from ringfence.memory.tier import ContextTier
from ringfence.store import Record, Store, Write

FORMAT = 1
ENTRY, COUNT = "memory", "memory-count"
PAGE = 200
_ATTEMPTS = 100
_OVERHEAD = 300  # Roughly the bytes of an entry's bookkeeping, or a quarter of a shelf's.


class Shelf:
    """Locks are taken in one order: the shelf's, the hot tier's, the warm tier's, the store's."""

    def __init__(
        self,
        store: Store,
        owner: str,
        limits: tuple[int, int, int],
        count_tokens: Callable[[str], int],
    ) -> None:
        self._store, self._owner, self._max_entries = store, owner, limits[2]
        self._lock = RLock()
        self._warm = ContextTier("warm", limits[1])
        self._hot = ContextTier("hot", limits[0], size=count_tokens, on_evict=self._warm.write)
        self._edition: object = None  # That of the store, when the upper tiers last agreed with it.
        self.weight = 4 * _OVERHEAD
        # One search at a time for each owner. Many would share the GIL, and crowd out other owners.
        self.scanning = Lock()
        self.recalls = PerProcess(partial(FairGate, 1))

    def refresh(self) -> Record | None:
        """Empty the upper tiers if another worker has changed, cleared or erased anything."""
        with self._lock:
            head = self._store.get(self._owner, COUNT, COUNT)
            # Versions start again after an erase, so each write also leaves a random stamp.
            edition = head and (head.version, head.data.get("stamp"))
            if edition is None or edition != self._edition:
                self.flush()
                self._edition = edition
            return head

    def read(self, key: str) -> str | None:
        with self._lock:
            if (text := self._hot.read(key)) is None:
                if (text := self._warm.read(key)) is None:
                    if (record := self._store.get(self._owner, ENTRY, key)) is None:
                        return None
                    text = _field(record, "text")
                self._place(key, text)
            return text

    def write(self, changes: Mapping[str, str | None]) -> None:
        """Make all of the changes or none. `None` deletes."""
        with self._lock:
            self._commit(changes)
            for key, text in changes.items():
                self._place(key, text)

    def locate(self, key: str) -> Literal["hot", "warm", "cold"] | None:
        with self._lock:
            if key in self._hot:
                return "hot"
            return "warm" if key in self._warm else "cold" if self.stored(key) else None

    def stored(self, key: str) -> bool:
        return self._store.get(self._owner, ENTRY, key) is not None

    def flush(self) -> None:
        with self._lock:
            for tier in (self._hot, self._warm):
                tier._clear()
            self.weight = 4 * _OVERHEAD

    def resident(self) -> list[tuple[str, str]]:
        """What is hot or warm, the most recently used first."""
        with self._lock:
            return [*self._warm.items(), *self._hot.items()][::-1]

    def cold(self) -> Iterator[tuple[str, str, float]]:
        """Every entry's key, text and time. No lock is held, so a search stops nobody."""
        after = ""
        while page := self._store.list(self._owner, ENTRY, after=after, limit=PAGE):
            yield from ((r.id, _field(r, "text"), _field(r, "at")) for r in page)
            after = page[-1].id
            sleep(0)  # Another thread may have the GIL.

    def _place(self, key: str, text: str | None) -> None:
        self._hot._take(key)
        self._warm._take(key)
        if text is not None:
            self._hot.write(key, text)
        tiers = self._hot, self._warm
        self.weight = 4 * _OVERHEAD + sum(t._chars + _OVERHEAD * len(t) for t in tiers)

    def _commit(self, changes: Mapping[str, str | None]) -> None:
        for _ in range(_ATTEMPTS):
            # Every change goes through this record, so the count is exact across processes.
            head, stamp = self.refresh(), token_hex(8)
            version = head.version if head else 0
            added = sum((text is not None) - self.stored(key) for key, text in changes.items())
            count = (_field(head, "entries") if head else 0) + added
            if added > 0 and count > self._max_entries:
                raise LimitError(
                    f"This owner's memory is full, at {self._max_entries:,} entries. Remove some "
                    "with memory.delete() or memory.clear(), or raise TieredMemory(cold_entries=)."
                )
            counted = {"version": FORMAT, "entries": count, "stamp": stamp}
            writes = [Write(COUNT, COUNT, counted, version)]
            for key, text in changes.items():
                data = None if text is None else {"version": FORMAT, "text": text, "at": time()}
                writes.append(Write(ENTRY, key, data))
            try:
                self._store.write(self._owner, *writes)
            except ConflictError:
                continue
            self._edition = version + 1, stamp
            return
        raise ConflictError("Other workers keep changing this owner's memory. Try again.")


def _field(record: Record, name: str) -> Any:
    if record.data.get("version") != FORMAT or name not in record.data:
        raise StoreError(
            f"The memory record {record.id!r:.80} is damaged or from a newer release. "
            "Upgrade ringfence, or restore the database."
        )
    return record.data[name]
