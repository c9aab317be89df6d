"""A provider's limit on one key, which several workers share."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from math import inf
from secrets import token_hex
from typing import Any, Self

from ringfence._runtime.checks import check_limit
from ringfence._runtime.forks import PerProcess
from ringfence._runtime.frozen import Shared
from ringfence._runtime.gate import FairGate
from ringfence.context.inner import get_current
from ringfence.errors import ModelError, StoreError, UsageError
from ringfence.limits.ledger import GRACE_SECONDS, Data, check_store, enter
from ringfence.store import Store
from ringfence.store.inner import Key

KIND = "ringfence.rate"  # It is also the records' owner, since a key is no one user's.
# Requests take unequal times to arrive, so the minute and the gaps are a little longer.
WINDOW_SECONDS = 62
MARGIN = 1.05
LOOK_SECONDS = 0.25  # how often a full minute is read again: a reply may give tokens back
PLACE_SECONDS = 2.0  # for which a call that has stopped looking keeps its place among the workers
LONGEST_WAIT = 600.0  # for the call that is first in line
_GRACE = 0.05  # At the deadline, the run's own timer should be the first to speak.


class RateLimit(Shared):
    """Keeps all workers together under a provider's limits. Give it to a model as `limit=`.

    Every HTTP attempt counts. Requests are spread evenly, since providers also enforce a minute's
    limit by the second. Workers take turns, and so do the owners in each.

    Args:
        store: Holds the count. Every worker must use the same database.
        name: Limits with one name share a count. Use one for each key.
        requests_per_minute: `None` is no limit.
        tokens_per_minute: Input and output tokens. An estimate counts until the reply has ended.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        *,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
    ) -> None:
        check_store(store)
        if not (isinstance(name, str) and 0 < len(name) <= 200):
            raise UsageError('A RateLimit needs a name of 1 to 200 characters, such as "openai".')
        check_limit("requests_per_minute", requests_per_minute, least=1)
        check_limit("tokens_per_minute", tokens_per_minute, least=1)
        if not (requests_per_minute or tokens_per_minute):
            raise UsageError("This RateLimit limits nothing. Give it requests_per_minute=.")
        self._store, self._key = store, Key(KIND, KIND, name)
        self._requests, self._tokens = requests_per_minute or inf, tokens_per_minute or inf
        self._gap = min(60 / self._requests, 1) * MARGIN
        # A booked moment cannot go to another owner, so a process books little ahead.
        self._lines = PerProcess(partial(FairGate, 1 + (requests_per_minute or 0) // 1200))

    def __repr__(self) -> str:
        return f"RateLimit({self._key.id!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    # This and `_settle` are what a model needs of it: `ringfence.models.client.admission.Limit`.
    async def _acquire(self, tokens: int, deadline: float | None = None) -> Any:
        line, ctx = self._lines.get(), get_current()
        left = None if deadline is None else deadline + _GRACE - time.monotonic()
        try:
            async with asyncio.timeout(left):
                place = await line.enter(ctx and ctx.owner)
                try:
                    async with asyncio.timeout(LONGEST_WAIT):
                        return await self._first_in_line(tokens)
                finally:
                    line.leave(place)
        except TimeoutError:
            problem = "had no room in time. Try again later, or send less at once."
        except StoreError as error:
            problem = f"cannot count, so nothing was sent. {error}"
        raise ModelError(f"{self!r} {problem}", code="busy")

    async def _settle(self, ticket: Any, tokens: int) -> None:
        if self._tokens < inf:
            second, guess = ticket
            entry = enter(self._store, self._key, partial(_correct, second, tokens - guess))
            await entry.wait(GRACE_SECONDS)  # If it fails, the estimate stays for its minute.

    async def _first_in_line(self, tokens: int) -> tuple[str, int]:
        book = partial(self._book, token_hex(6), tokens)
        while True:
            if (moment := await enter(self._store, self._key, book).outcome()) is not None:
                break
            await asyncio.sleep(LOOK_SECONDS)
        await asyncio.sleep(moment - time.time())
        return str(int(moment)), tokens

    def _book(self, call: str, tokens: int, data: Data) -> float | None:
        """Take the next free moment. If the minute is full, take a place in the workers' line."""
        now = time.time()
        # What lies further ahead than any booking was written before a clock was set back.
        last = now + LONGEST_WAIT
        moment: float = data["next"] if now < data.get("next", 0) < last else now
        seconds = {
            second: counts
            for second, counts in data.get("seconds", {}).items()
            if now - WINDOW_SECONDS < int(second) < last
        }
        # Without the line, whoever looked first would get the room, and a large request never.
        line = data["line"] = [place for place in data.get("line", ()) if now < place[1] < last]
        ahead = next((at for at, place in enumerate(line) if place[0] == call), len(line))
        taken = [*seconds.values(), *((1, place[2]) for place in line[:ahead])]
        requests, used = (sum(counts[n] for counts in taken) for n in (0, 1))
        # A request that is larger than a whole minute's tokens gets a minute to itself.
        if requests >= self._requests or (used and used + tokens > self._tokens):
            if ahead == len(line) or line[ahead][1] < now + PLACE_SECONDS / 2:
                line[ahead : ahead + 1] = [[call, now + PLACE_SECONDS, tokens]]
            return None
        del line[ahead : ahead + 1]
        counts = seconds.setdefault(str(int(moment)), [0, 0])
        counts[:] = counts[0] + 1, counts[1] + tokens * (self._tokens < inf)
        data.update(next=moment + self._gap, seconds=seconds)
        return moment


def _correct(second: str, change: int, data: Data) -> None:
    if counts := data.get("seconds", {}).get(second):
        counts[1] = max(counts[1] + change, 0)
