"""Threads that keep nothing of the request that started them."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class ContextExecutor(ThreadPoolExecutor):
    """A thread pool that runs each job in its submitter's context, and leaves the thread clean."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedule `fn` in the context that is current now."""
        job = copy_context().run
        # Without the GIL a new thread inherits its starter's context, and would keep it for good.
        return Context().run(super().submit, job, fn, *args, **kwargs)  # type: ignore[arg-type]
