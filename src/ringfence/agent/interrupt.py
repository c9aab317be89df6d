"""Stopping a run that has no task of its own."""

from __future__ import annotations

import asyncio
from typing import Literal, Self

from ringfence._runtime.loops import call_in
from ringfence.context import RequestContext, inner
from ringfence.errors import ContextClosedError


class Interrupt:
    """Ends a `with` block early when its context closes or its deadline passes.

    Like `asyncio.timeout`, it cancels the current task and takes the cancellation back at the end
    of the block. A cancellation from anywhere else passes through.
    """

    __slots__ = ("_before", "_cancelled", "_ctx", "_task", "_timer", "reason")

    def __init__(self, ctx: RequestContext) -> None:
        self._ctx = ctx
        self._cancelled = False
        self._timer: asyncio.TimerHandle | None = None
        self.reason: Literal["timeout", "cancelled"] | None = None

    def __enter__(self) -> Self:
        self._task = task = asyncio.current_task()
        self._before = task.cancelling() if task else 0
        inner.on_cancel(self._ctx, self)
        if task and (left := inner.meter(self._ctx).time_left()) is not None:
            self._timer = task.get_loop().call_later(left, self._fire, "timeout")
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        task, self._task = self._task, None
        inner.on_cancel(self._ctx, None)
        if self._timer is not None:
            self._timer.cancel()
        only_ours = self._cancelled and task and task.uncancel() <= self._before
        if only_ours and kind is asyncio.CancelledError:
            return True
        if kind is ContextClosedError and inner.closing(self._ctx):
            if task and task.cancelling() > self._before:
                raise asyncio.CancelledError  # Cleanup put this error in a cancellation's place.
            self.reason = self.reason or "cancelled"
            return True
        return False

    def __call__(self) -> None:
        """End the block. Any thread may call this, but only its own loop may touch the task."""
        if (task := self._task) is not None:
            call_in(task.get_loop(), self._fire, "cancelled")

    def _fire(self, reason: Literal["timeout", "cancelled"]) -> None:
        if self._task is not None and not self._cancelled:
            self._cancelled, self.reason = True, reason
            self._task.cancel()
