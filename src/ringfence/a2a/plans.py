"""A plan's moves as JSON-RPC methods."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ringfence.a2a.facade import Handler
from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.plans import Plan, PlanLifecycle

PREFIX = "_cleveragents/plan/"
MAX_PAGE = 100


def plan_service(plans: PlanLifecycle) -> Mapping[str, Handler]:
    """The `_cleveragents/plan/` methods, for `A2aLocalFacade.register_service`.

    They are `create`, `execute`, `apply`, `cancel`, `status`, `diff` and `list`.
    """
    if not isinstance(plans, PlanLifecycle):
        raise UsageError(f"plans is {plans!r:.40}. Pass a PlanLifecycle.")

    def create(ctx: RequestContext, params: dict[str, Any]) -> dict[str, Any]:
        goal, document = _take(params, goal=str, document_id=ctx.document or str)
        with ctx.child(document=document) as child:
            return _brief(plans.create(child, goal))

    def status(ctx: RequestContext, params: dict[str, Any]) -> dict[str, Any]:
        return _whole(plans.get(ctx, *_take(params, plan_id=str)))

    def diff(ctx: RequestContext, params: dict[str, Any]) -> dict[str, Any]:
        (plan_id,) = _take(params, plan_id=str)
        return {"plan_id": plan_id, "diff": plans.diff(ctx, plan_id)}

    def list_(ctx: RequestContext, params: dict[str, Any]) -> dict[str, Any]:
        after, limit = _take(params, after="", limit=MAX_PAGE)
        if not 1 <= limit <= MAX_PAGE:
            raise UsageError(f"limit must be from 1 to {MAX_PAGE}. Pass `after` to read on.")
        page = plans.list(ctx, after=after, limit=limit + 1)
        more = page[limit - 1].id if len(page) > limit else None
        return {"plans": [_whole(plan) for plan in page[:limit]], "next": more}

    return {
        f"{PREFIX}create": create,
        f"{PREFIX}execute": partial(_move, plans.execute),
        f"{PREFIX}apply": partial(_move, plans.apply),
        f"{PREFIX}cancel": partial(_move, plans.cancel),
        f"{PREFIX}status": status,
        f"{PREFIX}diff": diff,
        f"{PREFIX}list": list_,
    }


def _move(move: Callable[..., Plan], ctx: RequestContext, params: dict[str, Any]) -> dict[str, Any]:
    return _brief(move(ctx, *_take(params, plan_id=str)))


def _take(params: dict[str, Any], **expected: Any) -> list[Any]:
    """The params' values, in order. Each is expected as a type or, if optional, as its default."""
    if unknown := [name for name in params if name not in expected]:
        raise UsageError(f"There is no param {unknown[0]!r:.80}. Use {', '.join(expected)}.")
    values = []
    for name, default in expected.items():
        kind = default if isinstance(default, type) else type(default)
        value = default if params.get(name) is None else params[name]
        if type(value) is not kind:
            raise UsageError(f"Give the param {name}, as {'a number' if kind is int else 'text'}.")
        values.append(value)
    return values


def _brief(plan: Plan) -> dict[str, Any]:
    return {"plan_id": plan.id, "status": plan.status}


def _whole(plan: Plan) -> dict[str, Any]:
    texts = {"goal": plan.goal, "summary": plan.summary, "reason": plan.reason}
    return {**_brief(plan), "document_id": plan.document, **texts}
