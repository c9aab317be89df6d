"""A limit on how much runs at once, at which owners take turns."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from contextvars import Context
from math import inf
from threading import RLock, get_ident

from ringfence._runtime.fair import FairQueue
from ringfence._runtime.loops import blocked_threads, wake


class Pass:
    """One caller's place: first in the queue, and then inside the gate."""

    __slots__ = ("thread", "turn")
    turn: asyncio.Future[None]

    def __init__(self) -> None:
        self.thread = get_ident()


class FairGate:
    """Lets `capacity` callers in at once, from any loop or thread. Keep it in a `PerProcess`."""

    def __init__(self, capacity: float = inf) -> None:
        self._capacity = capacity
        self._lock = RLock()  # The garbage collector may end a call while this is held.
        self._inside: set[Pass] = set()
        self._waiting: set[Pass] = set()
        self._queue: FairQueue[Pass] = FairQueue()

    @property
    def capacity(self) -> float:
        """It can be set. Narrowing turns nobody out, and 0 holds everyone back."""
        return self._capacity

    @capacity.setter
    def capacity(self, capacity: float) -> None:
        with self._lock:
            self._capacity = capacity
            self._admit()

    @property
    def inside(self) -> int:
        return len(self._inside)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def enter(self, owner: Hashable) -> Pass:
        """Wait for the owner's turn; with room, it does not suspend. Hand the pass to `leave`."""
        ours = Pass()
        with self._lock:
            if len(self._inside) + 1 <= self._capacity or self._stuck():
                self._inside.add(ours)
                return ours
            ours.turn = asyncio.get_running_loop().create_future()
            self._waiting.add(ours)
            self._queue.push(owner, ours)
        try:
            await ours.turn
        except BaseException:
            with self._lock:
                self._queue.remove(owner, ours)
                self._waiting.discard(ours)
                self.leave(ours)  # Its turn may have come in the same moment.
            raise
        return ours

    def leave(self, ours: Pass) -> None:
        """Make room for the next. Any thread may call it, and twice is harmless."""
        with self._lock:
            self._inside.discard(ours)
            self._admit()

    def _stuck(self) -> bool:
        """Whether the caller would wait for an event loop that its own `run_sync` blocks."""
        blocked = blocked_threads.get()
        return bool(blocked) and any(p.thread in blocked for p in self._inside | self._waiting)

    def _admit(self) -> None:
        while len(self._inside) + 1 <= self._capacity and (turn := self._queue.pop()):
            theirs = turn[1]
            self._waiting.discard(theirs)
            try:
                theirs.turn.get_loop().call_soon_threadsafe(wake, theirs.turn, context=Context())
            except RuntimeError:  # Its loop was closed under it.
                continue
            self._inside.add(theirs)
