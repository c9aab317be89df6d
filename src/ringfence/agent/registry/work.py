"""What a registry can run: an agent, or the user's own loop."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from inspect import iscoroutine
from typing import Any, Protocol, TypeAlias

from ringfence.agent.events import Event, plain
from ringfence.agent.interrupt import Interrupt
from ringfence.agent.problems import problem_of
from ringfence.agent.results import RunResult
from ringfence.agent.state import StopReason
from ringfence.agent.stream import MAX_UNREAD, Stream
from ringfence.context import RequestContext, active_document, active_model, inner
from ringfence.errors import ModelError, Refused, UsageError

Publish: TypeAlias = Callable[[Event[Any]], None]
OwnLoop: TypeAlias = Callable[[RequestContext, Any], AsyncIterator[Any]]


class Work(Protocol):
    async def run(self, publish: Publish) -> None:
        """Publish each event but `done`."""

    def result(self, error: BaseException | None) -> RunResult[Any]:
        """How it ended, even if it never began."""


class AgentWork:
    def __init__(self, ctx: RequestContext, stream: Stream[Any]) -> None:
        self._ctx, self._stream = ctx, stream
        self._result: RunResult[Any] | None = None

    async def run(self, publish: Publish) -> None:
        async with self._stream:
            async for event in self._stream:
                if event.result is None:
                    publish(event)
                else:
                    self._result = event.result

    def result(self, error: BaseException | None) -> RunResult[Any]:
        result = error.result if isinstance(error, ModelError) else None if error else self._result
        return result or _result(self._ctx, "cancelled", "", error)


class LoopWork:
    def __init__(self, ctx: RequestContext, loop: OwnLoop, prompt: object) -> None:
        with ctx.bind():
            steps = loop(ctx, prompt)
        if not isinstance(steps, AsyncIterator):
            if iscoroutine(steps):
                steps.close()  # Or it would also warn that it was never awaited.
            raise UsageError(
                f"The loop returned a {type(steps).__name__}. Write it as `async def loop(ctx, "
                "prompt):` with `yield`."
            )
        self._ctx, self._steps = ctx, steps
        self._text: list[str] = []
        self._reason: StopReason = "cancelled"
        self._refusal: Refused | None = None

    async def run(self, publish: Publish) -> None:
        try:
            with Interrupt(self._ctx) as interrupt:
                try:
                    await self._relay(publish, interrupt)
                finally:
                    if close := getattr(self._steps, "aclose", None):
                        await close()
        except Refused as refusal:
            self._refusal = refusal
        self._reason = interrupt.reason or self._reason

    def result(self, error: BaseException | None) -> RunResult[Any]:
        return _result(self._ctx, self._reason, "".join(self._text), error or self._refusal)

    async def _relay(self, publish: Publish, interrupt: Interrupt) -> None:
        seq = 0
        async for value in self._steps:
            if isinstance(value, str):
                self._text.append(value)
                publish(Event(seq := seq + 1, "text", value))
            else:
                publish(Event(seq := seq + 1, "data", data=_event_data(value)))
            if not seq % MAX_UNREAD:
                await asyncio.sleep(0)  # A loop that never waits would shut out its readers.
            if interrupt.reason or inner.closing(self._ctx):
                return  # It may have caught its cancellation.
        if not inner.closing(self._ctx):
            self._reason = "done"


def _event_data(value: object) -> Any:
    if isinstance(value, Event):  # Whole, it would take its run's history and model to a client.
        return value.to_dict()
    try:
        return plain(value, strict=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"The loop yielded a {type(value).__name__} that is not JSON. Yield text, or a value "
            "that json.dumps takes."
        ) from error


def _result(
    ctx: RequestContext, reason: StopReason, text: str, error: BaseException | None
) -> RunResult[Any]:
    reason, why = ("error", problem_of(error)) if error else (reason, None)
    document, model = (inner.last_value(ctx, var) for var in (active_document, active_model))
    output = text if reason == "done" else None
    return RunResult(reason, text, (), ctx.usage, document, model, output, why)
