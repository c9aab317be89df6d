"""What `async with runs` starts: a sweep for runs that are due, and the tasks that work on them."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from contextvars import Context
from functools import partial
from os import getpid

from ringfence._runtime.fair import FairQueue
from ringfence._runtime.substitute import empty_context
from ringfence.durable.crew import STOP_SECONDS, Crew, Slot
from ringfence.durable.engine import Outbox
from ringfence.durable.format import KIND, Unreadable, lane
from ringfence.durable.story import Story
from ringfence.store.inner import Key

log = logging.getLogger("ringfence")
SWEEP_SECONDS = 0.25
PAGE = 256
# Beyond `max_runs`, owners who have next to nothing running share this many more.
RESERVE, _FEW = 16, 2


class Worker:
    """It belongs to one event loop. Runs wait for a place by owner.

    Attributes:
        guests: The runs of `resume`. They take no place, but are handed over with the rest.
    """

    def __init__(self, crew: Crew, max_runs: int, outbox: Outbox | None) -> None:
        self.loop, self.pid = asyncio.get_running_loop(), getpid()
        self.guests: set[Slot] = set()
        self.slots: dict[Key, Slot] = {}
        self._crew, self._max_runs, self._outbox = crew, max_runs, outbox
        self._lanes = [lane(name) for name in (None, *crew.agents)]
        self._running = Counter[object]()
        self._queue = FairQueue[Key]()
        self._contexts: dict[Key, Context] = {}
        self._alone, self._hurry, self._freed = asyncio.Lock(), asyncio.Event(), asyncio.Event()
        self._more = self._leaving = False
        self._context = empty_context()
        self._sweeper = self.loop.create_task(self._sweep_often(), context=Context())

    def admit(self, key: Key) -> Slot | None:
        """A place for a run that is about to be stored, if it would not have to wait for one."""
        if self._outbox or self._leaving or key in self.slots or not self._may_go(key.owner):
            return None
        self._running[key.owner] += 1
        return self.slots.setdefault(key, Slot())

    def launch(self, key: Key, slot: Slot, context: Context) -> None:
        work = self._crew.drive(key, slot, self._alone)
        slot.task = self.loop.create_task(work, context=context)
        slot.task.add_done_callback(partial(self._ended, key), context=Context())

    def free(self, key: Key) -> None:
        del self.slots[key]
        self._freed.set()
        self._running[key.owner] -= 1
        if not self._running[key.owner]:
            del self._running[key.owner]
        self._fill()

    def offer(self, key: Key, context: Context | None = None) -> None:
        """Queue a run that is in the store."""
        if key not in self.slots and (context is None or len(self._queue) < self._max_runs + PAGE):
            self._queue.push(key.owner, key)
            if context is not None:
                self._contexts[key] = context
        else:
            self._more = True
        self._fill()

    async def close(self, grace: float) -> None:
        """Hand each run over at its next step. After `grace`, stop the steps under way."""
        self._leaving = True
        self._sweeper.cancel()
        for slot in (*self.slots.values(), *self.guests):
            slot.leave()
        try:
            await self._emptied(grace)
        finally:
            for slot in (*self.slots.values(), *self.guests):
                if slot.task:
                    slot.task.cancel()
        await self._emptied(STOP_SECONDS)
        await asyncio.wait([self._sweeper], timeout=STOP_SECONDS)

    def host(self, slot: Slot, task: asyncio.Task[Story | None]) -> None:
        def gone(_: object) -> None:
            self.guests.remove(slot)
            self._freed.set()

        self.guests.add(slot)
        task.add_done_callback(gone, context=Context())

    async def _emptied(self, seconds: float) -> None:
        # By slots, not tasks: a run that `start` is still storing has no task yet.
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.slots or self.guests:
                    self._freed.clear()
                    await self._freed.wait()

    def _may_go(self, owner: object) -> bool:
        spare = self._max_runs - len(self.slots)
        return spare > 0 or (spare > -RESERVE and self._running[owner] < min(_FEW, self._max_runs))

    def _fill(self) -> None:
        while not self._leaving and (turn := self._queue.pop(self._may_go)):
            context = self._contexts.pop(key := turn[1], None)
            if slot := self.admit(key):
                self.launch(key, slot, self._context.copy() if context is None else context)
        if self._more and not self._queue:
            self._hurry.set()

    def _ended(self, key: Key, task: asyncio.Task[Story | None]) -> None:
        error = None if task.cancelled() else task.exception()
        if error is not None:
            log.error("The run %r could not be taken up", key.id, exc_info=error)
        elif not task.cancelled() and (story := task.result()) is not None:
            # It may go on at once, or the next in its conversation may.
            self._more |= story.status == "queued" or story.opened.conversation is not None
        self.free(key)

    async def _sweep_often(self) -> None:
        failing, pause = False, min(SWEEP_SECONDS, self._crew.books.lease / 4)
        while True:
            self._more = False
            self._hurry.clear()
            try:
                await self._sweep()
                failing = False
            except Exception:
                if not failing:
                    log.exception("Could not look for durable runs. It will be tried again")
                failing = True
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._hurry.wait()

    async def _sweep(self) -> None:
        books = self._crew.books
        heads = await books.journals.due(KIND, self._lanes, PAGE)
        over = [head.key for head in heads if head.state in ("ended", "waiting")]
        if any(await asyncio.gather(*map(self._expire, over))) or len(over) == PAGE:
            self._hurry.set()
        ready = [head for head in heads if head.state in ("queued", "running")]
        if self._outbox is not None:
            await asyncio.gather(*map(self._outbox.send_again, ready))
            return
        for head in ready:
            if head.key not in self.slots:
                self._queue.push(head.key.owner, head.key)
        self._fill()
        self._more |= len(heads) == PAGE and bool(self._queue)

    async def _expire(self, key: Key) -> bool:
        try:
            return await self._crew.books.expire(key)
        except Unreadable:  # It must not keep the sweep from the other runs.
            log.exception("The wait of the run %r could not be ended", key.id)
            return False
