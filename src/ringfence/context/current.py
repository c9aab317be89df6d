"""Which request is current."""

from __future__ import annotations

from contextvars import ContextVar, Token
from typing import TYPE_CHECKING, Any

from ringfence.errors import ContextClosedError, NoContextError

if TYPE_CHECKING:
    from ringfence.context.request import RequestContext

current: ContextVar[RequestContext | None] = ContextVar("ringfence.request", default=None)
# Python binds a method anew at each call on an imported name: a third of a variable's read.
get_current = current.get
# The cached prompt that is being built here. Its builder sees no request.
building: ContextVar[Any] = ContextVar("ringfence.building", default=None)


def current_context() -> RequestContext:
    """The context of the running request.

    Raises:
        NoContextError: There is none.
        ContextClosedError: Its request has ended.
    """
    ctx = current.get()
    if ctx is None:
        raise no_context("current_context() was called")
    if ctx._closed:
        raise closed_error()
    return ctx


def no_context(what: str) -> NoContextError:
    if building.get() is not None:
        return NoContextError(
            f"{what} inside a cached prompt. Its text is shared between requests, so it cannot "
            "read one. Pass the value as an argument, which makes it part of the key."
        )
    return NoContextError(
        f"{what} outside a request. Open one with `with RequestContext(...):`, or, on a worker "
        "thread, submit `ringfence.carry(fn)`."
    )


def closed_error() -> ContextClosedError:
    return ContextClosedError(
        "A context was used after its request had ended. Finish the work inside the `with`, give "
        "it a request of its own with ctx.fork(), or start a long-lived worker with "
        "`ringfence.detach(fn)`."
    )


def leave(token: Token[Any], ours: RequestContext) -> None:
    """Undo one `current.set(ours)`. Never raises, wherever and whenever it is called."""
    now = current.get()
    # A generator that is collected late must not unseat a live request that came after it.
    if now is ours or (now is not None and now._closed):
        try:  # noqa: SIM105 (this runs for every request, and suppress() is slow)
            current.reset(token)
        except ValueError:
            pass  # Left from another task: that task's context was never changed.


class Binding:
    """Makes a context current for one `with`."""

    __slots__ = ("_ctx", "_token")

    def __init__(self, ctx: RequestContext) -> None:
        self._ctx = ctx

    def __enter__(self) -> RequestContext:
        self._ctx.require_open()
        self._token = current.set(self._ctx)
        return self._ctx

    def __exit__(self, *exc_info: object) -> None:
        leave(self._token, self._ctx)
