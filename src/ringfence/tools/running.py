"""Running one call that needs a thread, a turn or a timeout."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from inspect import isawaitable
from typing import Any, TypeAlias

from ringfence._runtime.loops import call_in
from ringfence.context import ContextExecutor, RequestContext
from ringfence.errors import ToolError
from ringfence.tools.base import BaseTool
from ringfence.tools.queue import TurnQueue

Started: TypeAlias = Callable[[], Awaitable[None] | None]
MAX_THREADS = 256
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
    timer = asyncio.timeout(None)
    pool = None if tool._pools is None else executor or _own_pool(tool._pools, tool.name)
    token = _held.set((*held, ticket, pool))
    try:
        ctx.require_open()
        if started is not None and (begun := started()) is not None:
            await begun
            ctx.require_open()
        async with timer:
            if pool is None:
                _start(timer, tool.timeout)
                return await tool.fn(*args, **kwargs)
            if pool in held:
                pool = ContextExecutor(1)
            loop = asyncio.get_running_loop()

            def work() -> Any:
                # The clock starts with the thread: time in the pool's queue is not the tool's.
                if tool.timeout is not None:
                    call_in(loop, _start, timer, tool.timeout)
                try:
                    return tool.fn(*args, **kwargs)
                except StopIteration as error:  # A future cannot carry it, and would never finish.
                    raise RuntimeError("The tool raised StopIteration") from error

            job = partial(copy_context().run, work)
            # Without the GIL, a new thread of the application's pool would inherit this request.
            thread = Context().run(lambda: pool.submit(job))
            value = await asyncio.wrap_future(thread)
            return await value if isawaitable(value) else value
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
        if queue is not None and ticket is not None:
            if thread is None:
                queue.leave(ticket)
            else:  # A thread cannot be stopped, so it keeps its turn until it ends.
                thread.add_done_callback(lambda _: queue.leave(ticket))


def _own_pool(pools: dict[int, Executor], name: str) -> Executor:
    """A tool's threads in this process. A pool that came through a fork has lost its own."""
    pid = os.getpid()
    return pools.get(pid) or pools.setdefault(
        pid, ContextExecutor(MAX_THREADS, f"ringfence-{name}")
    )


def _start(timer: asyncio.Timeout, seconds: float | None) -> None:
    if seconds is not None:
        with suppress(RuntimeError):  # The call was cancelled before its thread began.
            timer.reschedule(asyncio.get_running_loop().time() + seconds)
