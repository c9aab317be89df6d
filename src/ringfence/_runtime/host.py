"""The one host for an event loop in the background."""

from __future__ import annotations

import asyncio
import atexit
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from os import getpid
from threading import RLock, Thread, current_thread
from typing import Any, TypeVar

from ringfence._runtime.forks import PerProcess
from ringfence._runtime.loops import call_in
from ringfence.errors import LimitError, UsageError

T = TypeVar("T")


class LoopHost:
    """An event loop on a daemon thread, which starts with the first job, in each process.

    Args:
        name: The thread's name.
        wind_down: The loop's last job. With one, the host is also closed when the program exits.
        linger: The thread ends after this many seconds with no job, and the next job starts
            another. With `None` it stays until `close`.
        grace: Seconds that closing waits for the loop's tasks, before it cancels them.
    """

    def __init__(
        self,
        name: str,
        *,
        wind_down: Callable[[], Awaitable[object]] | None = None,
        linger: float | None = None,
        grace: float = 0,
    ) -> None:
        self._name, self._wind_down, self._linger, self._grace = name, wind_down, linger, grace
        self._locks = PerProcess(RLock)
        self._shift: _Shift | None = None
        self.closed = False

    @property
    def inherited(self) -> bool:
        """Whether its loop was started before a fork, and so belongs to another process."""
        return (shift := self._shift) is not None and shift.pid != getpid()

    def submit(self, job: Callable[..., Coroutine[Any, Any, T]], /, *args: object) -> Future[T]:
        """Run `job(*args)` as a task, in a copy of the current `Context`, from any thread.

        Cancelling the future cancels the task.
        """
        # Under the lock, so that no job is queued behind the order to stop, never to finish.
        with self._locks.get():
            if self.closed:
                raise UsageError(f"{self._name} is closed. Use it inside its `with`.")
            if self._shift is None or self.inherited:
                # In an empty Context, or the loop and its thread would keep this request for good.
                self._shift = Context().run(self._start)
            shift = self._shift
            future = asyncio.run_coroutine_threadsafe(job(*args), shift.loop)
            shift.jobs += 1
        future.add_done_callback(lambda _: Context().run(call_in, shift.loop, self._ended, shift))
        return future

    def close(self, wait: bool = True) -> None:
        """Take no more jobs, wind down, and end the thread. Any thread may call it."""
        with self._locks.get():
            self.closed = True
            if (shift := self._shift) is None or self.inherited:
                return
            Context().run(call_in, shift.loop, shift.stop.set)
        if wait and shift.thread is not current_thread():
            shift.thread.join()

    def _start(self) -> _Shift:
        loop = None
        try:
            # Here, since a failure on the new thread would leave a job that never ends.
            shift = _Shift(loop := asyncio.new_event_loop())
            shift.thread = Thread(target=self._run, args=[shift], name=self._name, daemon=True)
            shift.thread.start()
        except (OSError, RuntimeError) as error:
            if loop is not None:
                loop.close()
            raise LimitError(
                "No thread or file descriptor is left for an event loop. Run less at once."
            ) from error
        if self._wind_down is not None:
            atexit.register(self.close)
        return shift

    def _ended(self, shift: _Shift) -> None:
        with self._locks.get():
            shift.jobs -= 1
        if self._linger is not None:
            if shift.timer is not None:
                shift.timer.cancel()
            shift.timer = shift.loop.call_later(self._linger, self._end_if_idle, shift)

    def _end_if_idle(self, shift: _Shift) -> None:
        with self._locks.get():
            if not shift.jobs and self._shift is shift:
                self._shift = None
                shift.stop.set()

    def _run(self, shift: _Shift) -> None:
        async def main() -> None:
            await shift.stop.wait()
            if self._wind_down is not None:
                atexit.unregister(self.close)
                await self._wind_down()
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=self._grace)

        with asyncio.Runner(loop_factory=lambda: shift.loop) as runner:
            runner.run(main())


class _Shift:
    """One loop and its thread, from their start to their end."""

    thread: Thread

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.pid = getpid()
        self.stop = asyncio.Event()
        self.jobs = 0
        self.timer: asyncio.TimerHandle | None = None
