"""Closing a context: its run, then its children, then its callbacks."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager
from inspect import isawaitable
from typing import Any, TypeAlias

from ringfence._runtime.loops import run_blocking, running_loop
from ringfence.context.current import Binding, closed_error
from ringfence.errors import UsageError

log = logging.getLogger("ringfence")
_Closer: TypeAlias = tuple[Callable[[], object], asyncio.AbstractEventLoop | None]


class Lifetime:
    """The part of a context that knows whether it is open, and what ends with it."""

    __slots__ = (
        *("_closed", "_closers", "_closing", "_lock", "_on_cancel"),
        *("_older", "_parent", "_younger", "_youngest"),
    )

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self._lock = lock
        # While it is closing it takes no new child, but its callbacks can still read it.
        self._closing = self._closed = False
        self._parent: Lifetime | None = None
        # The open children are a linked list: a dict for one of them outweighs a whole context.
        self._youngest: Lifetime | None = None
        self._older: Lifetime | None = None
        self._younger: Lifetime | None = None
        self._closers: list[_Closer] | tuple[()] = ()  # Most contexts never need the list.
        self._on_cancel: Callable[[], object] | None = None

    @property
    def closed(self) -> bool:
        """Whether the context has ended."""
        return self._closed

    def require_open(self) -> None:
        """Raise `ContextClosedError` if the context has ended. Services call this first."""
        if self._closed:
            raise closed_error()

    def on_close(self, callback: Callable[[], object]) -> None:
        """Call this when the context closes. Callbacks run last to first, even if one raises."""
        if not callable(callback):
            raise UsageError("on_close takes a function. Pass `thing.close`, not `thing.close()`.")
        with self._lock:
            self.require_open()
            self._closers = closers = self._closers or []
            closers.append((callback, running_loop()))

    def close(self) -> None:
        """Cancel the context's runs, close its children and call its callbacks.

        It cannot wait for an async callback whose event loop is running, and only starts it there.
        Use `aclose()` or `async with` to wait.
        """
        if self._close_if_bare():
            return
        errors: list[BaseException] = []
        for callback, loop in self._wind_down():
            try:
                if isawaitable(outcome := callback()):
                    _finish(outcome, loop)
            except BaseException as error:
                errors.append(error)
        _raise_first(errors)

    async def aclose(self) -> None:
        """Close the context, and wait for its async callbacks."""
        if self._close_if_bare():
            return
        errors: list[BaseException] = []
        for callback, _ in self._wind_down():
            try:
                if isawaitable(outcome := callback()):
                    await outcome
            except BaseException as error:
                errors.append(error)
        _raise_first(errors)

    def _adopt(self, child: Lifetime) -> None:
        with self._lock:
            if self._closing:
                raise closed_error()
            if self._youngest is not None:
                self._youngest._younger = child
            child._parent, child._older, self._youngest = self, self._youngest, child

    def _unlink(self) -> None:
        """Leave the parent's list, if this is still in it."""
        older, younger, self._older, self._younger = self._older, self._younger, None, None
        if older is not None:
            older._younger = younger
        if younger is not None:
            younger._older = older
        elif self._parent is not None and self._parent._youngest is self:
            self._parent._youngest = older

    def _close_if_bare(self, winding: bool = False) -> bool:
        """Finish closing, unless something is left to wind down, or another caller is at it."""
        with self._lock:
            busy = not winding and (self._closing or self._on_cancel)
            if busy or self._youngest is not None or self._closers:
                return False
            self._closing = self._closed = True
            self._unlink()
            return True

    def _wind_down(self) -> Iterator[_Closer]:
        """Close the tree, handing each callback to the caller, who may await it."""
        with self._lock:
            if self._closing:
                return
            self._closing = True
            cancel, self._on_cancel = self._on_cancel, None
        if cancel is not None:
            cancel()
        while not self._close_if_bare(winding=True):
            with self._lock:
                if (child := self._youngest) is not None:
                    child._unlink()
                closer = self._closers.pop() if child is None and self._closers else None
            if child is not None:
                yield from child._wind_down()
            if closer is not None:
                with Binding(self):  # Whoever closes it may be in another request.
                    yield closer


def _finish(outcome: Awaitable[object], loop: asyncio.AbstractEventLoop | None) -> None:
    async def wait() -> None:
        try:
            await outcome
        except Exception:
            log.exception("An async on_close callback failed")

    if loop is not None and loop.is_running():
        asyncio.run_coroutine_threadsafe(wait(), loop)
    else:
        run_blocking(wait())


def _raise_first(errors: list[BaseException]) -> None:
    # A cancellation or Ctrl-C goes first: it must not be lost behind an ordinary error.
    errors.sort(key=lambda error: isinstance(error, Exception))
    for error in errors[1:]:
        log.error("An on_close callback failed", exc_info=error)
    if errors:
        raise errors[0]
