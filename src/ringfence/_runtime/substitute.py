"""The one variable that goes even into work that starts in no request."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, TypeAlias

# From an agent and the model that it chose (a `Model`, a name or None) to the one to use.
Substitute: TypeAlias = Callable[[Any, Any], Any]
substitute: ContextVar[Substitute | None] = ContextVar("ringfence.substitute", default=None)


def empty_context() -> Context:
    """A `Context` for the user's work that has nothing of this one, but for its substitute."""
    context = Context()
    if (swap := substitute.get()) is not None:
        context.run(substitute.set, swap)
    return context


def run_context() -> Context:
    """`empty_context` for one run, which stays in its caller's trace. A worker must not."""
    context = empty_context()
    otel: Any = sys.modules.get("opentelemetry.context")  # If not loaded, there is no trace.
    if hasattr(otel, "attach"):
        context.run(otel.attach, otel.get_current())
    return context
