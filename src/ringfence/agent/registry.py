"""Runs that outlive their caller: how many are held, for how long, and for whom."""

from __future__ import annotations

import asyncio
import sys
from collections import OrderedDict
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from threading import Lock
from time import monotonic
from typing import Any, Self

from ringfence._runtime.checks import check_limit
from ringfence._runtime.substitute import empty_context
from ringfence.agent.agent import Agent, Prompt
from ringfence.agent.conversations.conversation import Conversation
from ringfence.agent.events import Event
from ringfence.agent.handle import RunHandle
from ringfence.agent.results import T_co
from ringfence.context import RequestContext
from ringfence.context.current import get_current
from ringfence.context.request import Values
from ringfence.errors import LimitError, NotFoundError, UsageError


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
        own = (ctx or get_current() or RequestContext()).fork(values=values)
        # An empty Context, so that the run keeps nothing else of its caller's but its trace.
        context = empty_context()
        otel: Any = sys.modules.get("opentelemetry.context")  # If not loaded, there is no trace.
        if hasattr(otel, "attach"):
            context.run(otel.attach, otel.get_current())
        stream = context.run(agent.stream, prompt, ctx=own, conversation=conversation)
        run: RunHandle[T_co] = RunHandle()
        run._open(own, self._max_events)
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
        try:
            run._start(stream, context, partial(self._retire, run.id))
        except LimitError:
            with self._lock:
                del self._runs[run.id]
            raise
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
        check_limit("grace", grace, whole=False)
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

    def _retire(self, id: str) -> None:
        with self._lock:
            self._expiry[id] = monotonic() + self._ttl

    def _expire(self, room: int = 0) -> None:
        now = monotonic()
        while self._expiry and (
            next(iter(self._expiry.values())) <= now or len(self._runs) + room > self._max_runs
        ):
            del self._runs[self._expiry.popitem(last=False)[0]]
