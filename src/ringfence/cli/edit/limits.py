"""How many files may be at work at once: by the money left, and by the limit on open files."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf

from ringfence.errors import LimitError

DISK_THREADS = 4
# Standard streams, the event loops, the record, and three files for each disk thread.
_RESERVED = 28 + 3 * DISK_THREADS
_PER_MCP_SERVER = 4


class SpentError(LimitError):
    """The run has used up `--max-cost`."""


class Allowance:
    """Starts a file only if there seems to be enough to finish it, since half a file is wasted.

    The first file goes alone, to show what one costs.
    """

    def __init__(self, most: float | None) -> None:
        self.most = inf if most is None else most
        self._spent = self._spent_by_ended = self._dearest = 0.0
        self._running, self._known = 0, most is None
        self._changed = asyncio.Condition()

    @asynccontextmanager
    async def share(self) -> AsyncIterator[None]:
        """One file's time at work."""
        async with self._changed:
            await self._changed.wait_for(self._has_room)
            self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            async with self._changed:
                self._changed.notify_all()

    def check(self) -> None:
        """Refuse a model call once the money is gone."""
        if self._spent >= self.most:
            raise SpentError("The run reached --max-cost, so no edit was kept.")

    def charge(self, cost: float) -> None:
        """Count one model call."""
        self._spent += cost

    def ended(self, cost: float, *, whole: bool) -> None:
        """Count a file's loop, whose calls have been charged. Only a whole one shows the price."""
        self._spent_by_ended += cost
        self._dearest, self._known = max(self._dearest, cost), self._known or whole

    def _has_room(self) -> bool:
        promised = self._spent_by_ended + (self._running + 1) * self._dearest
        return not self._running or (self._known and promised <= self.most)


def fitted(jobs: int, *, shared: int, each: int) -> int:
    """As many of `jobs` as can have a connection, given the MCP servers shared and for each."""
    if sys.platform == "win32":  # pragma: no cover
        return jobs
    import resource

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if most == resource.RLIM_INFINITY:
        return jobs
    free = most - _RESERVED - shared * _PER_MCP_SERVER
    return max(1, min(jobs, free // (1 + each * _PER_MCP_SERVER)))
