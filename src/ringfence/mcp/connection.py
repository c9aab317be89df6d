"""A server as its callers see it: a link that is remade when it breaks, and a current tool list.

Coroutines here run on the manager's loop. Other threads only read.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from math import inf
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from mcp import Client, MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import ValidationError

from ringfence.errors import LimitError, ToolError
from ringfence.mcp.config import ServerConfig
from ringfence.mcp.link import Link, Unreachable, describe
from ringfence.tools import Tool

T = TypeVar("T")
log = logging.getLogger("ringfence")
MAX_PAGES = 100
# A list is asked for again after this long, since a notice of change can be lost.
LIST_SECONDS = 60.0
RETRY_SECONDS = 5.0


@dataclass(eq=False, repr=False)
class Server:
    """What all the connections to one server have in common."""

    name: str
    config: ServerConfig
    timeout: float
    slots: asyncio.Semaphore
    make_tool: Callable[[Server, types.Tool], Tool]
    links: set[Link] = field(default_factory=set)
    failure: str | None = None
    closed: bool = False

    def forget(self, link: Link) -> None:
        self.links.remove(link)
        self.slots.release()


class Listing(NamedTuple):
    asked_at: float = -inf
    lasts: float = 0.0
    link: Link | None = None
    tools: tuple[Tool, ...] = ()
    definitions: tuple[types.Tool, ...] = ()
    failed: bool = False


class Connection:
    """The way to one server, for every request or for just one."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.listing = Listing()
        self._link: Link | None = None
        self._closed = False
        self._opening = asyncio.Lock()
        self._refreshing = asyncio.Lock()

    def is_current(self, now: float) -> bool:
        """Whether the listing will do for a turn that began at `now`."""
        asked_at, lasts, link, *_ = self.listing
        if link is None:
            return now < asked_at + lasts
        return link.alive and asked_at > max(min(link.changed_at, now), now - lasts)

    @property
    def is_retrying(self) -> bool:
        return self.listing.failed and self._refreshing.locked()

    async def refresh(self, now: float, headers: Mapping[str, str]) -> None:
        """Bring the listing up to date. Turns that ask together share one answer."""
        async with self._refreshing:
            if self.is_current(now):
                return
            try:
                listing = await self._ask(self._list, headers, repeatable=True)
                self.server.failure = None  # First: another thread may read between the two.
                self.listing = listing
            except LimitError:
                raise
            except Exception as error:
                # Failing once, it may be busy. Twice, with no call to keep it busy, it is stuck.
                if self.listing.failed and self._link and not self._link.users:
                    self._link.close()
                self.listing = Listing(perf_counter(), RETRY_SECONDS, failed=True)
                self._report(describe(error))

    async def call(
        self, name: str, arguments: dict[str, Any], headers: Mapping[str, str], meta: Any
    ) -> types.CallToolResult:
        async def send(link: Link, client: Client) -> types.CallToolResult:
            try:
                return await client.call_tool(name, arguments, meta=meta)
            finally:
                # Except on the older stdio, a notice that this call caused can trail its result.
                if link.notifies and (link.modern or self.server.config.url):
                    link.changed_at = perf_counter()

        server = f"The MCP server {self.server.name}"
        try:
            return await self._ask(send, headers, repeatable=False)
        except (Unreachable, LimitError) as error:
            raise ToolError(f"{server} cannot be reached, so nothing ran: {error}.") from error
        except ConnectionClosedError as error:
            raise ToolError(
                f"{server} went away during the call; outcome unknown. "
                "Check whether it took effect before you repeat it."
            ) from error
        except MCPError as error:
            raise ToolError(f"{server} answered with an error: {describe(error)}.") from error
        except ValidationError as error:
            raise ToolError(f"{server}'s reply is not a tool's result; outcome unknown.") from error

    async def close(self) -> None:
        self._closed = True
        if (link := self._link) is not None:
            link.close()
            await asyncio.wait([link.task])

    async def _ask(
        self,
        send: Callable[[Link, Client], Awaitable[T]],
        headers: Mapping[str, str],
        *,
        repeatable: bool,
        last: bool = False,
    ) -> T:
        link = await self._open(headers)
        with link.use(headers):
            try:
                return await send(link, await link.ready())
            except (ConnectionClosedError, SessionNotFoundError) as error:
                link.alive = False
                # A server that has forgotten the session turned the call away without running it.
                if last or not (repeatable or isinstance(error, SessionNotFoundError)):
                    raise
        return await self._ask(send, headers, repeatable=repeatable, last=True)

    async def _open(self, headers: Mapping[str, str]) -> Link:
        server = self.server
        async with self._opening:
            if self._link is not None and self._link.alive:
                return self._link
            try:
                async with asyncio.timeout(server.timeout):
                    await server.slots.acquire()
            except TimeoutError:
                raise LimitError(
                    f"All the connections to the MCP server {server.name} are in use. "
                    "Run fewer requests at once, or raise max_connections"
                ) from None
            if self._closed or server.closed:
                server.slots.release()
                raise Unreachable("it was closed")
            # A shared link speaks for nobody, whoever it was that needed it first.
            own = headers if server.config.per_request else {}
            link = self._link = Link(server.config, own, server.timeout)
            server.links.add(link)
            link.task.add_done_callback(lambda _: server.forget(link), context=Context())
            return link

    async def _list(self, link: Link, client: Client) -> Listing:
        asked_at, lasts, cursor = perf_counter(), LIST_SECONDS, None
        found: dict[str, types.Tool] = {}
        if client.server_capabilities.tools is None:
            return Listing(asked_at, inf, link)
        async with asyncio.timeout(self.server.timeout):
            for _ in range(MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                found.update((tool.name, tool) for tool in page.tools)
                if link.modern and not link.notifies:
                    lasts = min(lasts, page.ttl_ms / 1000)
                if not (cursor := page.next_cursor):
                    break
            else:
                raise Unreachable(f"its list of tools has over {MAX_PAGES} pages")
        definitions, tools = tuple(found.values()), self.listing.tools
        if definitions != self.listing.definitions:
            tools = tuple(self.server.make_tool(self.server, each) for each in definitions)
        return Listing(asked_at, lasts, link, tools, definitions)

    def _report(self, cause: str) -> None:
        server = self.server
        hint = "url and headers" if server.config.url else "command, and its standard error"
        failure = f"The MCP server {server.name} is left out: {cause}. Check its {hint}."
        if failure != server.failure and not (self._closed or server.closed):
            server.failure = failure
            log.warning("%s", failure)
