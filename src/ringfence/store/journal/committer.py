"""Group commit: callers queue by owner, and each transaction takes as many as are waiting."""

from __future__ import annotations

import asyncio
import copy
import threading
from contextvars import Context
from time import monotonic, sleep

from ringfence._runtime.fair import FairQueue
from ringfence._runtime.loops import call_in
from ringfence.store.heads import Change
from ringfence.store.journal.backend import Backend, Batch, Job
from ringfence.store.journal.heartbeat import Heartbeat
from ringfence.store.waits import impatient, may_pass

IDLE_SECONDS = 0.25
CLOSE_SECONDS = 1.0


class Committer:
    """One owner's jobs are in one batch at a time, so they commit in the order of their asking."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.heartbeat = Heartbeat(backend)
        lock = threading.Lock()
        self._work, self._quiet = threading.Condition(lock), threading.Condition(lock)
        self._inline = threading.RLock()
        self._queue = FairQueue[Job]()
        self._busy: set[str] = set()
        self._threads = self._idle = 0
        self._finishing = self._closing = False

    def submit(self, job: Job) -> None:
        if not self._backend.threads:
            with self._inline:  # The heartbeat must hear of commits in their order.
                self._commit([job])
            return
        with self._work:
            if job.owner not in self._busy:
                self._call_thread()
            self._queue.push(job.owner, job)

    def _call_thread(self) -> None:
        if self._idle:
            self._work.notify()
        elif self._threads < self._backend.threads:
            thread = threading.Thread(target=self._run, name="ringfence-commit", daemon=True)
            try:
                Context().run(thread.start)
                self._threads += 1
            except RuntimeError:
                if not self._threads:  # Otherwise those that there are will do.
                    raise

    def abandon(self, job: Job) -> None:
        """Its caller has gone. Withdraw it if it has not begun, unless it frees a lease."""
        with self._work:
            if not any(change.release or change.delete for change in job.changes):
                self._queue.remove(job.owner, job)
        for change in job.changes:
            if change.lease and (change.take or change.force):
                # It may have landed, or be about to. This follows it, and is refused if it did not.
                change.lease.drop()
                self.submit(Job([Change(key=change.key, lease=change.lease, release=True)], []))

    def finish(self) -> None:
        """Give what is queued a moment to land. After that, no wait goes on."""
        with self._quiet:
            self._finishing = True
            self._quiet.wait_for(lambda: not (self._queue or self._busy), CLOSE_SECONDS)
            self._closing = self.heartbeat.closing = True
            self._work.notify_all()

    def _run(self) -> None:
        impatient.set(lambda _: self._closing)
        while self._turn():
            pass

    def _turn(self) -> bool:
        with self._work:
            if not (jobs := self._take()) and not self._closing:
                self._idle += 1
                self._work.wait(IDLE_SECONDS)
                self._idle -= 1
                jobs = self._take()
            if not jobs:
                self._threads -= 1
                return False
            owners = {job.owner for job in jobs}
            self._busy |= owners
            if self._queue:
                self._call_thread()
        try:
            self._commit(jobs)
        finally:
            with self._work:
                self._busy -= owners
                if self._finishing:
                    self._quiet.notify_all()
        _answer(jobs)
        return True

    def _take(self) -> list[Job]:
        jobs: list[Job] = []
        while len(jobs) < self._backend.batch_size and (
            turn := self._queue.pop(lambda owner: owner not in self._busy)
        ):
            jobs.append(turn[1])
        return jobs

    def _commit(self, jobs: list[Job]) -> None:
        batch, asked = Batch(jobs), min(job.asked for job in jobs)
        while True:
            sent = monotonic()
            try:
                self._backend.commit(batch)
                break
            except Exception as error:
                if len(jobs) > 1 and not (may_pass(error) or batch.tries):
                    for job in jobs:  # Nothing landed, and the fault may be one job's own.
                        self._commit([job])
                    return
                if self._closing or monotonic() - asked >= self._backend.patience(error):
                    for job in jobs:
                        job.error = copy.copy(error) if len(jobs) > 1 else error
                    break
            sleep(min(0.01 * 2**batch.tries, 0.25))
            batch.tries += 1
        for job in jobs:
            try:
                self._settle(job, sent)
            except RuntimeError as error:  # No thread for the heartbeat, so the lease will lapse.
                job.error = error

    def _settle(self, job: Job, sent: float) -> None:
        """Tell the heartbeat what the job did to each lease."""
        for change in job.changes:
            lease = change.lease
            if lease:
                if (change.release or change.delete) and not job.error:
                    lease.drop()
                lease.leaving = False
            if job.error is None:
                row = job.rows[change.key]
                if lease and row:
                    lease.number = row.number
                self.heartbeat.note(change.key, row.token if row else 0, lease, sent)


def _answer(jobs: list[Job]) -> None:
    """Wake the callers, with one hop to each event loop."""
    loops: dict[asyncio.AbstractEventLoop, list[Job]] = {}
    for job in jobs:
        if isinstance(job.waiter, asyncio.Future):
            loops.setdefault(job.waiter.get_loop(), []).append(job)
        elif job.waiter:
            _wake([job])
    for loop, waiting in loops.items():
        call_in(loop, _wake, waiting)


def _wake(jobs: list[Job]) -> None:
    for job in jobs:
        if not job.waiter.done():
            job.waiter.set_result(job.error)
