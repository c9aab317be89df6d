"""Celery tasks that run in the request they were sent from."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from ringfence.context import PromptCache, RequestContext, current_context, detach
from ringfence.errors import NoContextError, UsageError, missing_extra

try:
    from celery import Celery
except ImportError as error:
    raise missing_extra("celery") from error
try:
    from opentelemetry import context as otel_context
    from opentelemetry import propagate
except ImportError:
    TRACED = False
else:
    TRACED = True

__all__ = ["install"]

HEADER = "ringfence"
VERSION = 1
MAX_HEADER_CHARS = 2 << 20


def install(app: Celery, *, prompt_cache: PromptCache | None = None) -> None:
    """Make each task of `app` run in an empty `Context`, and in a request of its own.

    A task sent inside a request gets one restored from it; any other gets an empty one. Call this
    before you define tasks, in senders and workers alike. Whoever can write to the broker can name
    any owner.

    Args:
        app: The Celery application. A task's own `base=` must derive from `app.Task`.
        prompt_cache: A cache for the tasks of one process to share. By default each has its own.
    """
    if app.finalized:  # type: ignore[attr-defined]
        raise UsageError(
            "This app's tasks are already made. Call install(app) right after Celery()."
        )
    base: Any = app.Task
    send_task = app.send_task

    def stamped(options: dict[str, Any]) -> dict[str, Any]:
        headers = options.get("headers") or {}
        # Each attempt starts from the same request. Any other task may have been handed the
        # headers of its sender, which can be another owner's.
        if options.get("retries") and HEADER in headers:
            return options
        return {**options, "headers": {**headers, HEADER: _outgoing(app)}}

    class RequestTask(base):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            message, body = self.request, super().__call__
            if message.called_directly or getattr(message, "ringfence_running", False):
                if _ambient() is not None:
                    return body(*args, **kwargs)  # A plain call, in the same request.
                return _run(_outgoing(app), prompt_cache, body, args, kwargs)
            message.headers = {HEADER: None, **(message.headers or {})}
            message.ringfence_running = True
            try:
                return _run(message.headers[HEADER], prompt_cache, body, args, kwargs)
            finally:
                message.ringfence_running = False

        def apply(self, *args: Any, **options: Any) -> Any:
            return super().apply(*args, **stamped(options))

    def send(*args: Any, **options: Any) -> Any:
        return send_task(*args, **stamped(options))

    # Not signals: Celery swallows their errors, and the task would go out as nobody's.
    vars(app).update(Task=RequestTask, send_task=send)


def _ambient() -> RequestContext | None:
    with suppress(NoContextError):
        return current_context()
    return None


def _outgoing(app: Celery) -> str | None:
    """The header for a task that is sent from here."""
    ctx, task = _ambient(), app.current_worker_task
    if ctx is None and task and not getattr(task.request, "ringfence_running", False):
        # The worker sends a chain's next link, and callbacks, after the task's request has ended.
        return (task.request.headers or {}).get(HEADER)
    trace: dict[str, str] = {}
    if TRACED:
        propagate.inject(trace)
    # As text, since brokers differ in which types a header may hold.
    return json.dumps({"version": VERSION, "request": ctx and ctx.snapshot(), "trace": trace})


@detach
def _run(header: object, cache: PromptCache | None, body: Any, args: Any, kwargs: Any) -> Any:
    snapshot, trace = (None, {}) if header is None else _parsed(header)
    if TRACED and trace:
        otel_context.attach(propagate.extract(trace))  # It ends with this Context.
    if snapshot is None:
        ctx = RequestContext(prompt_cache=cache)
    else:
        ctx = RequestContext.restore(snapshot, prompt_cache=cache)
    with ctx:
        return body(*args, **kwargs)


def _parsed(header: object) -> tuple[Any, dict[str, str]]:
    if isinstance(header, str) and len(header) <= MAX_HEADER_CHARS:
        with suppress(ValueError, RecursionError):
            match json.loads(header):
                case {"version": version, "request": snapshot, "trace": dict(trace)}:
                    if version == VERSION and all(isinstance(v, str) for v in trace.values()):
                        return snapshot, trace
    raise UsageError(
        f"The task's {HEADER} header is damaged, or is from a newer release, so the task was not "
        "run. Upgrade ringfence on the workers, and send it again."
    )
