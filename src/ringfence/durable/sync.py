"""The calls of `DurableRuns` for sync code. They have no logic of their own."""

from __future__ import annotations

import builtins
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any, Literal, Self

from ringfence._runtime.host import LoopHost
from ringfence._runtime.loops import run_blocking
from ringfence._runtime.substitute import empty_context
from ringfence.agent import Agent
from ringfence.agent.agent import Prompt
from ringfence.agent.events import SomeEvent
from ringfence.context import RequestContext
from ringfence.durable.status import DurableRun, Status


class SyncRuns:
    """Inside `with`, this process does the work too, on a thread of its own."""

    def __init__(self, runs: Any) -> None:
        self._runs = runs

    def start(
        self,
        ctx: RequestContext,
        agent: Agent[Any],
        prompt: Prompt,
        *,
        conversation: str | None = None,
        id: str | None = None,
        if_busy: Literal["queue", "refuse"] = "queue",
    ) -> DurableRun:
        """Store a run, and return once it is safe."""
        options = {"conversation": conversation, "id": id, "if_busy": if_busy}
        return _run(self._runs.start(ctx, agent, prompt, **options))

    def get(self, ctx: RequestContext, id: str) -> DurableRun:
        """One of this owner's runs, or `NotFoundError`."""
        return _run(self._runs.get(ctx, id))

    def list(
        self, ctx: RequestContext, *, status: Status | None = None, limit: int = 100
    ) -> builtins.list[DurableRun]:
        """This owner's latest runs, newest first."""
        return [*run_blocking(self._runs.list(ctx, status=status, limit=limit))]

    def wait(self, ctx: RequestContext, id: str) -> DurableRun:
        """Wait until the run has ended, or waits for a person."""
        return _run(self._runs.wait(ctx, id))

    def events(self, ctx: RequestContext, id: str, *, after: int = 0) -> Iterator[SomeEvent[Any]]:
        """The run's events, for a plain `for`."""
        return _each(self._runs.events(ctx, id, after=after))

    def decide(
        self, ctx: RequestContext, id: str, call_id: str, *, approve: bool, reason: str = ""
    ) -> DurableRun:
        """Approve or deny one of the run's `pending` calls."""
        return _run(self._runs.decide(ctx, id, call_id, approve=approve, reason=reason))

    def cancel(self, ctx: RequestContext, id: str) -> DurableRun:
        """End the run now, wherever it is."""
        return _run(self._runs.cancel(ctx, id))

    def resume(self, ctx: RequestContext, id: str) -> DurableRun:
        """Work on the run here, as far as it goes."""
        return _run(self._runs.resume(ctx, id))

    def __enter__(self) -> Self:
        host = LoopHost("ringfence-durable")
        try:
            empty_context().run(host.submit, self._runs.__aenter__).result()
        except BaseException:
            host.close()
            raise
        self._host = host
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self._host.submit(self._runs.aclose).result()
        finally:
            self._host.close()


def _run(call: Coroutine[Any, Any, DurableRun]) -> DurableRun:
    return run_blocking(call)


def _each(events: AsyncGenerator[SomeEvent[Any], None]) -> Iterator[SomeEvent[Any]]:
    # One loop for the whole reading, whichever thread asks for the next event.
    host = LoopHost("ringfence-events")

    async def following() -> SomeEvent[Any] | None:
        return await anext(events, None)

    try:
        while event := host.submit(following).result():
            yield event
    finally:
        host.close()
