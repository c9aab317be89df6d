"""Running each step of a coroutine or a generator in a given `Context`."""

from __future__ import annotations

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextvars import Context
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


async def await_in(context: Context, awaitable: Awaitable[T]) -> T:
    """Await something with each of its steps run in `context`. It needs no task."""
    return await _Steps(iterate_in(context, [awaitable.__await__()]))


class _Steps(Generic[T]):
    __slots__ = ("_steps",)

    def __init__(self, steps: Generator[Any, Any, T]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, Any, T]:
        return self._steps


def iterate_in(context: Context, held: list[Generator[Any, Any, T]]) -> Generator[Any, Any, T]:
    """A generator that runs each step of `held[0]` in `context`, its closing included.

    The list lets this one be made first, so that the garbage collector also closes it first.
    """
    resume: Callable[[Any], Any] = held[0].send
    value: Any = None
    while True:
        try:
            signal = context.run(resume, value)
        except StopIteration as stop:
            return cast("T", stop.value)
        try:
            resume, value = held[0].send, (yield signal)
        except BaseException as error:
            resume, value = held[0].throw, error


async def aiterate_in(
    context: Context, held: list[AsyncGenerator[Any, Any]]
) -> AsyncGenerator[Any, Any]:
    """`iterate_in` for an async generator."""
    # Hidden from the event loop, which would close it in any Context. This one closes it.
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        step: Awaitable[Any] = held[0].asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
    while True:
        try:
            value = await await_in(context, step)
        except StopAsyncIteration:
            return
        try:
            sent = yield value
        except BaseException as error:
            step = held[0].athrow(error)
        else:
            step = held[0].asend(sent)
