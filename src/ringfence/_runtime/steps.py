"""Running each step of a coroutine in a given `Context`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from contextvars import Context
from types import coroutine
from typing import Any, TypeVar, cast

T = TypeVar("T")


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
