"""The manager's own event loop. The SDK's client hangs if it is used from a second one."""

from __future__ import annotations

import asyncio
import atexit
import os
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from threading import Lock, Thread
from typing import Any, TypeVar

from ringfence.errors import UsageError

T = TypeVar("T")


class Background:
    """A loop on a thread, which starts with the first job. `wind_down` is its last job."""

    def __init__(self, wind_down: Callable[[], Awaitable[None]]) -> None:
        self._wind_down = wind_down
        self._lock = Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: Thread | None = None
        self._stop = asyncio.Event()
        self._pid = 0
        self.closed = False

    def require_usable(self) -> None:
        if self.closed:
            raise UsageError(
                "This McpManager is closed. Use it inside its `with`, or make another."
            )
        if self._pid and self._pid != os.getpid():
            raise UsageError("This McpManager was started before a fork. Make one in each process.")

    def submit(self, job: Callable[..., Coroutine[Any, Any, T]], *args: object) -> Future[T]:
        # Under the lock, so that no job is queued behind the order to stop, never to finish.
        with self._lock:
            self.require_usable()
            if self._loop is None:
                # In empty Contexts, or the loop and its thread would keep this request for good.
                self._loop, self._pid = Context().run(asyncio.new_event_loop), os.getpid()
                self._thread = Thread(
                    target=self._run, args=[self._loop], name="ringfence-mcp", daemon=True
                )
                Context().run(self._thread.start)
                atexit.register(self.close)
            return asyncio.run_coroutine_threadsafe(job(*args), self._loop)

    def close(self) -> None:
        with self._lock:
            was_closed, self.closed = self.closed, True
            if self._loop is None or self._thread is None or self._pid != os.getpid():
                return
            if not was_closed:
                atexit.unregister(self.close)
                self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        async def main() -> None:
            await self._stop.wait()
            await self._wind_down()
            # Jobs end with an error of their own. Cancelling one would cancel its caller too.
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=15)

        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(main())
