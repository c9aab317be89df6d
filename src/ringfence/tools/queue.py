"""Taking turns: how `serial` and `min_interval` hold across tasks, threads and event loops."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future
from math import inf
from threading import RLock, get_ident
from time import monotonic

from ringfence._runtime.loops import blocked_threads
from ringfence.context import RequestContext, inner
from ringfence.errors import ToolError


class Ticket(Future[None]):
    """A place in the queue, settled when its turn comes."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = get_ident()
        self.set_running_or_notify_cancel()  # Only `leave` may settle it.


class TurnQueue:
    """The calls to one tool in one request, in the order of their arrival."""

    def __init__(self) -> None:
        self._lock = RLock()  # The garbage collector may end a call while this is held.
        self._waiting: deque[Ticket] = deque()
        self._last_start = -inf

    @classmethod
    def of(cls, ctx: RequestContext, key: Hashable) -> TurnQueue:
        return inner.meter(ctx).kept(("queue", key), cls)

    async def enter(self, min_interval: float) -> Ticket:
        """Wait for the turn, and then out the interval. Hand the ticket to `leave` afterwards."""
        ticket, blocked = Ticket(), blocked_threads.get()
        with self._lock:
            if blocked and any(ahead.thread in blocked for ahead in self._waiting):
                raise ToolError(
                    "The call was not run: an earlier one is on the event loop that run_sync is "
                    "blocking, so its turn would never come. Use `await agent.run(...)` there."
                )
            self._waiting.append(ticket)
            first = len(self._waiting) == 1
        try:
            if not first:
                await asyncio.wrap_future(ticket)
            if (pause := self._last_start + min_interval - monotonic()) > 0:
                await asyncio.sleep(pause)
        except BaseException:
            self.leave(ticket)
            raise
        self._last_start = monotonic()
        return ticket

    def is_held_by(self, tickets: tuple[object, ...]) -> bool:
        with self._lock:
            return bool(self._waiting) and self._waiting[0] in tickets

    def leave(self, ticket: Ticket) -> None:
        """Give up a turn, or a place in the queue. Any thread may call it."""
        with self._lock:
            had_turn = self._waiting[0] is ticket
            self._waiting.remove(ticket)
            following = self._waiting[0] if had_turn and self._waiting else None
        if following is not None:
            following.set_result(None)
