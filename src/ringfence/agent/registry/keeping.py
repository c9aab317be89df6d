"""Keeping an ended run's outcome without keeping all that the run had loaded."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from traceback import format_exception
from typing import Any

from ringfence._messages import order_of
from ringfence._runtime.data import copy_error, fresh
from ringfence.agent.results import RunResult
from ringfence.errors import ModelError, RingfenceError


class RunTraceback(Exception):
    """Where a run failed, as text. Its frames would keep its whole conversation."""


class Failure:
    """A run's error, of which each caller raises a copy: raising writes to an error."""

    def __init__(self, error: BaseException) -> None:
        self._error = _copied(error)
        self._cause = _copied(error.__cause__) if error.__cause__ else None
        self._trace = "\n" + "".join(format_exception(error)).rstrip()

    def error(self, result: RunResult[Any]) -> BaseException:
        error, trace = _copied(self._error), RunTraceback(self._trace)
        error.__cause__ = _copied(self._cause) if self._cause else trace
        if self._cause:
            error.__cause__.__cause__ = trace
        if isinstance(error, ModelError):
            error.result = result
        return error


def _copied(error: BaseException) -> BaseException:
    if (own := copy_error(error)) is not None:
        return own
    with suppress(Exception):
        own = fresh(error)
        if isinstance(own, ModelError):
            own.result = None
        return own
    return RingfenceError(f"The run failed with {type(error).__name__}. The log has the cause.")


def sharing(result: RunResult[Any], kept: Iterable[RunResult[Any]]) -> RunResult[Any]:
    """The same result, with the message objects of an earlier turn in its conversation.

    Each run on a stored conversation loads its own copy of the history.
    """
    new = result.messages
    for earlier in kept:
        old = earlier.messages
        end = min(len(old), len(new))
        # The ends tell one conversation from another without reading it all.
        if end and old[0] == new[0] and old[end - 2 : end] == new[end - 2 : end]:
            pairs = zip(old, new, strict=False)
            same = (a if a == b and order_of(a) == order_of(b) else b for a, b in pairs)
            return replace(result, messages=(*same, *new[end:]))
    return result
