"""The last step of a call: running the function, in its turn and within its time."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import AsyncGeneratorType, GeneratorType, NoneType
from typing import Any, TypeAlias

from ringfence._runtime.loops import call_in
from ringfence.context import RequestContext
from ringfence.errors import ToolError
from ringfence.tools.base import BaseTool
from ringfence.tools.queue import TurnQueue
from ringfence.tools.threads import Trip

Started: TypeAlias = Callable[[], Awaitable[None] | None]
# What most tools return, which needs no closer look.
PLAIN = frozenset({str, int, float, bool, dict, NoneType})
# What a tool, or its decorator, may hand back with the work still to do.
_UNFINISHED = (Awaitable, GeneratorType, AsyncGeneratorType, Future)
# The turns that this call's callers hold. Waiting for one would deadlock.
_held: ContextVar[tuple[object, ...]] = ContextVar("ringfence.held", default=())


async def run_direct(
    tool: BaseTool,
    ctx: RequestContext,
    call: Callable[[], Any],
    executor: Executor | None,
    started: Started | None,
) -> Any:
    """Run a call that needs no turn and no timer, as most do."""
    if started is not None and (begun := started()) is not None:
        await begun
        ctx.require_open()
    value = await (call() if tool._pool is None else Trip(ctx, call).take(executor or tool._pool))
    return value if type(value) in PLAIN else await _finished(value)


async def run_guarded(
    tool: BaseTool,
    ctx: RequestContext,
    call: Callable[[], Any],
    executor: Executor | None,
    started: Started | None,
) -> Any:
    """Run a call of a tool that is `serial`, or has a `min_interval` or a `timeout`."""
    held = _held.get()
    queue = ticket = None
    if tool.serial or tool.min_interval:
        queue = TurnQueue.of(ctx, tool.name)
        if tool.serial and queue.is_held_by(held):
            raise ToolError(f"{tool.name} runs one call at a time, so it cannot call itself.")
        ticket = await queue.enter(tool.min_interval)
        if not tool.serial:
            queue.leave(ticket)
            queue = None
    leave = None if queue is None or ticket is None else partial(queue.leave, ticket)
    timer = asyncio.timeout(None)
    token = _held.set((*held, ticket))
    try:
        ctx.require_open()
        if started is not None and (begun := started()) is not None:
            await begun
            ctx.require_open()
        async with timer:
            if tool._pool is None:
                _start(timer, tool.timeout)
                return await _finished(await call())
            loop = asyncio.get_running_loop()

            def work() -> Any:
                # The clock starts with the thread: time in the pool's queue is not the tool's.
                if tool.timeout is not None:
                    call_in(loop, _start, timer, tool.timeout)
                return call()

            # A thread cannot be stopped, so it keeps its turn until it ends.
            trip, leave = Trip(ctx, work, leave), None
            return await _finished(await trip.take(executor or tool._pool))
    except TimeoutError:
        if not timer.expired():
            raise
        raise ToolError(
            f"{tool.name} timed out after {tool.timeout:g} s; outcome unknown. "
            "Check whether it took effect before you repeat it."
        ) from None
    finally:
        with suppress(ValueError):  # Collected in another context.
            _held.reset(token)
        if leave is not None:
            leave()


async def _finished(value: Any) -> Any:
    """Do the work that a value stands for, within the call's limits."""
    while isinstance(value, _UNFINISHED):
        if isinstance(value, GeneratorType):
            return list(value)
        if isinstance(value, AsyncGeneratorType):
            return [item async for item in value]
        work = value
        value = await (asyncio.wrap_future(work) if isinstance(work, Future) else work)
        if value is work:  # Some clients and database rows give themselves when awaited.
            break
    return value


def _start(timer: asyncio.Timeout, seconds: float | None) -> None:
    if seconds is not None:
        with suppress(RuntimeError):  # The call was cancelled before its thread began.
            timer.reschedule(asyncio.get_running_loop().time() + seconds)
