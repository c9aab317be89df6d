"""Leases and journals, for the layers above. It is not public.

A journal is a list of entries under one key, with a small head that holds its state and its lease.
"""

from __future__ import annotations

import asyncio
import builtins
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from ringfence._runtime.forks import PerProcess
from ringfence.errors import LimitError, UsageError
from ringfence.store.base import MAX_KEY_BYTES, Store, checked, encode
from ringfence.store.doors import Door, Doors
from ringfence.store.erasure import CREDENTIALS, Erased
from ringfence.store.heads import Change, Head, Held, Key, Lease, LeaseLost
from ringfence.store.journal.backend import Backend, Job
from ringfence.store.journal.committer import Committer
from ringfence.store.journal.in_memory import InMemory
from ringfence.store.journal.in_records import InRecords
from ringfence.store.memory import MemoryStore

__all__ = [
    "CREDENTIALS",
    "Change",
    "Door",
    "Erased",
    "Head",
    "Held",
    "Journals",
    "Key",
    "Lease",
    "LeaseLost",
    "attached",
    "erased_at",
    "journals",
    "on_erase",
]

T = TypeVar("T")
# One owner's commits at once, from one event loop. Others wait for a batch of these to end.
ALONE, BESIDE_OTHERS = 64, 4


class Journals:
    """One store's journals and leases. Any thread and any event loop may use it.

    Attributes:
        keeps_entries: False on a user's own `Store`, which has leases and `writes` only.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._backend = _backend(store)
        self.keeps_entries = self._backend.keeps_entries
        # A forked child has none of its parent's threads, jobs or leases.
        self._committers = PerProcess(partial(Committer, self._backend))
        self._listeners: weakref.WeakKeyDictionary[Any, Callable[[Any, str], object]]
        self._listeners = weakref.WeakKeyDictionary()
        self._served = ""
        self._doors = Doors(ALONE, BESIDE_OTHERS)
        self._attached: dict[object, Any] = {}

    def lease(self, key: Key, seconds: float, on_lost: Callable[[], object] | None = None) -> Lease:
        """A claim for a `Change` to take. It is then renewed until its release or `drop`."""
        return Lease(key, seconds, on_lost)

    async def commit(self, *changes: Change) -> None:
        """Make all of one owner's changes or none, and try again through a short outage.

        When it is cancelled it returns at once. If it has begun, or releases or deletes, it goes
        on, and the owner's later commits follow it. A lease that it takes is then given back.
        """
        job, committer = self._job(changes), self._committers.get()
        if not self._backend.threads:
            committer.submit(job)
        else:
            door = self._doors.of(job.owner)
            try:
                await door.enter()
            except asyncio.CancelledError:
                if any(change.release or change.delete for change in changes):
                    committer.submit(job)
                    committer.abandon(job)
                raise
            try:
                job.waiter = asyncio.get_running_loop().create_future()
                committer.submit(job)
                await job.waiter
            except BaseException:
                committer.abandon(job)
                raise
            finally:
                door.leave()
        if job.error:
            raise job.error

    def arrivals(self, owner: str) -> Door:
        """Where new work waits until its first commit, so that work under way ends first."""
        return self._doors.of(owner, "arrivals")

    def commit_sync(self, *changes: Change) -> None:
        if error := self.commit_soon(*changes).result():
            raise error

    def commit_soon(self, *changes: Change) -> Future[BaseException | None]:
        """Queue a commit without waiting. The future's value is its error, or `None`."""
        job, outcome = self._job(changes), Future[BaseException | None]()
        job.waiter = outcome
        self._committers.get().submit(job)
        if not self._backend.threads:
            outcome.set_result(job.error)
        return outcome

    def _job(self, changes: Sequence[Change]) -> Job:
        owner, writes = changes[0].key.owner, []
        for change in changes:
            self._store._check(*change.key)
            if change.key.owner != owner:
                raise UsageError("One commit is for one owner. Make a commit for each.")
            if len(encode("".join(change.key))) > MAX_KEY_BYTES:
                raise LimitError(f"Owner and id are over {MAX_KEY_BYTES} bytes. Shorten them.")
            if change.entries and not self.keeps_entries:
                raise self._store._unsupported("A durable run")
            writes += [checked(owner, write) for write in change.writes]
        for change in changes:
            if change.lease and (change.release or change.delete):
                change.lease.leaving = True
        return Job(changes, writes)

    async def read(self, key: Key, after: int = 0) -> tuple[Head | None, builtins.list[str]]:
        """The head, and the entries after the first `after`, as they were at one moment."""
        # The owner goes first, so that a call outside a request takes that owner's turn.
        return await self._store.call(lambda _: self.read_sync(key, after), key.owner)

    def read_sync(self, key: Key, after: int = 0) -> tuple[Head | None, builtins.list[str]]:
        self._store._check(*key)
        return self._backend.read(key, after)

    async def list(
        self,
        owner: str,
        kind: str,
        *,
        state: str | None = None,
        queue: str | None = None,
        limit: int = 100,
    ) -> builtins.list[Head]:
        """An owner's heads, newest first."""
        self._store._check(owner, kind)
        return await self._store.call(self._backend.list, owner, kind, state, queue, limit, False)

    async def first_in_queue(self, owner: str, kind: str, queue: str) -> Head | None:
        self._store._check(owner, kind, queue)
        found = await self._store.call(self._backend.list, owner, kind, None, queue, 1, True)
        return found[0] if found and queue else None

    async def due(self, kind: str, lanes: Sequence[str], limit: int) -> builtins.list[Head]:
        """Heads that are due, not held, and first in their queue. Owners take turns."""
        if not (lanes := [*set(lanes)]) or limit < 1:
            return []
        heads = await self._store.call(self._backend.due, kind, lanes, limit, self._served)
        if heads:
            self._served = heads[-1].key.owner
        return heads

    def after_erase(self, owner: str) -> None:
        self._committers.get().heartbeat.look_at(owner)
        for reference in self._listeners.keyrefs():
            if (holder := reference()) is not None:
                self._listeners[holder](holder, owner)

    def finish(self) -> None:
        self._committers.get().finish()


def journals(store: Store) -> Journals:
    if store._journals is None:
        vars(store).setdefault("_journals", Journals(store))  # Of two racers, one is kept.
    found: Journals = store._journals
    return found


def attached(store: Store, make: Callable[[], T]) -> T:
    """The one object that `make` gives for this store. It lives as long as the store does."""
    kept = journals(store)._attached
    found: T = kept[make] if make in kept else kept.setdefault(make, make())
    return found


def erased_at(store: Store, owner: str) -> float:
    """When any process last erased the owner, as `time.time()` here, or 0. One indexed read."""
    store._check(owner)
    return store._erased_at(owner)


def on_erase(store: Store, holder: T, forget: Callable[[T, str], object]) -> None:
    """Call `forget(holder, owner)` after each erase through this object, while `holder` lives."""
    journals(store)._listeners[holder] = forget


def _backend(store: Store) -> Backend:
    if isinstance(store, MemoryStore):
        return InMemory(store)
    # Here, so that `import ringfence` loads nothing of SQL.
    from ringfence.store.journal.in_postgres import InPostgres
    from ringfence.store.journal.in_sql import InSql
    from ringfence.store.sql import SqlStore

    if isinstance(store, SqlStore) and store._extended:
        return InSql(store) if store._committers == 1 else InPostgres(store)
    return InRecords(store)
