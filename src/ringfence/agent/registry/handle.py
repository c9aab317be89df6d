"""One run on its own, with events that any number of readers can replay and follow."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextvars import Context
from dataclasses import replace
from functools import partial
from threading import Lock
from time import time
from typing import Any, Generic, TypeAlias

from ringfence._runtime.host import LoopHost
from ringfence._runtime.loops import call_in, running_loop, wake
from ringfence.agent.events import Event, plain
from ringfence.agent.registry.keeping import Failure
from ringfence.agent.registry.work import Work
from ringfence.agent.results import RunResult, T_co
from ringfence.context import RequestContext
from ringfence.errors import ContextClosedError, LimitError, UsageError
from ringfence.store import Store

log = logging.getLogger("ringfence")
# Frees the run's place, and gives its result as it is to be kept.
Retire: TypeAlias = Callable[[RunResult[Any]], RunResult[Any]]


class RunHandle(Generic[T_co]):
    """A run in a `RunRegistry`. Get it from there. Any thread or event loop may use it."""

    def _open(self, ctx: RequestContext, id: str, max_events: int, stores: list[Store]) -> None:
        self._id, self._ctx, self._stores = id, ctx, stores  # An erase in any of them takes it.
        self._lock = Lock()
        self._events: deque[Event[T_co]] = deque(maxlen=max_events)
        self._seq = 0
        self._cancelled = self._erased = False
        self._began_at, self._ended_at = time(), 0.0
        self._result: RunResult[T_co] | None = None
        self._failure: Failure | None = None
        self._waiters: set[asyncio.Future[None]] = set()
        self._task: asyncio.Task[None] | None = None  # The loop holds tasks only weakly.

    @property
    def id(self) -> str:
        """The id by which its owner finds it again."""
        return self._id

    @property
    def done(self) -> bool:
        """Whether the run has ended."""
        return self._result is not None

    async def result(self) -> RunResult[T_co]:
        """Wait for the run's result. Cancelling the wait leaves the run going.

        A cancelled run gives a result whose `stop_reason` is `cancelled`. A run that raised, say a
        `ModelError`, raises a copy of that here.
        """
        result = await self._end()
        if self._failure is not None:
            raise self._failure.error(result)
        return result

    async def _end(self) -> RunResult[T_co]:
        while self._result is None:
            await self._wait(self._seq)
        return self._result

    async def _follow(self, after: int) -> AsyncGenerator[Event[T_co], None]:
        while True:
            await self._wait(after)
            if (event := self._next(after)) is None:
                return
            after = event.seq
            # Each reader has its own, since the rest of an event cannot be changed.
            yield replace(event, data=plain(event.data)) if event.type == "data" else event

    def _next(self, after: int) -> Event[T_co] | None:
        with self._lock:
            behind = self._seq - after
            if behind < 0:
                raise UsageError(f"after is {after}, but the run has only {self._seq} events.")
            if behind > len(self._events):
                raise LimitError(
                    f"The run's events before number {self._events[0].seq} were dropped. Read on "
                    "from there, wait for its result, or raise RunRegistry(max_events=)."
                )
            return self._events[-behind] if behind else None

    async def _wait(self, after: int) -> None:
        """Return once there is an event after this one, or the run has ended."""
        with self._lock:
            if self._seq > after or self._result is not None:
                return
            self._waiters.add(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        except asyncio.CancelledError:
            with self._lock:
                self._waiters.discard(waiter)
            raise

    def _publish(self, event: Event[T_co]) -> None:
        with self._lock:
            self._events.append(event)
            self._seq, self._result = event.seq, event.result
            waiters, self._waiters = self._waiters, set()
        for waiter in waiters:
            call_in(waiter.get_loop(), wake, waiter)

    def _start(self, work: Work, context: Context, retire: Retire) -> None:
        def launch() -> asyncio.Task[None]:
            self._task = task = asyncio.create_task(self._drive(work), context=context)
            # A callback, because a task that is cancelled before its first step runs no code.
            task.add_done_callback(partial(self._finish, work, retire), context=context)
            return task

        async def hosted() -> None:
            await asyncio.wait([launch()])

        if running_loop() is not None:
            launch()
        else:  # A loop for each, so that a run which blocks its own stalls no other.
            Context().run(LoopHost("ringfence-run", linger=0).submit, hosted)

    async def _drive(self, work: Work) -> None:
        async with self._ctx:
            await work.run(self._publish)

    def _finish(self, work: Work, retire: Retire, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if isinstance(error, ContextClosedError) and self._cancelled:
            error = None
        if error is not None:
            log.error("The run %r failed", self._id, exc_info=error)
            self._failure = Failure(error)
        self._task, self._ended_at = None, time()
        self._close()  # Still open if the task never began.
        result = retire(work.result(error))  # First, so whoever sees the end finds its place free.
        self._publish(Event(self._seq + 1, "done", result.text, result=result))

    def _cancel(self) -> None:
        self._cancelled = True
        self._close()

    def _close(self) -> None:
        try:
            self._ctx.close()
        except Exception:  # The run is over all the same, and the fault is not the caller's.
            log.exception("An on_close callback of the run %r failed", self._id)


def times(run: RunHandle[Any]) -> tuple[float, float]:
    """For the layers above: the `time.time()` of the run's start, and of its end or else 0."""
    return run._began_at, run._ended_at
