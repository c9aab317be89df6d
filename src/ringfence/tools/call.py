"""One tool call, in four steps: validate, authorize, reserve, execute."""

from __future__ import annotations

import logging
from asyncio import CancelledError
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from functools import partial
from inspect import isawaitable
from os import urandom
from typing import Any, TypeAlias

from ringfence._messages import ToolCall
from ringfence.context import CallRecord, RequestContext, inner
from ringfence.context.amounts import CallStatus
from ringfence.errors import ToolError
from ringfence.tools.arguments import CallKey
from ringfence.tools.base import BaseTool
from ringfence.tools.running import Started, run_direct, run_guarded

Approve: TypeAlias = Callable[[RequestContext, ToolCall], bool | Awaitable[bool]]
log = logging.getLogger("ringfence")


async def perform(
    tool: BaseTool,
    ctx: RequestContext,
    call: ToolCall,
    *,
    approve: Approve | None = None,
    executor: Executor | None = None,
    key: str | None = None,
    started: Started | None = None,
    took: Callable[[], object] | None = None,
    reserved: bool = False,
) -> Any:
    """Take a call through its steps in `ctx`, which is current, and return the tool's value.

    What unwinds a run without being an error or a cancellation leaves no record in `ctx.calls`.

    Args:
        key: The call's `CallKey`. By default it is random.
        started: Called, and awaited, just before the function. If it raises, that never runs.
        took: Called as soon as the call has its slot, which may be long before `started`.
        reserved: An earlier attempt at this call was approved, and took the slot.
    """
    if tool._own_invoke:  # A subclass's `invoke` goes first, and comes back here through `super()`.
        steps = {"key": key, "started": started, "took": took, "reserved": reserved}
        this: Any = tool._with(_own_invoke=False, _steps=steps)
        return await this.invoke(ctx, call, approve=approve, executor=executor)
    ctx.require_open()
    tool._require_bound()
    meter, name = inner.meter(ctx), tool.name
    failure: CallStatus = "error"
    try:
        values = tool._parse(call.arguments)
        if not reserved:
            # Nobody is asked to approve a call that a limit would refuse.
            if tool.needs_approval and not meter.refusal(name, tool.max_calls, tool.per):
                shown = ToolCall(name, tool._arguments.shown(values, call.arguments), call.id)
                if not await _authorize(ctx, shown, approve):
                    failure = "denied"
                    _warn(ctx, name, failure, "it was not approved")
                    raise ToolError(f"{name} was denied: the call was not approved.")
            if why := meter.take_call(name, tool.max_calls, tool.per):
                failure = "skipped"
                _warn(ctx, name, failure, why + _advice(tool, ctx))
                raise ToolError(f"{name} was skipped: {why}. Do not call it again.")
            if took is not None:
                took()
        execute = run_direct if tool._direct else run_guarded
        value = await execute(tool, ctx, _bound(tool, ctx, values, key), executor, started)
    except CancelledError:
        meter.record(CallRecord(name, "cancelled"))
        raise
    except (Exception, SystemExit):
        meter.record(CallRecord(name, failure))
        raise
    meter.record(tool._ok)
    return value


async def _authorize(ctx: RequestContext, call: ToolCall, approve: Approve | None) -> bool:
    agreed = approve is not None and approve(ctx, call)
    if (await agreed if isawaitable(agreed) else agreed) is not True:
        return False
    ctx.require_open()
    return True


def _bound(
    tool: BaseTool, ctx: RequestContext, values: dict[str, Any], key: str | None
) -> Callable[[], Any]:
    """The function, with the model's values and all that the model does not supply."""
    takes = tool._arguments
    if takes.adapter is None:
        return partial(tool.fn, ctx, values)
    for name, make in takes.defaults:
        if name not in values:
            values[name] = make()
    for name in takes.contexts:
        values[name] = ctx
    if takes.keys:
        values |= dict.fromkeys(takes.keys, CallKey(key or urandom(16).hex()))
    return partial(tool.fn, **values)


def _advice(tool: BaseTool, ctx: RequestContext) -> str:
    used = inner.meter(ctx).counts.get(tool.name, 0)
    if tool.per == "run" or not tool.max_calls or used < tool.max_calls:
        return ""
    return '. All the runs of a request share max_calls; to give each its own, add per="run"'


def _warn(ctx: RequestContext, name: str, outcome: str, why: str) -> None:
    """Log a call that did not run, once for each request, tool and reason."""
    if not log.hasHandlers():
        return  # Python would print it for a user who has set up no logging.
    first = object()
    if inner.meter(ctx).kept(("warned", name, why), lambda: first) is first:
        log.warning("A call to %s was %s in context %s: %s.", name, outcome, ctx.id, why)
