"""The event loop that a thread keeps between its sync calls, so that connections are reused."""

from __future__ import annotations

import asyncio
import sys
import threading
import weakref
from _thread import start_new_thread
from collections.abc import AsyncGenerator, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from contextvars import Context, ContextVar, copy_context
from os import getpid
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_thread = threading.local()
# So that no run has an empty Context. What is set up in an empty one is no run's, and stays.
_in_run: ContextVar[bool] = ContextVar("ringfence.in_run")


@contextmanager
def borrowed_loop() -> Iterator[KeptLoop]:
    """This thread's loop. While it is out, a nested call gets another."""
    kept: KeptLoop | None = vars(_thread).pop("loop", None)
    if kept is None or kept.pid != getpid():
        kept = Context().run(KeptLoop)
    try:
        yield kept
    finally:
        # Under gevent the local is a greenlet's, and ends where no loop can be run to close it.
        if kept.clean and type(_thread).__module__ == "_thread":
            _thread.loop = kept
        else:
            kept.close()


def forget_loop() -> None:
    """Run in each forked child, before anything there can use its parent's connections."""
    vars(_thread).clear()


class KeptLoop:
    """A loop that ends each run as `asyncio.run` would, but keeps its connections.

    It closes when it is collected, which is when its thread ends.
    """

    def __init__(self) -> None:
        self.pid = getpid()
        self.loop = loop = asyncio.new_event_loop()
        # A factory keeps the runner from replacing this thread's event loop setting.
        self._runner = asyncio.Runner(loop_factory=lambda: loop)
        self._runner.get_loop()
        self._settings = loop.get_debug(), loop.get_task_factory(), loop.get_exception_handler()
        self.close = weakref.finalize(self, _close, loop, self.pid)
        self.clean = True

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine in a copy of the current `Context`, and clear away what it leaves."""
        generators: weakref.WeakSet[AsyncGenerator[Any, Any]] = weakref.WeakSet()
        self.loop.set_default_executor(threads := _Threads(thread_name_prefix="asyncio"))
        context = copy_context()
        context.run(_in_run.set, True)
        self.clean = False
        try:
            return self._runner.run(_main(work, generators), context=context)
        except KeyboardInterrupt:
            self.loop.stop()  # The run's own order to stop may be queued, and would end the next.
            self.loop.run_forever()
            raise
        finally:
            self.loop.run_until_complete(self._sweep(generators, threads))
            work.close()  # In case it never began.

    async def _sweep(
        self, generators: weakref.WeakSet[AsyncGenerator[Any, Any]], threads: _Threads
    ) -> None:
        loop: Any = self.loop
        await _cancel_others()
        if endings := [generator.aclose() for generator in generators]:
            _report(await asyncio.gather(*endings, return_exceptions=True))
        if threads.used:
            with ThreadPoolExecutor(1) as helper:  # They may need the loop in order to end.
                await loop.run_in_executor(helper, threads.shutdown)
        await _cancel_others()
        # asyncio has no public list of either. Another kind of loop keeps them.
        for timer in getattr(loop, "_scheduled", ()):
            if len(timer._context):
                timer.cancel()
                timer._context = Context()  # Even a cancelled timer keeps its request.
        for number in list(getattr(loop, "_signal_handlers", ())):
            loop.remove_signal_handler(number)
        settings = loop.get_debug(), loop.get_task_factory(), loop.get_exception_handler()
        self.clean = settings == self._settings and len(asyncio.all_tasks()) == 1


class _Threads(ThreadPoolExecutor):
    """One run's default executor. Its threads keep whatever a job sets, so they end with it."""

    used = False

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.used = True
        return super().submit(*args, **kwargs)


async def _main(
    work: Coroutine[Any, Any, T], generators: weakref.WeakSet[AsyncGenerator[Any, Any]]
) -> T:
    register: Any = sys.get_asyncgen_hooks().firstiter

    def note(generator: AsyncGenerator[Any, Any]) -> None:
        register(generator)
        if len(copy_context()):
            generators.add(generator)

    sys.set_asyncgen_hooks(firstiter=note)  # The loop puts the old ones back when it stops.
    for _ in range(2):  # The loop stood still: let it hear of connections that were closed.
        await asyncio.sleep(0)
    return await work


async def _cancel_others() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        _report(await asyncio.gather(*others, return_exceptions=True))


def _report(outcomes: list[Any]) -> None:
    for error in outcomes:
        if isinstance(error, Exception):
            message = "Something that a sync run left behind failed as it was ended"
            loop = asyncio.get_running_loop()
            loop.call_exception_handler({"message": message, "exception": error})


def _close(loop: Any, pid: int) -> None:
    if pid != getpid():
        # A real close would take the parent's sockets out of the selector that the two share.
        loop._closed = True
    elif not loop.is_running():  # At exit, a daemon thread may still be using it.
        # On a bare thread of its own: what asyncio sets up on a dying one is never freed.
        ended: SimpleQueue[None] = SimpleQueue()
        try:
            start_new_thread(_shut_down, (loop, ended))
        except RuntimeError:  # Python is exiting, or has no thread left.
            _shut_down(loop, ended)
        ended.get()


def _shut_down(loop: asyncio.AbstractEventLoop, ended: SimpleQueue[None]) -> None:
    try:
        with closing(loop):
            if asyncio._get_running_loop() is None:  # Under gevent this is only a greenlet.
                loop.run_until_complete(loop.shutdown_asyncgens())
    finally:
        ended.put(None)
