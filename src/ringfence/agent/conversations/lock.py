"""One run's hold on a conversation: it takes the lock, and writes before the run acts."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Lock

from ringfence._runtime.loops import call_in
from ringfence.agent.conversations.records import HEAD, LEASED, Stored, busy
from ringfence.agent.conversations.value import Carried
from ringfence.agent.journal import Journal, Writer
from ringfence.agent.state import Entry, State
from ringfence.context import RequestContext, active_document, active_model, inner
from ringfence.errors import ConflictError, NotFoundError, StoreError
from ringfence.store import Store
from ringfence.store.inner import Change, Door, Erased, Key, Lease, attached, erased_at, journals

# How long a dead worker keeps a conversation locked, at most and at least.
LEASE_SECONDS, _SHORTEST_LEASE = 10.0, 0.5
# How long a run that was stopped waits for a write. The write then goes on without it.
PATIENCE_SECONDS = 2.0
LATE_SECONDS = 25.0  # for which the next user waits for it: longer than the store tries


class LateWrites(dict[tuple[str | None, str], Future[None]]):
    """One store's last writes that outlast their runs, by owner and id. The next user waits."""


class Kept:
    """What one `Conversation` object knows. It belongs to one owner, and to one run at a time."""

    def __init__(self, store: Store | None, id: str, value: Carried, lease: float) -> None:
        self.store, self.value, self.lease = store, value, lease
        self.stored = Stored(id)
        self.owners: tuple[str | None, ...] = ()  # Empty until first use, since None is an owner.
        self.running = False
        self._lock = Lock()

    def take(self, ctx: RequestContext) -> str:
        """Reserve this object, and give the owner under whom it is stored."""
        ctx.require_open()
        owner = ctx.owner if self.store is None else ctx.require_owner()
        with self._lock:
            self.owners = self.owners or (owner,)
            if self.owners != (owner,):
                raise NotFoundError("There is no such conversation. Check the id and the owner.")
            if self.running:
                raise busy()
            self.running = True
        return owner or ""

    def late_write(self, ctx: RequestContext) -> Future[None] | None:
        late = attached(self.store, LateWrites) if self.store else {}
        return late.get((ctx.owner, self.stored.id))

    def know(self, stored: Stored) -> None:
        # A history that was given, and never stored, stands until the store has one.
        if stored.version or self.stored.version:
            self.value = stored.value
        self.stored = stored


class Hold(Journal):
    """A conversation as a run's journal. What is stored is a valid history at every moment."""

    def __init__(self, kept: Kept, chooses_model: bool) -> None:
        self._kept, self.conversation = kept, kept.stored.id
        self._chooses_model = chooses_model
        self._taken = self._locked = False
        self._writer: Writer | None = None
        self._lease: Lease | None = None
        self._door: Door | None = None
        self._renewal: asyncio.TimerHandle | None = None

    async def open(self, ctx: RequestContext, stop: Callable[[], None]) -> State:
        kept, store = self._kept, self._kept.store
        if late := kept.late_write(ctx):
            await asyncio.wait([asyncio.wrap_future(late)], timeout=LATE_SECONDS)
        self._owner, self._taken = kept.take(ctx), True
        if store is not None:
            door = journals(store).arrivals(self._owner)
            await door.enter()
            self._door = door
            kept.know(await store.call(kept.stored.read, store, self._owner))
            if kept.stored.reserved:
                raise busy()
        self._ctx, self._start = ctx, kept.value.continued(ctx.document, ctx.model)
        if not self._chooses_model:
            self._start.warn_of_lost_model()
        ctx.document, ctx.model = self._start.document, self._start.model
        self._state, self._writer = State(self._start.messages), Writer(self._commit, stop)
        if store is not None and kept.lease:
            seconds = min(max(kept.lease, _SHORTEST_LEASE), LEASE_SECONDS)
            lost = partial(call_in, asyncio.get_running_loop(), self._writer.fail, busy())
            self._lease = journals(store).lease(self._key(), seconds, lost)
        return self._state

    def add(self, entry: Entry) -> None:
        if self._writer is not None:
            self._writer.touch()

    async def save(self) -> None:
        if self._writer is not None:
            await self._writer.saved()

    async def close(self) -> None:
        writer, self._writer = self._writer, None
        task = writer.task if writer else None
        if writer is None or task is None:
            self._let_go()
        else:
            patience = writer.since + PATIENCE_SECONDS - task.get_loop().time()
            try:
                await asyncio.wait([task], timeout=patience)
            finally:
                if task.done():
                    self._let_go()
                else:
                    self._leave_behind(task)
        if writer is not None and writer.error is not None:
            erased = isinstance(writer.error, ConflictError) and await self._erased()
            raise Erased() if erased else writer.error

    def _leave_behind(self, task: asyncio.Task[None]) -> None:
        def landed(_: object) -> None:
            self._let_go()
            late.pop(name, None)
            done.set_result(None)

        name, done = (self._owner, self._kept.stored.id), Future[None]()
        late = attached(self._kept.store, LateWrites) if self._kept.store else LateWrites()
        late[name] = done
        task.add_done_callback(landed)

    async def _erased(self) -> bool:
        """An erase takes the lease away just as another run would."""
        with suppress(StoreError, TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                store = self._kept.store
                at = await store.call(erased_at, store, self._owner) if store else 0.0
                return at > inner.began(self._ctx)
        return False

    async def _commit(self) -> None:
        kept, ctx, going = self._kept, self._ctx, self._state.ended is None
        document, model = (inner.last_value(ctx, var) for var in (active_document, active_model))
        inner.current.set(ctx)  # So that the store refuses it if the owner was erased since.
        messages = self._state.lasting()
        value = replace(self._start, messages=messages, document=document, model=model)
        holder = LEASED if going and self._lease else None
        stored, writes = kept.stored.changed(value, kept.lease * going, holder)
        if kept.store is not None:
            # Without a lease of its own, it still must not pass one that another run holds.
            lease = self._lease or journals(kept.store).lease(self._key(), LEASE_SECONDS)
            take, release = not self._locked, holder is None
            change = Change(key=self._key(), lease=lease, take=take, release=release, writes=writes)
            try:
                await journals(kept.store).commit(change)
            except ConflictError as error:
                raise busy() from error
            self._locked = not release
            self._make_room()
            self._renew_in(max(kept.lease / 3, 0.05) if holder else None)
        kept.know(stored)

    def _renew_in(self, seconds: float | None) -> None:
        """Workers of the first release know only the time in the head, so it is kept ahead."""
        if self._renewal is not None:
            self._renewal.cancel()
        if seconds is not None and self._writer is not None:
            self._renewal = asyncio.get_running_loop().call_later(seconds, self._writer.touch)

    def _make_room(self) -> None:
        door, self._door = self._door, None
        if door is not None:
            door.leave()

    def _let_go(self) -> None:
        self._make_room()
        self._renew_in(None)
        if self._lease is not None:
            self._lease.drop()
        if self._taken:
            self._kept.running = False
        self._lease, self._taken, self._locked = None, False, False

    def _key(self) -> Key:
        return Key(self._owner, HEAD, self._kept.stored.id)
