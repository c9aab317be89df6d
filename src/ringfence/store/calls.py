"""The threads behind `store.call`, at which owners take turns."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from ringfence._runtime.loops import call_in, wake
from ringfence._runtime.pool import FairPool
from ringfence.context import RequestContext
from ringfence.context.inner import get_current
from ringfence.store.doors import Doors
from ringfence.store.waits import impatient

T = TypeVar("T")
THREADS, RESERVE = 16, 8
GRACE_SECONDS = 0.25  # for which a cancelled call still waits for the database
# Unset outside a call. Inside one, whether its owner has few enough under way to use the reserve.
modest: ContextVar[bool | None] = ContextVar("ringfence.modest", default=None)


class Calls:
    def __init__(self) -> None:
        self._threads = FairPool(THREADS, "ringfence-store", reserve=RESERVE)
        # A call within a call, as when `fn` runs an agent, must not queue behind its own caller.
        self._nested = FairPool(1000, "ringfence-store")
        self._lock = threading.Lock()
        self._running = Counter[str | None]()
        self._doors = Doors(THREADS, THREADS)

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._nested.shutdown(wait=False)

    async def run(self, fn: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any]) -> T:
        door = self._doors.of(owner := _owner(args))
        await door.enter()
        try:
            return await self._on_thread(owner, partial(fn, *args, **kwargs))
        finally:
            door.leave()

    async def _on_thread(self, owner: str | None, fn: Callable[[], T]) -> T:
        cancelled = False

        def work() -> T:
            impatient.set(lambda waited: cancelled and waited > GRACE_SECONDS)
            with self._lock:
                self._running[owner] += 1
                modest.set(self._running[owner] <= RESERVE // 2)
            try:
                return fn()
            finally:
                with self._lock:
                    self._running[owner] -= 1
                    if not self._running[owner]:
                        del self._running[owner]

        job = (self._threads if modest.get() is None else self._nested).submit(owner, work)
        try:
            await _ended(job)
        except asyncio.CancelledError as error:
            if job.cancel():
                raise
            cancelled = True
            # Unless it is shielded, anyio cancels a task again at every turn of the loop.
            scope = getattr(sys.modules.get("anyio"), "CancelScope", None)
            with scope(shield=True) if scope else nullcontext():
                while not job.done():
                    with suppress(asyncio.CancelledError):
                        await _ended(job)
            cancelled = False  # Work that `fn` started may keep its context.
            raise error from job.exception()
        return job.result()


def _ended(job: Future[Any]) -> asyncio.Future[None]:
    waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    job.add_done_callback(lambda _: call_in(waiter.get_loop(), wake, waiter))
    return waiter


def _owner(args: Sequence[Any]) -> str | None:
    """Whose turn a call takes: that of the context that it is given, or of the current one."""
    ctx = next((arg for arg in args if isinstance(arg, RequestContext)), None) or get_current()
    if ctx is not None and ctx.owner:
        return ctx.owner
    # Outside a request, as in `store.call(store.get, "ada", ...)`, the owner comes first.
    first = args[0] if args else None
    return first if isinstance(first, str) else None
