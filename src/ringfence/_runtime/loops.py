"""Reaching an event loop from sync code, or from another thread."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar, copy_context
from threading import Thread, get_ident
from typing import Any, TypeVar

from ringfence._runtime.kept import borrowed_loop
from ringfence.errors import UsageError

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
    """Run a coroutine to its end from sync code, even if this thread's event loop is running.

    The thread keeps its loop for the next call. Only connections stay on it, and the timers and
    async generators that were set up in an empty `Context`.
    """
    if running_loop() is None:
        with borrowed_loop() as kept:
            return kept.run(work)
    with run_beside(work) as outcome:
        return outcome.result()


@contextmanager
def run_beside(work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run a coroutine on this thread's kept loop, but on another thread. Leaving cancels it."""
    outcome: Future[T] = Future()
    left: Future[None] = Future()
    context = copy_context()
    if running_loop() is not None:
        context.run(blocked_threads.set, (*blocked_threads.get(), get_ident()))

    async def main() -> T:
        task: Any = asyncio.current_task()
        left.add_done_callback(lambda _: call_in(task.get_loop(), task.cancel))
        return await work

    def run() -> None:
        try:
            if running_loop() is not None:
                raise UsageError(
                    "Greenlets share one thread, and another's event loop is running on it. Under "
                    "gevent or eventlet, make one sync call at a time, or use threads or processes."
                )
            outcome.set_result(kept.run(main()))
        except BaseException as error:
            outcome.set_exception(error)

    with closing(work), borrowed_loop() as kept:
        # A daemon, or a block that a suspended generator holds open would keep Python from exiting.
        helper = Thread(target=context.run, args=[run], name="ringfence-sync", daemon=True)
        helper.start()
        try:
            yield outcome
        finally:
            if not outcome.done():
                left.set_result(None)
            if not sys.is_finalizing():
                helper.join()
