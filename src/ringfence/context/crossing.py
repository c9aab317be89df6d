"""Taking a request across to another thread or event loop, or leaving it behind."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import wraps
from inspect import isawaitable, iscoroutinefunction
from typing import Any, ParamSpec, TypeVar, cast

from ringfence._runtime.steps import await_in

P = ParamSpec("P")
T = TypeVar("T")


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
