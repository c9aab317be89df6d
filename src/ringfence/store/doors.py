"""A limit on how much one owner has at the store at once, from one event loop.

An event loop has no turns. If a flood's work could all end before the loop next looks, it would
resume all of it in one long pass, and each step of another owner would wait for such a pass.
"""

from __future__ import annotations

from asyncio import CancelledError, Future, TimerHandle, get_running_loop
from collections import deque
from contextvars import Context
from math import inf
from time import monotonic
from weakref import WeakValueDictionary

SHARED_SECONDS = 5.0  # for which the doors stay narrow after two owners have met
STUCK_SECONDS = 1.0


class Doors:
    """A door for each owner. It is `wide` for an owner who is alone, and otherwise `narrow`."""

    def __init__(self, wide: int, narrow: int) -> None:
        self._wide, self._narrow = wide, narrow
        self._open = WeakValueDictionary[object, Door]()
        # With no lock: a race only moves the moment at which the doors narrow.
        self._latest = 0  # ringfence: ignore[shared-instance] a hash, to see that owners met
        self._shared_until = 0.0

    def of(self, owner: str | None, name: str = "") -> Door:
        if (mark := hash(owner) if owner else 0) != self._latest:
            self._shared_until = monotonic() + SHARED_SECONDS if self._latest else 0.0
            self._latest = mark
        key = get_running_loop(), owner, name  # So each has one thread, and needs no lock.
        if (door := self._open.get(key)) is None:
            door = self._open[key] = Door(self)
        return door

    def width(self) -> int:
        return self._narrow if monotonic() < self._shared_until else self._wide


class Door:
    """A semaphore whose size can change, and which gives way when its line stops moving."""

    def __init__(self, doors: Doors) -> None:
        self._doors = doors
        self._inside = 0
        self._waiting = 0  # Also those who have a place and have not woken, so that none is passed.
        self._line = deque[Future[None]]()
        self._moved = False
        self._timer: TimerHandle

    async def enter(self) -> None:
        if not self._waiting:
            if self._inside < self._doors.width():
                self._inside += 1
                return
            self._watch()
        self._line.append(turn := get_running_loop().create_future())
        self._waiting += 1
        try:
            await turn
        except CancelledError:
            if not turn.cancelled():  # Its turn had just come.
                self._inside -= 1
            raise
        finally:
            self._waiting -= 1
            self._let_in(self._doors.width())
            if not self._waiting:
                self._timer.cancel()

    def leave(self) -> None:
        self._inside, self._moved = self._inside - 1, True
        self._let_in(self._doors.width())

    def _watch(self) -> None:
        self._moved = False
        self._timer = get_running_loop().call_later(STUCK_SECONDS, self._look, context=Context())

    def _look(self) -> None:
        # In an outage each must meet the store's own time limit, not the sum of those before it.
        self._let_in(self._doors.width() if self._moved else inf)
        self._watch()

    def _let_in(self, width: float) -> None:
        while self._line and self._inside < width:
            if not (turn := self._line.popleft()).cancelled():
                self._inside += 1
                turn.set_result(None)
