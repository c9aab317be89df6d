"""When a request may be sent, and when it is sent again."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from contextvars import Context
from math import inf
from threading import RLock
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from ringfence._runtime.gate import FairGate
from ringfence._runtime.loops import call_in, wake
from ringfence.context.inner import get_current
from ringfence.models.client.pace import MEMORY, OUTAGE, Pace, Start
from ringfence.models.failures import Failure

T = TypeVar("T")
MAX_GATES = 1024
MAX_REFUSALS = 100
LONGEST_QUEUE = 600.0  # Seconds for which a call waits while no other is answered.
_GRACE = 0.05  # At the deadline, the run's own timer should be the first to speak.


class Limit(Protocol):
    """A limit that several workers share, such as `ringfence.limits.RateLimit`."""

    async def _acquire(self, tokens: int, deadline: float | None) -> Any:
        """Wait for room for one request of about so many tokens, or raise `ModelError`."""
        ...

    async def _settle(self, ticket: Any, tokens: int) -> None:
        """Replace the estimate of the `_acquire` that returned `ticket`. It must not raise."""
        ...


class Gate:
    """Admits the calls that share a server's limits, from any loop or thread."""

    def __init__(self, most: int | None = None) -> None:
        self._slots = None if most is None else FairGate(most)
        # Owners take turns at being first in line, and only the first watches the clock.
        self._line = FairGate(1)
        self._watchers: set[asyncio.Future[None]] = set()
        self._lock = RLock()  # The garbage collector may end a call while this is held.
        self._pace = Pace()

    def hold(self, seconds: float) -> None:
        """The server has said that it takes nothing for so long."""
        with self._lock:
            self._pace.hold(time.monotonic() + seconds)

    def held(self) -> float:
        """Seconds for which it lets nothing through."""
        return self._pace.held(time.monotonic())

    async def send(
        self,
        attempt: Callable[[], Awaitable[T]],
        retries: int,
        deadline: float | None,
        before: Callable[[], Awaitable[None]] | None = None,
    ) -> T:
        """Make attempts, each in its turn, until one succeeds. `before` precedes each.

        Raises:
            Failure: The last one, with the number of `attempts`.
        """
        made = failed = refused = 0
        seen = self._pace.answered
        while True:
            made += 1
            try:
                return await self._once(attempt, deadline, before, paced=retries > 0)
            except Failure as failure:
                failure.attempts, step = made, None
                if not failure.throttled:
                    failed, step = failed + 1, failed
                elif self._pace.answered == seen and not failure.crowded:
                    refused, step = refused + 1, refused
                else:  # Others are getting through, so this one will too.
                    refused, seen = 0, self._pace.answered
                    step = made - 6 if made > 5 else None
                wait = failure.wait(step, deadline)
                if wait is None or not retries or failed + refused > retries:
                    raise
                if made > max(MAX_REFUSALS, retries):
                    raise
            await asyncio.sleep(wait)

    async def _once(
        self,
        attempt: Callable[[], Awaitable[T]],
        deadline: float | None,
        before: Callable[[], Awaitable[None]] | None,
        *,
        paced: bool,
    ) -> T:
        slots, pace = self._slots, self._pace
        slot = await self._patiently(slots.enter(_owner()), deadline) if slots else None
        try:
            if before:
                await before()
            with self._lock:
                now = time.monotonic()
                free = not paced or (not self._line.inside and pace.delay(now) <= 0)
                start = pace.start(now) if free else None
            start = start or await self._patiently(self._turn(), deadline)
            try:
                value = await attempt()
                with self._lock:
                    pace.accepted(start, time.monotonic())
                return value
            except Failure as failure:
                if failure.throttled:
                    after, memory = failure.after, MEMORY if failure.status == 429 else OUTAGE
                    with self._lock:
                        failure.crowded = pace.refused(start, time.monotonic(), after, memory)
                raise
            finally:
                with self._lock:
                    pace.end(start)
                    for watcher in tuple(self._watchers):
                        call_in(watcher.get_loop(), wake, watcher)
        finally:
            if slots and slot:
                slots.leave(slot)

    async def _turn(self) -> Start:
        since = time.monotonic()
        place = await self._line.enter(_owner())
        try:
            while True:
                with self._lock:
                    now = time.monotonic()
                    if (delay := self._pace.delay(now, since)) <= 0:
                        return self._pace.start(now)
                    self._watchers.add(watcher := asyncio.get_running_loop().create_future())
                try:
                    await asyncio.wait([watcher], timeout=delay)
                finally:
                    with self._lock:
                        self._watchers.discard(watcher)
        finally:
            self._line.leave(place)

    async def _patiently(self, waiting: Awaitable[T], deadline: float | None) -> T:
        """Wait for as long as the queue moves."""
        loop, began = asyncio.get_running_loop(), time.monotonic()
        end = inf if deadline is None else deadline + _GRACE

        alarm: asyncio.TimerHandle

        def check() -> None:
            nonlocal alarm
            left = min(max(began, self._pace.answered) + LONGEST_QUEUE, end) - time.monotonic()
            if left > 0:
                alarm = loop.call_later(left, check, context=Context())
            else:
                timer.reschedule(0)

        alarm = loop.call_later(min(LONGEST_QUEUE, end - began), check, context=Context())
        try:
            async with asyncio.timeout(None) as timer:
                return await waiting
        except TimeoutError:
            fix = "Try again later, send less at once, or ask the provider for a higher limit."
            raise Failure("had no room for the request in time", fix, code="busy") from None
        finally:
            alarm.cancel()


def _owner() -> str | None:
    ctx = get_current()
    return None if ctx is None else ctx.owner


class Gates:
    """A gate for each set of credentials. One that is in use is never forgotten."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._lock = RLock()
        self._recent = LRUCache[Hashable, Gate](MAX_GATES)
        self._alive = WeakValueDictionary[Hashable, Gate]()

    def get(self, credentials: Hashable) -> Gate:
        with self._lock:
            if (gate := self._recent.get(credentials)) is None:
                gate = self._alive.get(credentials) or Gate(self._most)
                self._recent[credentials] = self._alive[credentials] = gate
            return gate
