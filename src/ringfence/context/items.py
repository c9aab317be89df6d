"""Running a batch's items on an event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import copy_context
from dataclasses import dataclass
from inspect import isawaitable, iscoroutine, iscoroutinefunction
from typing import Any, Generic, TypeVar

from ringfence._runtime.pool import FairPool
from ringfence.context import inner
from ringfence.context.amounts import Budget, Usage
from ringfence.context.request import RequestContext

I_co = TypeVar("I_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Done(Generic[I_co, T_co]):
    """How one item of a batch ended.

    Attributes:
        item: The item.
        value: What `work` returned, or `None` if it raised.
        error: What `work` raised, or `None`.
        usage: What the item spent, even if it failed.
    """

    item: I_co
    value: T_co | None
    error: BaseException | None
    usage: Usage


class Items:
    """The items under way. Each hands `report` its `Done`, or what must stop the whole batch."""

    def __init__(
        self,
        work: Callable[..., Any],
        budget: Budget | None,
        threads: int,
        scope: RequestContext,
        report: Callable[[Done[Any, Any] | BaseException], None],
    ) -> None:
        self._work, self._budget, self._scope, self._report = work, budget, scope, report
        self._call = work if iscoroutinefunction(work) else self._on_thread
        self._pool = FairPool(threads, "ringfence-batch", reserve=0)
        self._context = copy_context()  # So that nothing the reader sets later reaches an item.
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, item: object) -> None:
        self.spawn(self._one(item))

    def spawn(self, job: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(job, context=self._context.copy())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def stop(self) -> None:
        """Cancel what is running, and wait until it has ended."""
        try:
            for task in self._tasks:
                task.cancel()
            if self._tasks:
                await asyncio.wait(self._tasks)
        finally:
            self._pool.shutdown(wait=False)
            await self._scope.aclose()

    async def _one(self, item: object) -> None:
        ctx = value = None
        try:
            ctx = inner.prepare_run(self._scope, self._budget)
            inner.begin_run(ctx)
            try:
                value = await self._call(ctx, item)
            finally:
                await inner.end_run(ctx)
        except BaseException as error:
            own = isinstance(error, Exception | asyncio.CancelledError)
            if ctx is None or not own or isinstance(error, KeyboardInterrupt):
                self._report(error)
            else:
                self._report(Done(item, None, error, ctx.usage))
        else:
            self._report(Done(item, value, None, ctx.usage))

    async def _on_thread(self, ctx: RequestContext, item: object) -> Any:
        def call() -> tuple[Any, BaseException | None]:
            value = None
            try:
                try:
                    value = self._work(ctx, item)
                finally:
                    # Here, since what it opened may be tied to a thread.
                    if not isawaitable(value):
                        ctx.close()
            except BaseException as error:  # Returned, since a future cannot carry every kind.
                return None, error
            return value, None

        job = asyncio.wrap_future(self._pool.submit(None, call))
        try:
            value, error = await asyncio.shield(job)
        except asyncio.CancelledError:
            try:
                await ctx.aclose()  # A thread cannot be stopped, but the runs on it can.
            finally:
                if iscoroutine(late := (await job)[0]):
                    late.close()
            raise
        if error is not None:
            raise error
        return await value if isawaitable(value) else value
