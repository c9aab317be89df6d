"""Which request is current, and how a `with` block gives its place back."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, ContextVar, Token
from functools import partial
from typing import Any

from ringfence.errors import ContextClosedError, NoContextError

# A RequestContext, or None. That class is built on this module; `inner` has these with types.
current: ContextVar[Any] = ContextVar("ringfence.request", default=None)
# Python binds a method anew at each call on an imported name: a third of a variable's read.
get_current = current.get
# The cached prompt that is being built here. Its builder sees no request.
building: ContextVar[Any] = ContextVar("ringfence.building", default=None)
get_building = building.get
# Contexts that were left while a later one was current, each with the one that came before it.
_overtaken: ContextVar[tuple[tuple[object, object], ...]] = ContextVar("ringfence.left", default=())
_probe: ContextVar[None] = ContextVar("ringfence.probe")
_MAX_OVERTAKEN = 1000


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


def leave(token: Token[Any], ours: object) -> None:
    """Undo one `current.set(ours)`, wherever and whenever it is called."""
    if get_current() is ours and not _overtaken.get():
        try:
            current.reset(token)
            return
        except ValueError:
            pass  # It was set in another Context.
    if where_set(token, partial(_undo, token, ours)):
        warn_of_order("A RequestContext")


def _undo(token: Token[Any], ours: object) -> bool:
    """Put back what was current before `ours`. True if a later one is, and must stay."""
    now = get_current()
    before = None if token.old_value is Token.MISSING else token.old_value
    if now is None:
        return False
    if now is not ours and not now.closed:
        _overtaken.set((*_overtaken.get()[-_MAX_OVERTAKEN:], (ours, before)))
        return True
    overtaken = dict(_overtaken.get())
    while before in overtaken:
        before = overtaken.pop(before)
    _overtaken.set(tuple(overtaken.items()))
    current.set(before)
    return False


def where_set(token: Token[Any], undo: Callable[[], bool]) -> bool:
    """Call `undo` in the `Context` in which the token was made.

    A generator shares its reader's `Context`, but once dropped it is closed from another task.
    """
    home = _context_of(token)
    _probe.reset(probe := _probe.set(None))
    if home is _context_of(probe):
        return undo()
    with suppress(RuntimeError):  # It is running on another thread, and only that may change it.
        return home.run(undo)
    return False


def _context_of(token: Token[Any]) -> Context:
    # A token holds its Context, but has no attribute for it.
    return next(held for held in gc.get_referents(token) if isinstance(held, Context))


def warn_of_order(what: str) -> None:
    warnings.warn(
        f"{what} was left while a later one was still current, so code inside it may have run "
        "with the wrong one. If a generator opens it, decorate that with @ringfence.isolated.",
        RuntimeWarning,
        stacklevel=4,
    )


class Binding:
    """Makes a context current for one `with`."""

    __slots__ = ("_ctx", "_token")

    def __init__(self, ctx: Any) -> None:
        self._ctx = ctx

    def __enter__(self) -> Any:
        self._ctx.require_open()
        self._token = current.set(self._ctx)
        return self._ctx

    def __exit__(self, *exc_info: object) -> None:
        leave(self._token, self._ctx)
