"""Taking a request across to another thread, loop or generator, or leaving it behind."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import update_wrapper, wraps
from inspect import (
    isasyncgen,
    isasyncgenfunction,
    isawaitable,
    iscoroutinefunction,
    isgenerator,
    isgeneratorfunction,
)
from types import MethodType
from typing import Any, ParamSpec, TypeVar, cast

from ringfence._runtime.steps import aiterate_in, await_in, iterate_in
from ringfence._runtime.substitute import empty_context
from ringfence.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")


def carry(fn: Callable[P, T]) -> Callable[P, T]:
    """A callable that runs `fn` in the context that is current now, from any thread or task.

    If `fn` returns an awaitable or a generator, that runs in the context too.
    """
    return _within(copy_context().copy, fn)


def detach(fn: Callable[P, T]) -> Callable[P, T]:
    """A callable that runs `fn` in no request at all, for a worker that serves many.

    If `fn` returns an awaitable or a generator, that is detached too.
    """
    return _within(empty_context, fn)


def isolated(fn: Callable[P, T]) -> Callable[P, T]:
    """Decorate a generator function, sync or async, that opens a context or an override.

    Each call gets its own copy of its caller's `Context`, for every step. Without it, Python lets
    a generator and whoever reads it change each other's.
    """
    return _within(copy_context, fn)


def _within(new_context: Callable[[], Context], fn: Callable[P, T]) -> Callable[P, T]:
    if not callable(fn):
        raise UsageError(f"{fn!r:.40} is not a function. Pass `fn`, not `fn()`.")
    if isgeneratorfunction(fn) or isasyncgenfunction(fn):
        return cast("Callable[P, T]", _GeneratorFunction(new_context, fn))

    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        context = new_context()
        outcome: Any = context.run(fn, *args, **kwargs)
        # A task or future already has its context, and its caller needs the object itself.
        if isawaitable(outcome):
            return outcome if asyncio.isfuture(outcome) else await_in(context, outcome)
        if isgenerator(outcome):
            return iterate_in(context, [outcome])
        return aiterate_in(context, [outcome]) if isasyncgen(outcome) else outcome

    async def acall(*args: P.args, **kwargs: P.kwargs) -> Any:
        return await call(*args, **kwargs)

    # Schedulers and frameworks ask iscoroutinefunction() how to run a callable.
    return cast("Callable[P, T]", wraps(fn)(acall if iscoroutinefunction(fn) else call))


class _GeneratorFunction:
    """Passes for one with `inspect`, as frameworks need, yet takes its `Context` when called.

    A real one runs no code until it is first read, perhaps in another request.
    """

    __slots__ = ("__dict__", "__weakref__", "_fn", "_new_context", "_steps")
    __defaults__ = __kwdefaults__ = None
    __qualname__: str

    def __init__(self, new_context: Callable[[], Context], fn: Callable[..., Any]) -> None:
        self._new_context, self._fn = new_context, fn
        self._steps: Any = iterate_in if isgeneratorfunction(fn) else aiterate_in
        self.__name__ = "generator"  # A partial has no name.
        self.__annotations__ = {}
        update_wrapper(self, fn)
        self.__code__ = self._steps.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        held: list[Any] = []
        steps = self._steps(self._new_context(), held)
        held.append(self._fn(*args, **kwargs))
        return steps

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__
