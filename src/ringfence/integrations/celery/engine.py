"""Durable runs on Celery's workers."""

from __future__ import annotations

import os
import signal
from concurrent.futures import wait
from contextlib import suppress
from contextvars import Context
from typing import Any

from celery import Celery, bootsteps, signals

from ringfence._runtime.host import LoopHost
from ringfence._runtime.substitute import empty_context
from ringfence.context import RequestContext
from ringfence.errors import NotFoundError, UsageError
from ringfence.integrations.celery.app import globals_holding

TASK = "ringfence.resume"
_SITE = "ringfence_site"
_PATIENCE_SECONDS = 15  # The grace, and what a run that is then stopped may take.
# Tells a worker's child processes that it is stopping. One with no handler for it ignores it.
_LEAVE = getattr(signal, "SIGURG", None)


class CeleryEngine:
    """Has the workers of a Celery app do the work of `DurableRuns`.

    Make the `DurableRuns` as a module is imported, in senders and workers alike. Each run takes
    a place in a worker's pool, as the task `ringfence.resume`, until it ends or waits for a person.
    Workers also send again each run that nobody took, or whose worker died.

    Args:
        app: The Celery application.
    """

    def __init__(self, app: Celery) -> None:
        if not isinstance(app, Celery):
            raise UsageError(f"app is {app!r:.40}. Pass the Celery application.")
        self._app = app

    # The private protocol that `DurableRuns` asks of an engine.

    def _bind(self, runs: Any) -> None:
        if _SITE not in vars(self._app):
            vars(self._app)[_SITE] = _Site(self._app)
        vars(self._app)[_SITE].served.append(runs)

    def _send(self, owner: str, id: str) -> None:
        self._app.tasks[TASK].apply_async((owner, id), retry=False)


class _Site:
    """An app's durable runs. Each process that runs tasks has one loop for them and the sweep."""

    def __init__(self, app: Any) -> None:
        self.served: list[Any] = []
        self._host = LoopHost("ringfence-durable")
        self._main: int | None = None
        self._leaving = False
        site = self

        def resume(owner: str, id: str) -> None:
            site.work(owner, id)

        class DurableRuns(bootsteps.StartStopStep):
            requires = ("celery.worker.components:Pool",)

            def create(self, worker: Any) -> None:
                site.prepare(worker.app)

            def start(self, worker: Any) -> None:
                # A process that forks keeps no thread, so there the children sweep.
                if not _children(worker):
                    site.begin()

            def close(self, worker: Any) -> None:
                site.leave()
                for pid in _children(worker) if _LEAVE else ():
                    with suppress(ProcessLookupError):
                        os.kill(pid, _LEAVE or 0)

        # Acknowledged at once: the lease, not the broker, says when a run needs another worker.
        options = {"acks_late": False, "ignore_result": True, "shared": False}
        app.task(resume, name=TASK, **options)
        app.steps["worker"].add(DurableRuns)
        signals.worker_process_init.connect(self._in_child)

    def prepare(self, app: Any) -> None:
        self._main = os.getpid()
        # A spawned process has only the modules that are named here.
        homes = {module for held in (app, *self.served) for module, _ in globals_holding(held)}
        app.conf.include = tuple({*app.conf.include, *homes} - {"__main__", "__mp_main__"})
        # The solo pool would not get as far as `close` before its task has ended.
        signals.worker_shutting_down.connect(self.leave)

    def begin(self) -> None:
        self._leaving = False
        for runs in self.served:
            Context().run(self._host.submit, runs.__aenter__)

    def leave(self, *_: object, **__: object) -> None:
        """Hand the runs over, without waiting. A signal's handler may call it."""
        self._leaving = True
        for runs in self.served:
            Context().run(self._host.submit, runs.aclose)

    def work(self, owner: str, id: str) -> None:
        job = empty_context().run(self._host.submit, self._resume, owner, id)
        try:
            job.result()
        except SystemExit:  # This process got SIGTERM itself, as under systemd.
            self.leave()
            wait([job], timeout=_PATIENCE_SECONDS)
            raise
        finally:
            job.cancel()  # After a soft time limit.

    async def _resume(self, owner: str, id: str) -> None:
        with RequestContext(owner=owner) as ctx:
            for runs in self.served:
                with suppress(NotFoundError):  # It was erased, or is in another store.
                    if not self._leaving:
                        await runs.resume(ctx, id)

    def _in_child(self, **_: object) -> None:
        forked = self._main not in (None, os.getpid())
        if forked or (self._main is None and os.environ.get("FORKED_BY_MULTIPROCESSING")):
            if _LEAVE:
                signal.signal(_LEAVE, self.leave)
            self.begin()


def _children(worker: Any) -> list[int]:
    with suppress(AttributeError):  # The pool has not started, or has stopped.
        return [pid for pid in worker.pool.info.get("processes", ()) if pid != os.getpid()]
    return []
