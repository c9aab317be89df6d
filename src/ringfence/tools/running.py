"""Running one call that needs a thread, a turn or a timeout."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import nullcontext, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from inspect import isawaitable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, TypeAlias

from ringfence._runtime.loops import call_in, wake
from ringfence._runtime.pool import FairPool
from ringfence.context import ContextExecutor, RequestContext, inner
from ringfence.errors import ToolError
from ringfence.tools.base import BaseTool
from ringfence.tools.queue import TurnQueue

Started: TypeAlias = Callable[[], Awaitable[None] | None]
# What a decorator may hand back with the work still to do.
UNFINISHED = frozenset({CoroutineType, GeneratorType, AsyncGeneratorType, Future})
# The turns and thread pools that this call's callers hold. Waiting for one would deadlock.
_held: ContextVar[tuple[object, ...]] = ContextVar("ringfence.held", default=())


async def run_guarded(
    tool: BaseTool,
    ctx: RequestContext,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
    executor: Executor | None,
    started: Started | None,
) -> Any:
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
    thread: Future[Any] | None = None
    timer = None if tool.timeout is None else asyncio.timeout(None)
    pool = tool._pool and (executor or tool._pool)
    token = _held.set((*held, ticket, pool))
    try:
        ctx.require_open()
        if started is not None and (begun := started()) is not None:
            await begun
            ctx.require_open()
        call = partial(tool.fn, *args, **kwargs)
        async with timer or nullcontext():
            if pool is None:
                _start(timer, tool.timeout)
                return await finished(await call())
            loop = asyncio.get_running_loop()
            # The clock starts with the thread: time in the pool's queue is not the tool's.
            begin = timer and partial(call_in, loop, _start, timer, tool.timeout)
            thread = _submit(ContextExecutor(1) if pool in held else pool, ctx, begin, call)
            ended = loop.create_future()
            thread.add_done_callback(lambda _: call_in(loop, wake, ended))
            try:
                await ended
            except BaseException:
                thread.cancel()
                raise
            value = thread.result()
            return await finished(await value if isawaitable(value) else value)
    except TimeoutError:
        if timer is None or not timer.expired():
            raise
        raise ToolError(
            f"{tool.name} timed out after {tool.timeout:g} s; outcome unknown. "
            "Check whether it took effect before you repeat it."
        ) from None
    finally:
        with suppress(ValueError):  # Collected in another context.
            _held.reset(token)
        if queue is not None and ticket is not None:
            if thread is None:
                queue.leave(ticket)
            else:  # A thread cannot be stopped, so it keeps its turn until it ends.
                thread.add_done_callback(lambda _: queue.leave(ticket))


async def finished(value: Any) -> Any:
    """Do the work that a value stands for, within the call's limits."""
    while (kind := type(value)) in UNFINISHED:
        if kind is GeneratorType:
            return list(value)
        if kind is AsyncGeneratorType:
            return [item async for item in value]
        value = await (asyncio.wrap_future(value) if kind is Future else value)
    return value


def _submit(pool: FairPool | Executor, ctx: RequestContext, *job: Any) -> Future[Any]:
    if isinstance(pool, FairPool):
        # Requests with no owner take turns one by one.
        return pool.submit(ctx.owner or inner.root(ctx), _work, ctx, *job)
    work = partial(copy_context().run, _work, ctx, *job)
    # Without the GIL, a new thread of the application's pool would inherit this request.
    return Context().run(lambda: pool.submit(work))


def _work(ctx: RequestContext, begin: Callable[[], None] | None, call: Callable[[], Any]) -> Any:
    ctx.require_open()
    if begin is not None:
        begin()
    try:
        value = call()
    except StopIteration as error:  # A coroutine cannot raise it.
        raise RuntimeError("The tool raised StopIteration") from error
    return list(value) if type(value) is GeneratorType else value


def _start(timer: asyncio.Timeout | None, seconds: float | None) -> None:
    if timer is not None and seconds is not None:
        with suppress(RuntimeError):  # The call was cancelled before its thread began.
            timer.reschedule(asyncio.get_running_loop().time() + seconds)
