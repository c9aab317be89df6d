"""Runs that outlive their caller, with events that any number of readers can replay and follow."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections import OrderedDict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from os import urandom
from threading import Lock, Thread
from time import monotonic, time
from typing import Any, Generic, Self

from ringfence.agent.agent import Agent, Prompt
from ringfence.agent.conversation import Conversation
from ringfence.agent.results import Event, RunResult, StopReason, T_co
from ringfence.agent.stream import Stream
from ringfence.context import RequestContext
from ringfence.context.budget import check_limit
from ringfence.context.crossing import call_in, running_loop
from ringfence.context.current import current
from ringfence.context.request import Values
from ringfence.errors import ContextClosedError, LimitError, ModelError, NotFoundError, UsageError

log = logging.getLogger("ringfence")


class RunHandle(Generic[T_co]):
    """A run in a `RunRegistry`. Any thread or event loop may use it."""

    def __init__(self, ctx: RequestContext, max_events: int) -> None:
        self._id = urandom(16).hex()
        self._ctx = ctx
        self._lock = Lock()
        self._events: deque[Event[T_co]] = deque(maxlen=max_events)
        self._seq = 0
        self._cancelled = False
        self._ended_at: float | None = None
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

    @property
    def ended_at(self) -> float | None:
        """When the run ended, on the `time.time()` clock."""
        return self._ended_at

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

    async def _drive(self, stream: Stream[T_co]) -> None:
        async with self._ctx, stream:
            async for event in stream:
                if event.result is None:
                    self._publish(event)
                else:
                    self._outcome = event.result  # Shown once the request has closed.

    def _finish(self, task: asyncio.Task[None]) -> None:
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


class RunRegistry:
    """Holds, in one process, runs that go on when their caller has left.

    As an async context manager, it cancels what is still running on exit.

    Args:
        max_runs: The most runs held. At the limit, the run that ended first makes room.
        ttl: Seconds for which a run is kept after its end.
        max_events: How many of each run's latest events are kept.
    """

    def __init__(
        self, *, max_runs: int = 1000, ttl: float = 600.0, max_events: int = 10_000
    ) -> None:
        check_limit("max_runs", max_runs or 0, least=1)
        check_limit("ttl", -1 if ttl is None else ttl, whole=False)
        check_limit("max_events", max_events or 0, least=1)
        self._max_runs, self._ttl, self._max_events = max_runs, ttl, max_events
        self._lock = Lock()
        self._runs: dict[str, RunHandle[Any]] = {}
        self._expiry: OrderedDict[str, float] = OrderedDict()  # Ended runs, the earliest first.
        self._closed = False

    def start(
        self,
        agent: Agent[T_co],
        prompt: Prompt,
        *,
        ctx: RequestContext | None = None,
        conversation: Conversation | None = None,
        values: Values | None = None,
    ) -> RunHandle[T_co]:
        """Start a run on this thread's event loop or, with none, on a thread of its own.

        Args:
            agent: What to run.
            prompt: Text, or a list of text and images.
            ctx: The run's request is a `fork` of it. By default it is the current context.
            conversation: Carries the history, document and model from run to run.
            values: More values for the run's request, which inherits only portable ones.

        Raises:
            LimitError: `max_runs` runs are going on.
        """
        own = (ctx or current.get() or RequestContext()).fork(values=values)
        # An empty Context, so that the run keeps nothing else of its caller's but its trace.
        context = Context()
        otel: Any = sys.modules.get("opentelemetry.context")  # If not loaded, there is no trace.
        if hasattr(otel, "attach"):
            context.run(otel.attach, otel.get_current())
        stream = context.run(agent.stream, prompt, ctx=own, conversation=conversation)
        run: RunHandle[T_co] = RunHandle(own, self._max_events)
        with self._lock:
            if self._closed:
                raise UsageError("This RunRegistry is closed. Make a new one to start more runs.")
            self._expire(room=1)
            if len(self._runs) >= self._max_runs:
                raise LimitError(
                    f"{self._max_runs} runs are going on, which is the limit. Try again when one "
                    "has ended, or raise RunRegistry(max_runs=)."
                )
            self._runs[run.id] = run
        launch = partial(context.run, self._launch, run, stream)
        if running_loop() is not None:
            launch()
            return run
        try:
            context.run(Thread, target=_host, args=(launch,), daemon=True).start()
        except RuntimeError as error:
            with self._lock:
                del self._runs[run.id]
            raise LimitError("No thread is left for the run. Start it on an event loop.") from error
        return run

    def get(self, ctx: RequestContext, id: str) -> RunHandle[Any]:
        """Find one of this owner's runs, or raise `NotFoundError`."""
        ctx.require_open()
        with self._lock:
            self._expire()
            run = self._runs.get(id) if isinstance(id, str) else None
        if run is None or run._ctx.owner != ctx.owner:
            raise NotFoundError(f"There is no run {id!r:.60}. Check the id; it may have expired.")
        return run

    def events(
        self, ctx: RequestContext, id: str, *, after: int = 0
    ) -> AsyncGenerator[Event[Any], None]:
        """Replay a run's events after number `after`, then follow it until `done`.

        Errors come from this call, before any reading. The reading may outlive `ctx`.

        Raises:
            NotFoundError: This owner has no such run.
            LimitError: Some of those events were dropped. A reader that falls `max_events` behind
                gets it while reading.
            UsageError: `after` is not the number of an event so far, or 0.
        """
        run = self.get(ctx, id)
        check_limit("after", -1 if after is None else after)
        run._next(after)
        return run._follow(after)

    def cancel(self, ctx: RequestContext, id: str) -> RunHandle[Any]:
        """Stop a run, from any thread, without waiting. A run that has ended stays as it is."""
        run = self.get(ctx, id)
        run._cancel()
        return run

    async def aclose(self, *, grace: float = 0.0) -> None:
        """Refuse new runs, give the rest `grace` seconds, then cancel them and wait for them."""
        with self._lock:
            self._closed = True
            runs = list(self._runs.values())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    for run in runs:
                        await run._end()
        finally:
            for run in runs:
                run._cancel()
        for run in runs:
            await run._end()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _launch(self, run: RunHandle[Any], stream: Stream[Any]) -> asyncio.Task[None]:
        run._task = task = asyncio.create_task(run._drive(stream))
        # A callback, because a task that is cancelled before its first step runs no code.
        task.add_done_callback(partial(self._retire, run))
        return task

    def _retire(self, run: RunHandle[Any], task: asyncio.Task[None]) -> None:
        # First, so that whoever sees the run end also finds its place free.
        with self._lock:
            self._expiry[run.id] = monotonic() + self._ttl
        run._finish(task)

    def _expire(self, room: int = 0) -> None:
        now = monotonic()
        while self._expiry and (
            next(iter(self._expiry.values())) <= now or len(self._runs) + room > self._max_runs
        ):
            del self._runs[self._expiry.popitem(last=False)[0]]


def _host(launch: Callable[[], asyncio.Task[None]]) -> None:
    async def main() -> None:
        await asyncio.wait([launch()])

    asyncio.run(main())


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
