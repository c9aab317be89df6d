"""What all the connections to one server have in common. It lives on the manager's loop."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass, field

from ringfence.errors import LimitError
from ringfence.mcp.client.causes import Cause
from ringfence.mcp.client.link import Endpoint, Link
from ringfence.mcp.client.listing import Offer
from ringfence.mcp.client.transport import Caller
from ringfence.tools import Tool

log = logging.getLogger("ringfence")


@dataclass(eq=False, repr=False)
class Server(Endpoint):
    """A server's links, within a bound.

    Attributes:
        slots: One for each link of an owner or a request. The shared link needs none.
        private: The shared link will not do for owners, so each needs their own.
    """

    slots: asyncio.Semaphore
    make_tools: Callable[[Server, Offer], tuple[Tool, ...]]
    links: set[Link] = field(default_factory=set)
    failure: str | None = None
    private: bool = False
    closed: bool = False
    _waiting: int = 0
    _last: tuple[Offer, tuple[Tool, ...]] = (Offer(), ())

    async def take_slot(self) -> None:
        self._waiting += 1
        try:
            self.make_room()
            async with asyncio.timeout(self.timeout):
                await self.slots.acquire()
        except TimeoutError:
            raise LimitError(
                f"All the connections to the MCP server {self.name} are in use. "
                "Run fewer requests at once, or raise max_connections"
            ) from None
        finally:
            self._waiting -= 1

    def make_room(self) -> None:
        """If callers wait for a slot, close the owner's link that has been idle longest."""
        if self._waiting and self.slots.locked():
            idle = [link for link in self.links if link.spare and link.alive and not link.users]
            if idle:
                min(idle, key=lambda link: link.used_at).close()

    def open(self, caller: Caller | None) -> Link:
        """A new link: the shared one, or one for a caller who has taken a slot."""
        link = Link(self, caller or Caller(), spare=bool(caller) and not self.config.per_request)
        self.links.add(link)
        link.task.add_done_callback(lambda _: self.links.remove(link), context=Context())
        if caller:
            link.task.add_done_callback(lambda _: self.slots.release(), context=Context())
        return link

    def tools_for(self, offer: Offer) -> tuple[Tool, ...]:
        # Most owners get the same list, and then need no tools of their own.
        last, tools = self._last
        if offer != last:
            for name in sorted(set(offer.skipped) - set(last.skipped)):
                why = "its definition or a schema in it is not valid"
                log.warning("The MCP server %s's tool %s is skipped: %s.", self.name, name, why)
            _, tools = self._last = offer, self.make_tools(self, offer)
        return tools

    def report(self, cause: Cause, *, kept: bool = False, public: bool = False) -> None:
        """Log why a listing failed. An owner's sign-in page is for that owner alone."""
        fix = "url and headers" if self.config.url else "command, and its standard error"
        fix = f"Check its {fix}"
        if cause.needs_sign_in:
            fix = f"Sign in at {cause.urls[0]}" if public and cause.urls else "Pass sign_in="
        state = "keeps its last list of tools" if kept else "is left out"
        failure = f"The MCP server {self.name} {state}: {cause.text}. {fix}."
        if failure != self.failure and not self.closed:
            self.failure = failure
            log.warning("%s", failure)

    def close(self) -> None:
        self.closed = True
        for link in self.links:
            link.close()
