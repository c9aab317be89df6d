"""`fan_out`: many items at once, each in a context of its own."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from inspect import isasyncgenfunction, isgeneratorfunction
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar, overload

from ringfence._runtime.checks import check_limit
from ringfence._runtime.loops import call_in, run_beside
from ringfence.context.ambient import current_context
from ringfence.context.amounts import Budget
from ringfence.context.budget import check_budget
from ringfence.context.items import Done, Items
from ringfence.context.request import RequestContext
from ringfence.errors import UsageError

I = TypeVar("I")  # noqa: E741
T = TypeVar("T")


@overload
def fan_out(
    work: Callable[[RequestContext, I], Awaitable[T]],
    items: Iterable[I] | AsyncIterable[I],
    *,
    concurrency: int = 10,
    budget: Budget | None = None,
    ctx: RequestContext | None = None,
) -> Batch[I, T]: ...
@overload
def fan_out(
    work: Callable[[RequestContext, I], T],
    items: Iterable[I] | AsyncIterable[I],
    *,
    concurrency: int = 10,
    budget: Budget | None = None,
    ctx: RequestContext | None = None,
) -> Batch[I, T]: ...
def fan_out(
    work: Callable[[RequestContext, I], Any],
    items: Iterable[I] | AsyncIterable[I],
    *,
    concurrency: int = 10,
    budget: Budget | None = None,
    ctx: RequestContext | None = None,
) -> Batch[I, Any]:
    """Call `work(ctx, item)` for each item, several at once, each in a child context.

    Enter the batch with `async with` or `with`, and read each item's `Done` with `async for` or
    `for`, in the order in which they end. One item's error stops no other. Leaving cancels the
    rest.

    Args:
        work: An async function, or a sync one, which runs on a thread.
        items: They are taken one at a time, as there is room.
        concurrency: The most items that are running, or have ended and are not yet read.
        budget: Limits for each item, within those of `ctx`.
        ctx: The items' parent. By default it is the current context or, with none, a new one.
    """
    if not callable(work) or isgeneratorfunction(work) or isasyncgenfunction(work):
        raise UsageError(f"work is {work!r:.40}. Pass a function work(ctx, item), with no yield.")
    if isinstance(items, str | bytes):
        raise UsageError("items is one text, so each letter would be an item. Put it in a list.")
    if ctx is not None and not isinstance(ctx, RequestContext):
        raise UsageError(f"ctx is {ctx!r:.40}. Pass a RequestContext.")
    check_limit("concurrency", concurrency, least=1, required=True)
    check_budget(budget)
    try:
        source = items if isinstance(items, AsyncIterable) else iter(items)
    except TypeError:
        raise UsageError(f"items is {items!r:.40}. Pass a list, or any other iterable.") from None
    parent = ctx or current_context(required=False)
    return Batch(partial(Items, work, budget, concurrency), source, concurrency, parent)


@dataclass(frozen=True, slots=True)
class _Dry:
    """The source has ended after `total` items, perhaps with an error."""

    total: int
    error: BaseException | None = None


class Batch(Generic[I, T]):
    """What `fan_out` returns. It is entered once, and has one reader."""

    def __init__(
        self,
        make_items: Callable[[RequestContext, Callable[[Any], None]], Items],
        source: Iterator[I] | AsyncIterable[I],
        concurrency: int,
        parent: RequestContext | None,
    ) -> None:
        self._make_items, self._concurrency, self._parent = make_items, concurrency, parent
        self._source: Any = source
        self._room = asyncio.Semaphore(concurrency) if isinstance(source, AsyncIterable) else None
        self._taken = self._read = self._freed = 0
        self._dry: _Dry | None = None
        self._ended: Any = None  # The queue of what has ended, of the kind that the reader needs.
        self._state = "new"

    async def __aenter__(self) -> Self:
        self._open("async", asyncio.Queue())
        self._on_loop: Callable[..., object] = lambda fn, *args: fn(*args)
        self._begin()
        try:
            self._make_room()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._state = "left"
        await self._items.stop()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Done[I, T]:
        while self._more("async"):
            if done := self._accept(await self._ended.get()):
                return done
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        self._open("sync", SimpleQueue())
        begun: Future[asyncio.AbstractEventLoop] = Future()

        async def serve() -> None:
            self._begin()
            try:
                begun.set_result(asyncio.get_running_loop())
                await asyncio.Event().wait()
            finally:
                await self._items.stop()

        def lost(served: Future[None]) -> None:
            error = served.exception()
            self._ended.put(error) if begun.done() else begun.set_exception(error)

        # On another thread, so that items go on while the reader is busy. The source is read on
        # this one, to which a database cursor may be tied.
        with ExitStack() as stack:
            stack.enter_context(run_beside(serve())).add_done_callback(lost)
            self._on_loop = partial(call_in, begun.result())
            self._make_room()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._state = "left"
        self._stack.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Done[I, T]:
        while self._more("sync"):
            if done := self._accept(self._ended.get()):
                return done
        raise StopIteration

    def _open(self, state: str, ended: object) -> None:
        if self._state != "new":
            raise UsageError("A batch can be entered once. Call fan_out again.")
        # Between the parent and the items: each starts from the values as they are now.
        self._scope = RequestContext() if self._parent is None else self._parent.child()
        self._state, self._ended = state, ended

    def _begin(self) -> None:
        self._items = self._make_items(self._scope, self._ended.put_nowait)
        if self._room is not None:
            self._items.spawn(self._feed(self._room))

    async def _feed(self, room: asyncio.Semaphore) -> None:
        """In a task of its own, so that a slow source does not hold back what has ended."""
        taken = 0
        try:
            await room.acquire()
            async for item in self._source:
                self._items.start(item)
                taken += 1
                await room.acquire()
        except BaseException as error:
            self._ended.put_nowait(_Dry(taken, error))
        else:
            self._ended.put_nowait(_Dry(taken))

    def _make_room(self) -> None:
        if self._room is not None:
            while self._freed < self._read:
                self._freed += 1
                self._on_loop(self._room.release)
            return
        while self._dry is None and self._taken - self._read < self._concurrency:
            try:
                item = next(self._source)
            except StopIteration:
                self._dry = _Dry(self._taken)
            except KeyboardInterrupt:  # A scheduler's time limit is an Exception as well.
                raise
            except Exception as error:
                self._dry = _Dry(self._taken, error)
            else:
                self._taken += 1
                self._on_loop(self._items.start, item)

    def _more(self, state: str) -> bool:
        """Start what there is room for, and say whether anything is left to read."""
        if self._state != state:
            raise UsageError(
                "A batch is read inside its block: `async for` inside `async with fan_out(...) as "
                "batch`, or `for` inside `with`."
            )
        self._scope.require_open()
        self._make_room()
        if self._dry is None or self._read < self._dry.total:
            return True
        if self._dry.error is not None:  # Only now, so that no finished item is lost to it.
            raise self._dry.error
        return False

    def _accept(self, ended: Done[I, T] | _Dry | BaseException) -> Done[I, T] | None:
        if isinstance(ended, _Dry):
            self._dry = ended
            return None
        self._read += 1
        if isinstance(ended, BaseException):
            raise ended
        return ended
