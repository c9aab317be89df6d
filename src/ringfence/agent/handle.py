"""One run on its own, with events that any number of readers can replay and follow."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextvars import Context
from functools import partial
from os import urandom
from threading import Lock, Thread
from time import time
from typing import Generic

from ringfence._runtime.loops import call_in, running_loop
from ringfence.agent.events import Event
from ringfence.agent.results import RunResult, T_co
from ringfence.agent.state import StopReason
from ringfence.agent.stream import Stream
from ringfence.context import RequestContext
from ringfence.errors import ContextClosedError, LimitError, ModelError, UsageError

log = logging.getLogger("ringfence")


class RunHandle(Generic[T_co]):
    """A run in a `RunRegistry`. Get it from there. Any thread or event loop may use it."""

    def _open(self, ctx: RequestContext, max_events: int) -> None:
        self._id = urandom(16).hex()
        self._ctx = ctx
        self._lock = Lock()
        self._events: deque[Event[T_co]] = deque(maxlen=max_events)
        self._seq = 0
        self._cancelled = False
        self._ended_at = 0.0
        self._outcome: RunResult[T_co] | None = None
        self._result: RunResult[T_co] | None = None
        self._error: BaseException | None = None
        self._waiters: set[asyncio.Future[None]] = set()
        self._task: asyncio.Task[None] | None = None  # The loop holds tasks only weakly.

    @property
    def id(self) -> str:
        """A random id, by which its owner finds it again."""
        return self._id

    @property
    def done(self) -> bool:
        """Whether the run has ended."""
        return self._result is not None

    async def result(self) -> RunResult[T_co]:
        """Wait for the run's result. Cancelling the wait leaves the run going.

        A cancelled run gives a result whose `stop_reason` is `cancelled`. A run that raised, say a
        `ModelError`, raises the same here.
        """
        result = await self._end()
        if self._error is not None:
            raise self._error.with_traceback(self._traceback)  # Or each reader would lengthen it.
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
            yield event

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
            call_in(waiter.get_loop(), _wake, waiter)

    def _start(self, stream: Stream[T_co], context: Context, retire: Callable[[], None]) -> None:
        def launch() -> asyncio.Task[None]:
            self._task = task = asyncio.create_task(self._drive(stream), context=context)
            # A callback, because a task that is cancelled before its first step runs no code.
            task.add_done_callback(partial(self._finish, retire), context=context)
            return task

        if running_loop() is not None:
            launch()
            return
        loop = None
        try:
            # Here, since a failure on the new thread would leave a run that never ends.
            loop = asyncio.new_event_loop()
            Context().run(Thread, target=_host, args=(loop, launch), daemon=True).start()
        except (OSError, RuntimeError) as error:
            if loop is not None:
                loop.close()
            raise LimitError(
                "No thread or file descriptor is left for the run. Start it on an event loop."
            ) from error

    async def _drive(self, stream: Stream[T_co]) -> None:
        async with self._ctx, stream:
            async for event in stream:
                if event.result is None:
                    self._publish(event)
                else:
                    self._outcome = event.result  # Shown once the request has closed.

    def _finish(self, retire: Callable[[], None], task: asyncio.Task[None]) -> None:
        retire()  # First, so that whoever sees the run end also finds its place free.
        error = None if task.cancelled() else task.exception()
        if isinstance(error, ContextClosedError) and self._cancelled:
            error = None
        if error is not None:
            log.error("The run %s failed", self._id, exc_info=error)
            self._error, self._traceback = error, error.__traceback__
        result = error.result if isinstance(error, ModelError) else None if error else self._outcome
        if result is None:
            reason: StopReason = "error" if error else "cancelled"
            result = RunResult(reason, "", (), self._ctx.usage, None, None)
        self._task, self._ended_at = None, time()
        self._ctx.close()  # Still open if the task never began.
        self._publish(Event(self._seq + 1, "done", result.text, result=result))

    def _cancel(self) -> None:
        self._cancelled = True
        try:
            self._ctx.close()
        except Exception:  # The run is cancelled all the same, and the fault is not the caller's.
            log.exception("An on_close callback of the run %s failed", self._id)


def _host(loop: asyncio.AbstractEventLoop, launch: Callable[[], asyncio.Task[None]]) -> None:
    async def main() -> None:
        await asyncio.wait([launch()])

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(main())


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
