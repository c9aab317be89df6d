"""Small records that many workers change at once. Changes that wait together share a write."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from copy import deepcopy
from typing import Any, TypeAlias

from ringfence._runtime.data import copy_error
from ringfence._runtime.forks import PerProcess
from ringfence._runtime.loops import call_in, wake
from ringfence._runtime.pool import FairPool
from ringfence.errors import ConflictError, StoreError, UsageError
from ringfence.store import Store, Write
from ringfence.store.erasure import work_began
from ringfence.store.inner import Erased, Key, attached
from ringfence.store.memory import MemoryStore

FORMAT = 1
THREADS = 8
CONTENTION_SECONDS = 60.0
GRACE_SECONDS = 0.5  # for which a cancelled caller still waits for its change

Data: TypeAlias = dict[str, Any]


class Entry(Future[Any]):
    """One change. `apply` edits the record's data in place, and is called again after a race."""

    def __init__(self, owner: str, apply: Callable[[Data], object]) -> None:
        super().__init__()
        self.apply = apply
        self.context = copy_context()
        self.began = work_began(owner)

    async def wait(self, seconds: float | None = None) -> None:
        """Wait until it is done. A caller that leaves does not withdraw it."""
        if not self.done():
            waiter = asyncio.get_running_loop().create_future()
            self.add_done_callback(lambda _: call_in(waiter.get_loop(), wake, waiter))
            await asyncio.wait([waiter], timeout=seconds)

    async def outcome(self) -> Any:
        try:
            await self.wait()
        except BaseException:
            self.cancel()
            raise
        return self.result()


class Ledger:
    """One process's way to one store's records. Each record's entries are made in their order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[Key, list[Entry]] = {}  # A key is here while a thread has it in hand.
        self._threads = FairPool(THREADS, "ringfence-limits", idle=1)

    def add(self, store: Store, key: Key, entry: Entry) -> None:
        with self._lock:
            if key in self._waiting:
                self._waiting[key].append(entry)
                return
            Context().run(self._threads.submit, key.owner, self._turn, store, key)
            self._waiting[key] = [entry]

    def _turn(self, store: Store, key: Key) -> None:
        with self._lock:
            entries, self._waiting[key] = self._waiting[key], []
        _make(store, key, [entry for entry in entries if entry.set_running_or_notify_cancel()])
        with self._lock:
            if self._waiting[key]:  # To the back of the queue, so that other owners get a turn.
                self._threads.submit(key.owner, self._turn, store, key)
            else:
                del self._waiting[key]


def _ledgers() -> PerProcess[Ledger]:
    return PerProcess(Ledger)


def enter(store: Store, key: Key, apply: Callable[[Data], object]) -> Entry:
    """Queue a change to a record. It needs no event loop."""
    entry = Entry(key.owner, apply)
    if isinstance(store, MemoryStore):
        _make(store, key, [entry])
    else:
        attached(store, _ledgers).get().add(store, key, entry)
    return entry


def check_store(store: object) -> None:
    if not isinstance(store, Store):
        raise UsageError(f"store is a {type(store).__name__}. Give one from open_store(url).")


def _make(store: Store, key: Key, entries: list[Entry]) -> None:
    tries, end = 0, time.monotonic() + CONTENTION_SECONDS
    try:
        while entries:
            # An erase refuses the requests that began before it, so the oldest one writes.
            oldest = min(entries, key=lambda entry: entry.began)
            try:
                with suppress(ConflictError):
                    results = oldest.context.run(_try, store, key, entries)
                    for entry, result in zip(entries, results, strict=True):
                        entry.set_result(result)
                    return
            except Erased:
                for entry in entries:
                    if entry.began == oldest.began:
                        entry.set_exception(Erased())
                entries = [entry for entry in entries if not entry.done()]
                continue
            if time.monotonic() > end:
                raise StoreError(f"Too many workers change one {key.kind} record. Try again.")
            tries += 1
            time.sleep(random.uniform(0, 0.001 * 2 ** min(tries, 5)))  # noqa: S311
    except Exception as error:
        for entry in entries:
            entry.set_exception(copy_error(error) or StoreError(str(error)))


def _try(store: Store, key: Key, entries: list[Entry]) -> list[object]:
    record = store.get(*key)
    before = record.data if record else {"format": FORMAT}
    if before.get("format") != FORMAT:
        raise StoreError(f"A {key.kind} record is from a newer release. Upgrade ringfence.")
    data = deepcopy(before)
    try:
        results = [entry.apply(data) for entry in entries]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StoreError(f"The {key.kind} record {key.id!r} is damaged. Delete it.") from error
    if data != before:
        store.write(key.owner, Write(key.kind, key.id, data, record.version if record else 0))
    return results
