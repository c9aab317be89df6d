"""A deadline that keeps to the clock that a test has faked."""

from __future__ import annotations

import time

from ringfence._runtime.loops import running_loop

# Three years. A clock that leaps so far, or goes back, was swapped for one with another zero.
_LEAP = 1e8


class Deadline:
    """It passes by `time.monotonic` or by the event loop's clock, whichever gets there first.

    The two agree, unless a test has replaced one. Each field is replaced whole, so threads need
    no lock.

    Attributes:
        at: When it passes by `time.monotonic`, as of the latest reading.
    """

    __slots__ = ("_by_clock", "_by_loop", "_left", "at")

    def __init__(self, seconds: float) -> None:
        now, loop = time.monotonic(), running_loop()
        self._left, self.at = seconds, now + seconds  # At the latest reading.
        self._by_clock = (now, seconds)  # A first reading, and what was left then.
        self._by_loop = None if loop is None else (loop, loop.time(), seconds)

    def left(self) -> float:
        """Seconds until it passes, or 0."""
        now = time.monotonic()
        then, left = self._by_clock
        if 0.0 <= (passed := now - then) < _LEAP:
            left -= passed
        else:
            self._by_clock = (now, left := self._left)
        watching = False
        if self._by_loop is not None:
            loop, then, by_loop = self._by_loop
            if 0.0 <= (passed := loop.time() - then) < _LEAP:
                watching = loop.is_running()
                if by_loop - passed < left:
                    left = by_loop - passed
        if not watching and (running := running_loop()) is not None:
            self._by_loop = (running, running.time(), left)
        self._left, self.at = left, now + left
        return left if left > 0.0 else 0.0
