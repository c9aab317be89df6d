"""A server as its callers see it: a link that is remade when it breaks, and a current tool list.

Coroutines here run on the manager's loop. Other threads only read.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from time import perf_counter
from typing import TypeAlias, TypeVar

from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from ringfence.errors import LimitError
from ringfence.mcp.client.causes import Cause, HttpError, Unreachable, cause_of
from ringfence.mcp.client.link import Link
from ringfence.mcp.client.listing import Listing, read_offer
from ringfence.mcp.client.pool import Server
from ringfence.mcp.client.transport import Caller

T = TypeVar("T")
Send: TypeAlias = Callable[[Link, Client], Awaitable[T]]
RETRY_SECONDS = 5.0
# How long a server keeps its last list while it fails to give a new one.
KEEP_SECONDS = 300.0
MAX_ATTEMPTS = 4


class Connection:
    """The way to one server: for every request, for one owner, or for one request.

    Args:
        shared: It speaks for nobody, whoever it was that needed it first.
        through: The shared connection. Its link is used, unless the handshake needs a token.

    Attributes:
        grant: What the owner's stored tokens allowed when it was made.
    """

    def __init__(
        self, server: Server, *, shared: bool = False, through: Connection | None = None
    ) -> None:
        self.server = server
        self.listing = Listing()
        self.grant: object = None
        self._shared, self._through = shared, through
        self._link: Link | None = None
        self._listed_on: Link | None = None
        self._closed = False
        self._busy: tuple[float, Cause] = (-inf, Cause(""))
        self._retry: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        self._refreshing = asyncio.Lock()

    def is_current(self, now: float) -> bool:
        """Whether the listing will do for a turn that began at `now`."""
        listing, link = self.listing, self._listed_on
        if link is None or listing.cause:
            return now < listing.asked_at + listing.lasts
        since = max(min(link.changed_at, now), now - listing.lasts)
        return (link.alive or link.spare) and listing.asked_at > since

    async def look(self, now: float, caller: Caller) -> Listing:
        """The listing for a turn. A server that is down must not hold up every turn."""

        async def retry() -> None:
            with suppress(LimitError):
                await self.refresh(now, caller)

        if self.listing.cause is None or self.listing.cause.denied:
            await self.refresh(now, caller)
        elif self._retry is None:
            self._retry = asyncio.create_task(retry())
            self._retry.add_done_callback(lambda _: setattr(self, "_retry", None))
        return self.listing

    async def refresh(self, now: float, caller: Caller, *, trial: bool = False) -> None:
        """Bring the listing up to date. Turns that ask together share one answer.

        Args:
            trial: The server may well refuse, since it is the owners who have the credentials.
        """
        async with self._refreshing:
            if self.is_current(now):
                return
            old = self.listing
            try:
                # With a list in hand, no turn waits for a server that is busy.
                new = await self.ask(self._list, caller, repeatable=True, patient=not old.tools)
            except Exception as error:
                if isinstance(error, LimitError) and not old.tools:
                    raise
                cause = cause_of(error)
                if not (trial and cause.denied):
                    self._fail(cause)
                return
            self.server.failure = None  # First: another thread may read between the two.
            self.listing = new

    async def ask(
        self, send: Send[T], caller: Caller, *, repeatable: bool, patient: bool = True
    ) -> T:
        """Send one request, and again only where it cannot have run, or does no harm."""
        deadline = perf_counter() + (self.server.timeout if patient else 0)
        attempts, reconnected = 0, False
        while True:
            attempts += 1
            until, cause = self._busy
            if until > deadline:
                raise Unreachable(cause)
            if until > perf_counter():
                await asyncio.sleep(until - perf_counter())
            borrowed = None if self.server.private else self._through
            link = await (borrowed or self).open(caller)
            try:
                with link.use(caller):
                    return await send(link, await link.ready())
            except (ConnectionClosedError, SessionNotFoundError) as error:
                link.retire()
                if borrowed and reconnected and isinstance(error, SessionNotFoundError):
                    self.server.private = True  # It hides a session from all but its opener.
                    continue
                # A server that has forgotten the session turned the call away without running it.
                if reconnected or not (repeatable or isinstance(error, SessionNotFoundError)):
                    raise
                reconnected = True
            except (HttpError, Unreachable) as error:
                cause, unsent = error.cause, isinstance(error, Unreachable)
                if borrowed and unsent and (cause.denied or cause.status in (400, 404)):
                    self.server.private = True
                    continue
                if borrowed and repeatable and cause.denied and not link.modern:
                    self._through = None  # Either the key is wrong, or the session is.
                    continue
                if cause.wait:
                    self._busy = (perf_counter() + cause.wait, cause)
                harmless = repeatable or unsent or cause.status == 429
                if not (cause.wait and harmless and attempts < MAX_ATTEMPTS):
                    raise
            finally:
                self.server.make_room()

    async def find(self, caller: Caller) -> Connection:
        """A request's connection is the only one that it has. See `Owners.find`."""
        return self

    def retire(self) -> None:
        if self._link is not None:
            self._link.retire()

    async def close(self) -> None:
        self._closed = True
        if (link := self._link) is not None:
            link.close()
            await asyncio.wait([link.task])

    async def open(self, caller: Caller) -> Link:
        server = self.server
        async with self._opening:
            if self._link is None or not self._link.alive:
                if not self._shared:
                    await server.take_slot()
                if self._closed or server.closed:
                    if not self._shared:
                        server.slots.release()
                    raise Unreachable(Cause("it was closed"))
                self._link = server.open(None if self._shared else caller)
            return self._link

    async def _list(self, link: Link, client: Client) -> Listing:
        async with asyncio.timeout(self.server.timeout):
            new = await read_offer(client, obey_ttl=link.modern and not link.notifies)
        old, self._listed_on = self.listing, link
        tools = old.tools if new.offer == old.offer else self.server.tools_for(new.offer)
        return new._replace(tools=tools)

    def _fail(self, cause: Cause) -> None:
        old, now = self.listing, perf_counter()
        # Failing once, it may be busy. Twice, with no answer and no call to run, it is stuck.
        if old.cause and not (cause.status or cause.denied) and self._link and not self._link.users:
            self._link.close()
        since = min(old.failing_since, now)
        kept = Listing() if cause.denied or now >= since + KEEP_SECONDS else old
        if not (self._closed or (cause.needs_sign_in and self.server.has_pages)):
            self.server.report(cause, kept=bool(kept.tools), public=self._shared)
        lasts = max(RETRY_SECONDS, cause.wait)
        self.listing = Listing(now, lasts, kept.offer, kept.tools, cause, since)
