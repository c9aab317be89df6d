"""Fitting an app, and the copy of it that a spawned worker process builds from a pickle."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from celery import Celery

from ringfence.context import PromptCache
from ringfence.errors import UsageError
from ringfence.integrations.celery.header import stamped
from ringfence.integrations.celery.tasks import INSTALLED, fence
from ringfence.integrations.restoring import MakeContext, Restorer


def install(
    app: Celery, *, prompt_cache: PromptCache | None = None, context: MakeContext | None = None
) -> None:
    """Make each task of `app` run in a request of its own, and see nothing of the task before.

    A task sent inside a request gets one restored from it; any other gets an empty one. Call this
    before you define tasks, in senders and workers alike. Whoever can write to the broker can name
    any owner.

    Args:
        app: The Celery application.
        prompt_cache: A cache for the tasks of one process to share. By default each has its own.
        context: Makes the request from the snapshot, with what cannot travel. It may be async.
    """
    target: Any = app
    if target.finalized:
        raise UsageError(
            "This app's tasks are already made. Call install(app) right after Celery()."
        )
    installed = _Installed(Restorer(context, prompt_cache))
    installed(target)
    # A rebuilt app loses its patched attributes, but Celery calls each of its fixups with it.
    target.fixups = [*(f for f in target.fixups if not isinstance(f, _Installed)), installed]


class _Installed:
    """The options of `install`.

    They may not pickle, so a spawned process takes them from the app that its own import of the
    application makes. `homes` are the globals that hold that app.
    """

    def __init__(self, restorer: Restorer | None, homes: tuple[tuple[str, str], ...] = ()) -> None:
        self.found = restorer
        self._homes = homes
        self._app: object = None

    def __call__(self, app: Any) -> None:
        self._app = app
        if not hasattr(app, INSTALLED):
            _patch(app)
        setattr(app, INSTALLED, self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.found == Restorer():
            return _Installed, (self.found,)
        return _Installed, (None, self._homes or tuple(globals_holding(self._app)))

    def restorer(self) -> Restorer:
        # Not while unpickling: Django must be set up before a module of tasks is imported.
        homes = iter(self._homes)
        while self.found is None and (home := next(homes, None)):
            twin = getattr(import_module(home[0]), home[1], None)
            self.found = getattr(twin, INSTALLED, self).found
        if self.found is None:
            raise UsageError(
                "This worker process cannot find the options of install(), so the task was not "
                "run. Keep the app in a module's global, and call install as that is imported."
            )
        return self.found


def _patch(app: Any) -> None:
    send_task, tasks = app.send_task, vars(app)["_tasks"]

    class Registry(type(tasks)):  # type: ignore[misc]
        """Every task passes here, however it is defined and whatever its base."""

        def __setitem__(self, name: str, task: Any) -> None:
            fence(task.__class__)
            super().__setitem__(name, task)

    def send(*args: Any, **options: Any) -> Any:
        return send_task(*args, **stamped(app, options))

    for task in tasks.values():
        fence(task.__class__)
    # Not signals: Celery swallows their errors, and the task would go out as nobody's.
    vars(app).update(_tasks=Registry(tasks), send_task=send)


def globals_holding(app: object) -> Iterator[tuple[str, str]]:
    for module, loaded in sys.modules.copy().items():
        if module.partition(".")[0] != "celery":
            names = getattr(loaded, "__dict__", {}).copy()
            yield from ((module, name) for name, value in names.items() if value is app)
