"""What the layers above may do to a context that a user may not. It is not public.

No other package touches a context's private attributes: what one needs is named here.
"""

from __future__ import annotations

from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from inspect import iscoroutine
from typing import Any

from ringfence.context import current as _current
from ringfence.context import snapshots
from ringfence.context.amounts import Budget
from ringfence.context.budget import Meter
from ringfence.context.cache import PromptCache
from ringfence.context.request import RequestContext
from ringfence.context.variables import RequestVar, active_document, active_model
from ringfence.errors import UsageError

current: ContextVar[RequestContext | None] = _current.current
# Unlike `current_context`, it also gives one that has closed.
get_current: Callable[[], RequestContext | None] = _current.get_current


def meter(ctx: RequestContext) -> Meter:
    """The context's account, where limits are checked and taken."""
    return ctx._meter


def quota(ctx: RequestContext) -> Any:
    """The request's `Quota`, or `None`."""
    return ctx._quota


def owner_of(ctx: RequestContext) -> str:
    """`ctx.require_owner()`, for a service whose caller may have left the context out."""
    if not isinstance(ctx, RequestContext):
        raise UsageError(f"ctx is {ctx!r:.40}. Pass the RequestContext first.")
    return ctx.require_owner()


def root(ctx: RequestContext) -> RequestContext:
    """The request that a child belongs to."""
    return ctx._root or ctx


def parent(ctx: RequestContext) -> RequestContext | None:
    """The context that this one closes with."""
    return ctx._parent if isinstance(ctx._parent, RequestContext) else None


def offer_cache(ctx: RequestContext, cache: PromptCache | None) -> None:
    """Give a new request this prompt cache, unless it has one."""
    root(ctx)._cache = root(ctx)._cache or cache


def began(ctx: RequestContext) -> float:
    """The `time.time()` at which the request was made. A fork has that of its request."""
    return ctx._began


def prepare_run(caller: RequestContext, budget: Budget | None = None) -> RequestContext:
    """A run's context, with the caller's values as they are now. `begin_run` follows."""
    child = caller._offspring(budget)
    child._parent, child._meter.is_run = caller, True
    return child


def begin_run(ctx: RequestContext) -> None:
    """Make a run's context current. From now on it closes with its caller."""
    if ctx._parent is not None:
        ctx._parent._adopt(ctx)
    ctx._token = current.set(ctx)


def end_run(ctx: RequestContext) -> Awaitable[None]:
    """Close a run's context, and put back what was current before `begin_run`."""
    return ctx.__aexit__()


def closing(ctx: RequestContext) -> bool:
    """Whether the context has begun to close."""
    return ctx._closing


def on_cancel(ctx: RequestContext, cancel: Callable[[], object] | None) -> None:
    """Set what stops the context's run. It is called first on closing, from any thread."""
    ctx._on_cancel = cancel


def closer_loops(ctx: RequestContext) -> list[AbstractEventLoop]:
    """The event loops on which its `on_close` callbacks were added."""
    return [loop for _, loop in ctx._closers if loop is not None]


def leave(ctx: RequestContext) -> None:
    """Undo its `__enter__`, without closing it."""
    ctx._leave()


def last_value(ctx: RequestContext, var: RequestVar[Any]) -> Any:
    """What was last set in the context, or `None`. It works after closing, and sees no override."""
    return (root(ctx)._shared if var._shared else ctx._values).get(var._key)


def snapshot(ctx: RequestContext) -> dict[str, Any]:
    """`ctx.snapshot()`, but it also works after closing, and leaves a `Model` object out."""
    return snapshots.dump(ctx, strict=False)


def resume_values(ctx: RequestContext, saved: Mapping[str, Any]) -> None:
    """Give a child the `values` and `made` of a snapshot, and its document and model if there."""
    values = {**ctx._values, **saved["values"]}
    if "document" in saved:
        values[active_document] = saved["document"]
        values[active_model] = saved["model"] or values.get(active_model)
    ctx._made = {name: values.pop(name) for name in saved.get("made", ())}
    ctx._values = values


def claim(
    made: object, owner: str | None, *, client: object = None, named: bool = True
) -> RequestContext:
    """Check what a user's `context=` function returned, and keep it for one caller.

    A refused context is left open, since it may be someone else's.

    Args:
        made: What the function returned.
        owner: Who the work is for. No context of one request ever goes to two owners.
        client: Who may be given this very context again. By default nobody may.
        named: Whether `made.owner` must be `owner`.
    """
    if not isinstance(made, RequestContext):
        if iscoroutine(made):
            made.close()  # Or it would also warn that it was never awaited.
        raise UsageError(
            f"context= returned a {type(made).__name__}. It must be a plain function that "
            "returns a new RequestContext."
        )
    if named and made.owner != owner:
        raise UsageError(
            "context= returned a request with another owner. Pass on the owner that it is given."
        )
    client = object() if client is None else client
    with made._lock:
        request = root(made)
        request._claim, made._claim = request._claim or {}, made._claim or {}
        ours = request._claim.setdefault("owner", owner) == owner
        if not ours or made._claim.setdefault("client", client) != client:
            raise UsageError(
                "context= returned a context that another caller has. Make a new RequestContext "
                "in each call."
            )
    made.require_open()
    return made
