"""What the layers above may do to a context that a user may not. It is not public.

No other package touches a context's private attributes: what one needs is named here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ringfence.context.budget import Meter
from ringfence.context.request import RequestContext
from ringfence.context.variables import RequestVar


def meter(ctx: RequestContext) -> Meter:
    """The context's account, where limits are checked and taken."""
    return ctx._meter


def root(ctx: RequestContext) -> RequestContext:
    """The request that a child belongs to."""
    return ctx._root or ctx


def prepare_run(caller: RequestContext) -> RequestContext:
    """A run's context, with the caller's values as they are now. `adopt` it when the run starts."""
    child = caller._offspring(None)
    child._meter.run_counts = {}
    return child


def adopt(caller: RequestContext, child: RequestContext) -> None:
    """From now on the child closes with its caller."""
    caller._adopt(child)


def closing(ctx: RequestContext) -> bool:
    """Whether the context has begun to close."""
    return ctx._closing


def on_cancel(ctx: RequestContext, cancel: Callable[[], object] | None) -> None:
    """Set what stops the context's run. It is called first on closing, from any thread."""
    ctx._on_cancel = cancel


def last_value(ctx: RequestContext, var: RequestVar[Any]) -> Any:
    """What was last set in the context, or `None`. It works after closing, and sees no override."""
    return ctx._values.get(var._key)
