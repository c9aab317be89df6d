"""The one variable that goes even into work that starts in no request."""

from __future__ import annotations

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
