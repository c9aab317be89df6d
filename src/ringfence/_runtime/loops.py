"""Reaching an event loop from sync code, or from another thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from threading import get_ident
from typing import Any, TypeVar

from ringfence._runtime.threads import ContextExecutor

T = TypeVar("T")
# Threads whose event loop stands still until this code ends, so it must not wait for them.
blocked_threads: ContextVar[tuple[int, ...]] = ContextVar("ringfence.blocked", default=())


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


def call_in(loop: asyncio.AbstractEventLoop, fn: Callable[..., object], *args: object) -> None:
    """Schedule `fn` from any thread. If the loop has closed, there is nobody left to tell."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(fn, *args)


def wake(waiter: asyncio.Future[None]) -> None:
    """End a wait, unless it was cancelled. Call it on the waiter's loop."""
    if not waiter.done():
        waiter.set_result(None)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from sync code, even if this thread's event loop is running."""
    loop = asyncio.new_event_loop()

    def run() -> T:
        # A factory keeps the runner from replacing this thread's event loop setting.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(work)

    if running_loop() is None:
        return run()
    context = copy_context()
    context.run(blocked_threads.set, (*blocked_threads.get(), get_ident()))
    with ContextExecutor(1, "ringfence-sync") as helper:
        try:
            return context.run(helper.submit, run).result()
        finally:
            # After Ctrl-C, stop the work: leaving the pool waits for it.
            call_in(loop, lambda: [task.cancel() for task in asyncio.all_tasks(loop)])
