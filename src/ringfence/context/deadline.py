"""A deadline that keeps to the clock that a test has faked."""

from __future__ import annotations

import time
from asyncio import AbstractEventLoop

from ringfence._runtime.loops import running_loop

# Three years. A clock that leaps so far, or goes back, was swapped for one with another zero.
_LEAP = 1e8


class Deadline:
    """It passes by `time.monotonic` or by the event loop's clock, whichever gets there first.

    The two agree, unless a test has replaced one. Each field is replaced whole, so threads need
    no lock.
    """

    __slots__ = ("_by_clock", "_by_loop")

    def __init__(self, seconds: float) -> None:
        now, loop = time.monotonic(), running_loop()
        self._by_clock = (now, seconds)  # A reading, and what was left then.
        self._by_loop: tuple[AbstractEventLoop, float, float] | None = None
        if loop is not None:
            self._by_loop = (loop, loop.time(), seconds)

    def left(self) -> float:
        """Seconds until it passes, or 0."""
        then, left = self._by_clock
        now = time.monotonic()
        left -= _passed(then, now)
        self._by_clock = (now, left)
        loop = running_loop()
        if (known := self._by_loop) is not None:
            its, then, by_loop = known
            now = its.time()
            by_loop -= _passed(then, now)
            self._by_loop = (its, now, by_loop)
            left = min(left, by_loop)
        if loop is not None and (known is None or not known[0].is_running()):
            self._by_loop = (loop, loop.time(), left)
        return max(left, 0.0)


def _passed(then: float, now: float) -> float:
    return now - then if 0 <= now - then < _LEAP else 0.0
