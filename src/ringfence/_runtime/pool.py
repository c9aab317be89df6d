"""Threads at which owners take turns."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextvars import Context, copy_context
from functools import partial
from os import getpid
from queue import Empty, SimpleQueue
from threading import Condition, RLock, Thread, get_ident
from typing import Any, ParamSpec, Protocol, TypeVar

from ringfence._runtime.fair import FairQueue
from ringfence._runtime.forks import PerProcess
from ringfence.errors import LimitError

P = ParamSpec("P")
T = TypeVar("T")


class Job(Hashable, Protocol):
    """What a pool runs, for a caller to whom a `Future` costs too much."""

    @property
    def owner(self) -> Hashable: ...

    def run(self) -> Callable[[], object]:
        """Do the work, and return the step that makes its outcome known. Neither may raise."""

    def fail(self, error: BaseException) -> None:
        """Called in place of `run`, if no thread can be started."""


class FairPool:
    """A thread pool with a queue for each owner. A forked child gets threads of its own.

    Args:
        max_threads: The most jobs at once. One owner alone can have them all.
        name: The threads' name.
        reserve: Threads beyond those, since a blocked one cannot be taken back. They go only to
            owners who have less than half as many jobs running.
        idle: Seconds after which a thread with nothing to do ends.
    """

    def __init__(self, max_threads: int, name: str, *, reserve: int = 8, idle: float = 10) -> None:
        self._crews = PerProcess(partial(_Crew, max_threads, name, reserve, idle))

    def submit(
        self, owner: Hashable, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Run `fn` in a copy of the current `Context`. Cancelling the future unqueues it."""
        job = _Job(owner, partial(copy_context().run, partial(fn, *args, **kwargs)))
        if not (crew := self._crews.get()).add(job):
            # For a cancelled job, `run` only tells `concurrent.futures.wait`.
            job.add_done_callback(lambda _: job.cancelled() and crew.withdraw(job) and job.run())
        return job

    def start(self, job: Job) -> None:
        self._crews.get().add(job)

    def withdraw(self, job: Job) -> bool:
        """Take a job out of the queue. False if it has a thread already."""
        return self._crews.get().withdraw(job)

    def shutdown(self, wait: bool = True) -> None:
        """Finish what was submitted, and keep no idle thread from here on."""
        self._crews.get().shutdown(wait)


class _Job(Future[Any]):
    def __init__(self, owner: Hashable, call: Callable[[], object]) -> None:
        super().__init__()
        self.owner = owner
        self.call: Any = call

    def run(self) -> Callable[[], object]:
        """Do the work, and return the step that makes its outcome known."""
        call, self.call = self.call, None
        if not self.set_running_or_notify_cancel():
            return int
        try:
            return partial(self.set_result, call())
        except BaseException as error:
            return partial(self.set_exception, error)

    def fail(self, error: BaseException) -> None:
        if self.set_running_or_notify_cancel():
            self.set_exception(error)


class _Crew:
    """A pool's threads in one process."""

    def __init__(self, max_threads: int, name: str, reserve: int, idle: float) -> None:
        self._max, self._name, self._reserve, self._patience = max_threads, name, reserve, idle
        self._share = min(max(reserve // 2, 1), max_threads)
        self._pid = getpid()
        self._lock = RLock()  # The garbage collector may cancel a job under it.
        self._emptied = Condition(self._lock)
        self._queue: FairQueue[Job] = FairQueue()
        self._running: dict[Hashable, int] = {}
        self._busy = 0
        self._idle: list[SimpleQueue[Job | None]] = []
        self._threads: set[int | None] = set()

    def add(self, job: Job) -> bool:
        """True if nothing is left waiting."""
        with self._lock:
            if self._busy < self._max and not self._queue:
                self._hand_over(job)
                return True
            self._queue.push(job.owner, job)
            self._dispatch()
            return not self._queue

    def withdraw(self, job: Job) -> bool:
        with self._lock:
            return self._queue.remove(job.owner, job)

    def shutdown(self, wait: bool = True) -> None:
        if self._pid != getpid():  # An exit handler that came through a fork.
            return
        with self._lock:
            self._patience = 0
            while self._idle:
                self._idle.pop().put(None)
            if wait and get_ident() not in self._threads:
                self._emptied.wait_for(lambda: not self._threads)

    def _may_go(self, owner: Hashable) -> bool:
        return self._busy < self._max or self._running.get(owner, 0) < self._share

    def _dispatch(self) -> None:
        """Start what may start."""
        while self._busy < self._max + self._reserve and (turn := self._queue.pop(self._may_go)):
            self._hand_over(turn[1])

    def _hand_over(self, job: Job) -> None:
        try:
            # The last to fall idle goes first, so that spare threads time out.
            (self._idle.pop() if self._idle else self._hire()).put(job)
        except RuntimeError:
            job.fail(LimitError("No thread can be started. Run less at once."))
        else:
            self._busy += 1
            self._running[job.owner] = self._running.get(job.owner, 0) + 1

    def _hire(self) -> SimpleQueue[Job | None]:
        inbox: SimpleQueue[Job | None] = SimpleQueue()
        thread = Thread(target=self._serve, args=[inbox], name=self._name, daemon=True)
        # Without the GIL a new thread inherits its starter's context, and would keep it for good.
        Context().run(thread.start)
        if not self._threads:
            atexit.register(self.shutdown)  # Exit waits for work, but not for idle threads.
        self._threads.add(thread.ident)
        return inbox

    def _serve(self, inbox: SimpleQueue[Job | None]) -> None:
        while self._serve_one(inbox):
            pass
        with self._lock:
            self._threads.discard(get_ident())
            if not self._threads:
                atexit.unregister(self.shutdown)
                self._emptied.notify_all()

    def _serve_one(self, inbox: SimpleQueue[Job | None]) -> bool:
        try:
            job = inbox.get(timeout=self._patience)
        except Empty:
            with self._lock:
                if inbox not in self._idle:  # It was given a job just now.
                    return True
                self._idle.remove(inbox)
            return False
        if job is None:
            return False
        settle = job.run()
        # Idle before the caller hears, or its next job would start another thread.
        with self._lock:
            self._busy -= 1
            self._running[job.owner] -= 1
            if not self._running[job.owner]:
                del self._running[job.owner]
            self._idle.append(inbox)
            self._dispatch()
        Context().run(settle)
        return True
