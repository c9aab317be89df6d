"""The threads behind `store.call`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")
_in_call = ContextVar("ringfence.in_store_call", default=False)


class Calls:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(16, "ringfence-store")

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def run(self, fn: Callable[..., T], args: Any, kwargs: Any) -> T:
        # A call within a call, as when `fn` runs an agent, must not queue behind its own caller.
        threads = None if _in_call.get() else self._threads
        context = copy_context()
        context.run(_in_call.set, True)
        work = partial(context.run, fn, *args, **kwargs)
        # Submitted from an empty Context, so that a new thread cannot inherit this request.
        submit = partial(asyncio.get_running_loop().run_in_executor, threads, work)
        future = Context().run(submit)
        cancelled = None
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled:
            raise cancelled from future.exception()
        return future.result()
