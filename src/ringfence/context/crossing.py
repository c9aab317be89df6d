"""Taking a request across to another thread or event loop, or leaving it behind."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar, copy_context
from functools import wraps
from inspect import isawaitable, iscoroutinefunction
from threading import get_ident
from types import coroutine
from typing import Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")
# Threads whose event loop stands still until this code ends, so it must not wait for them.
blocked_threads: ContextVar[tuple[int, ...]] = ContextVar("ringfence.blocked", default=())


def carry(fn: Callable[P, T]) -> Callable[P, T]:
    """A callable that runs `fn` in the context that is current now, from any thread or task.

    If `fn` returns an awaitable, that runs in the context too.
    """
    return _within(copy_context().copy, fn)


def detach(fn: Callable[P, T]) -> Callable[P, T]:
    """A callable that runs `fn` in no request at all, for a worker that serves many.

    If `fn` returns an awaitable, that is detached too.
    """
    return _within(Context, fn)


class ContextExecutor(ThreadPoolExecutor):
    """A thread pool that runs each job in its submitter's context, and leaves the thread clean."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `fn` in the context that is current now."""
        job = copy_context().run
        # Without the GIL a new thread inherits its starter's context, and would keep it for good.
        return Context().run(super().submit, job, fn, *args, **kwargs)  # type: ignore[arg-type]


def _within(new_context: Callable[[], Context], fn: Callable[P, T]) -> Callable[P, T]:
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        context = new_context()
        outcome = context.run(fn, *args, **kwargs)
        # A task or future already has its context, and its caller needs the object itself.
        if isawaitable(outcome) and not asyncio.isfuture(outcome):
            return await_in(context, outcome)
        return outcome

    async def acall(*args: P.args, **kwargs: P.kwargs) -> Any:
        return await call(*args, **kwargs)

    # Schedulers and frameworks ask iscoroutinefunction() how to run a callable.
    return cast("Callable[P, T]", wraps(fn)(acall if iscoroutinefunction(fn) else call))


async def await_in(context: Context, awaitable: Awaitable[T]) -> T:
    """Await something with each of its steps run in `context`. It needs no task."""
    return cast("T", await _steps_in(context, awaitable))


@coroutine
def _steps_in(context: Context, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
    steps = awaitable.__await__()
    resume: Callable[[Any], Any] = steps.send
    value: Any = None
    while True:
        try:
            signal = context.run(resume, value)
        except StopIteration as stop:
            return cast("T", stop.value)
        try:
            resume, value = steps.send, (yield signal)
        except BaseException as error:
            resume, value = steps.throw, error


def running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio._get_running_loop()


def call_in(loop: asyncio.AbstractEventLoop, fn: Callable[..., object], *args: object) -> None:
    """Schedule `fn` from any thread. If the loop has closed, there is nobody left to tell."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(fn, *args)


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
