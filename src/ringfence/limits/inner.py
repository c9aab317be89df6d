"""What the loop needs of a quota. It is not public."""

from __future__ import annotations

from collections.abc import Awaitable

from ringfence._messages import Model, ModelReply, ModelRequest
from ringfence.context import RequestContext
from ringfence.limits.quota import Quota


def within(
    quota: Quota, ctx: RequestContext, model: Model, request: ModelRequest
) -> Awaitable[ModelReply]:
    """`model.respond(request)`, reserved first and settled after. It may raise `QuotaSpent`."""
    return quota._respond(ctx, model, request)
