"""A sync tool's trip to a thread and back."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import GeneratorType
from typing import Any

from ringfence._runtime.loops import call_in, wake
from ringfence._runtime.pool import FairPool
from ringfence.context import ContextExecutor, RequestContext, inner

# The pools of which this call's callers hold a thread. Waiting for one could deadlock.
_held: ContextVar[tuple[object, ...]] = ContextVar("ringfence.pools", default=())


class Trip:
    """One call on a thread. It is no `concurrent.futures.Future`, which would double the cost.

    Args:
        after: Called once, when the thread has ended or it is certain that none will start.
    """

    __slots__ = (
        "_after",
        "_call",
        "_context",
        "_ctx",
        "_ended",
        "_error",
        "_pools",
        "_value",
        "owner",
    )

    def __init__(
        self, ctx: RequestContext, call: Callable[[], Any], after: Callable[[], None] | None = None
    ) -> None:
        self._ctx, self._call, self._after = ctx, call, after
        self.owner = ctx.owner or inner.root(ctx)  # Requests with no owner take turns one by one.
        self._error: BaseException | None = None

    async def take(self, pool: FairPool | Executor) -> Any:
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._context = copy_context()
        self._pools = (*(held := _held.get()), pool)
        if pool in held:
            pool = ContextExecutor(1)
        if isinstance(pool, FairPool):
            pool.start(self)
            withdraw: Callable[[], object] = partial(self._withdraw, pool)
        else:
            withdraw = self._submit(pool)
        try:
            await self._ended
        except BaseException:
            withdraw()
            raise
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its traceback holds this object.
        return self._value

    def run(self) -> Callable[[], None]:
        try:
            self._value = self._context.run(self._work)
        except BaseException as error:
            self._error = error
        return self._end

    def fail(self, error: BaseException) -> None:
        self._error = error
        self._end()

    def _work(self) -> Any:
        self._ctx.require_open()
        _held.set(self._pools)
        try:
            value = self._call()
        except StopIteration as error:  # A coroutine cannot raise it.
            raise RuntimeError("The tool raised StopIteration") from error
        return list(value) if type(value) is GeneratorType else value

    def _end(self) -> None:
        if self._after is not None:
            self._after()
        call_in(self._ended.get_loop(), wake, self._ended)

    def _withdraw(self, pool: FairPool) -> None:
        if pool.withdraw(self):
            self._end()

    def _submit(self, executor: Executor) -> Callable[[], object]:
        try:
            # Without the GIL, a new thread of the application's pool would inherit this request.
            job = Context().run(lambda: executor.submit(self.run))
        except Exception as error:
            self.fail(error)
            return bool

        def ended(_: object) -> None:
            error = asyncio.CancelledError() if job.cancelled() else job.exception()
            self._end() if error is None else self.fail(error)

        job.add_done_callback(ended)
        return job.cancel
