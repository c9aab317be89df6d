"""The message header in which a request, and the sender's trace, travel."""

from __future__ import annotations

import json
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from ringfence.context import RequestContext, current_context
from ringfence.errors import UsageError

try:
    from opentelemetry import context as otel_context
    from opentelemetry import propagate, trace
except ImportError:
    TRACED = False
else:
    TRACED = True

HEADER = "ringfence"
VERSION = 1
MAX_HEADER_CHARS = 2 << 20
# The header for a task that was asked for earlier, and is sent only now.
pinned: ContextVar[str | None] = ContextVar("ringfence.celery.pinned")
# The owner, the `Model` that `context=` gave this task, and the name that it stands in for.
supplied: ContextVar[tuple[str | None, object, str | None]] = ContextVar(
    "ringfence.celery.supplied", default=(None, None, None)
)


def stamped(app: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a task that is being sent, with the header."""
    headers = options.get("headers") or {}
    # Each attempt starts from the same request. Any other task may have been handed the
    # headers of its sender, which can be another owner's.
    if options.get("retries") and HEADER in headers:
        return options
    return {**options, "headers": {**headers, HEADER: outgoing(app)}}


def outgoing(app: Any) -> str | None:
    """The header for a task that is sent from here."""
    with suppress(LookupError):
        return pinned.get()
    ctx, task = current_context(required=False), app.current_worker_task
    if ctx is None and task and not getattr(task.request, "ringfence_running", False):
        # The worker sends a chain's next link, and callbacks, after the task's request has ended.
        header: str | None = (task.request.headers or {}).get(HEADER)
        return header
    carrier: dict[str, str] = {}
    if TRACED:
        propagate.inject(carrier)
    # As text, since brokers differ in which types a header may hold.
    return json.dumps({"version": VERSION, "request": ctx and _snapshot(ctx), "trace": carrier})


def _snapshot(ctx: RequestContext) -> dict[str, Any]:
    owner, model, name = supplied.get()
    if model is None or ctx.model is not model or ctx.owner != owner:
        return ctx.snapshot()
    with ctx.child(model=name) as child:  # The next worker's `context=` supplies it again.
        return child.snapshot()


def receive(header: object) -> Any:
    """The snapshot in a header, or `None`. It joins the trace until the current `Context` ends."""
    snapshot, carrier = (None, {}) if header is None else _parsed(header)
    if TRACED and carrier:
        sent = propagate.extract(carrier)
        ours, theirs = (trace.get_current_span(c).get_span_context() for c in (None, sent))
        # Celery's own instrumentation may have begun this task's span under the sender's.
        if not ours.is_valid or ours.trace_id != theirs.trace_id:
            otel_context.attach(sent)
    return snapshot


def _parsed(header: object) -> tuple[Any, dict[str, str]]:
    if isinstance(header, str) and len(header) <= MAX_HEADER_CHARS:
        with suppress(ValueError, RecursionError):
            match json.loads(header):
                case {"version": version, "request": snapshot, "trace": dict(carrier)}:
                    if version == VERSION and all(isinstance(v, str) for v in carrier.values()):
                        return snapshot, carrier
    raise UsageError(
        f"The task's {HEADER} header is damaged, or is from a newer release, so the task was not "
        "run. Upgrade ringfence on the workers, and send it again."
    )
