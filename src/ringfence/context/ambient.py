"""The current request, for code that cannot be handed one."""

from __future__ import annotations

from typing import Literal, overload

from ringfence.context.current import closed_error, get_current, no_context
from ringfence.context.request import RequestContext


@overload
def current_context(*, required: Literal[True] = True) -> RequestContext: ...
@overload
def current_context(*, required: bool) -> RequestContext | None: ...
def current_context(*, required: bool = True) -> RequestContext | None:
    """The context of the running request. With `required=False`, `None` outside a request.

    Raises:
        NoContextError: There is none, and one is required.
        ContextClosedError: Its request has ended.
    """
    ctx: RequestContext | None = get_current()
    if ctx is None:
        if required:
            raise no_context("current_context() was called")
    elif ctx._closed:
        # Even if none is required: work that outlived its request must not go on as nobody.
        raise closed_error()
    return ctx
