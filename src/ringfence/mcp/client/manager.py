"""`McpManager`: other servers' tools, for any number of agents at once."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future, wait
from functools import partial
from time import perf_counter
from typing import Any, Self, TypeVar

from mcp.client.oauth import OAuthApp, OAuthError

from ringfence._runtime.checks import check_limit
from ringfence._runtime.host import LoopHost
from ringfence.context import RequestContext, RequestVar, current_context
from ringfence.errors import UsageError
from ringfence.mcp.client import config
from ringfence.mcp.client.calls import Visit
from ringfence.mcp.client.causes import Cause, cause_of
from ringfence.mcp.client.connection import Connection
from ringfence.mcp.client.identity import Identity, Lookup
from ringfence.mcp.client.listing import Listing
from ringfence.mcp.client.owners import Owners
from ringfence.mcp.client.pool import Server
from ringfence.mcp.client.remote import Limits, matches
from ringfence.mcp.client.sign_in import Pages, SignIn
from ringfence.mcp.client.toolset import Tools
from ringfence.mcp.client.transport import Caller, sender
from ringfence.tools import Tool

T = TypeVar("T")
log = logging.getLogger("ringfence")


class McpManager:
    """A toolset of MCP servers. One manager serves every thread, event loop and request.

    `with` or `async with` connects to the servers, and stops them at the end. Otherwise it connects
    on first use, and lasts until `close()` or the end of the program.

    Args:
        servers: The usual `mcpServers` mapping, with or without that outer key. A server with
            `"perRequest": true` gets one connection for each request.
        limits: Options of `@tool` by pattern, as in `{"mcp__git__*": {"needs_approval": True}}`.
            Later patterns win. A value may be a function of the tool's annotations. A call's
            `timeout` is 300 seconds unless it is set here.
        headers: `fn(ctx, server)` gives HTTP headers, such as the owner's token, for one call or
            one listing.
        meta: `fn(ctx, server)` gives the `_meta` of one call, on either transport.
        oauth: The SDK's `OAuthApp`. Each owner signs in through it, and has tokens of their own.
        sign_in: `fn(ctx, server, url)` is told of a page that the owner has to visit. If it waits
            until they have, and returns `True`, the work goes on.
        connect_timeout: Seconds for a server to start, to list its tools, to have a free
            connection, or to end its `Retry-After`.
        max_connections: The most connections of owners or requests to one server.
    """

    def __init__(
        self,
        servers: Mapping[str, Any],
        *,
        limits: Mapping[str, Mapping[str, Any]] | None = None,
        headers: Lookup | None = None,
        meta: Lookup | None = None,
        oauth: OAuthApp | None = None,
        sign_in: SignIn | None = None,
        connect_timeout: float = 30.0,
        max_connections: int = 64,
    ) -> None:
        check_limit("connect_timeout", connect_timeout or -1, whole=False)
        check_limit("max_connections", max_connections or 0, least=1)
        if not (sign_in is None or callable(sign_in)):
            raise UsageError("sign_in must be a function of (ctx, server, url).")
        self._identity = Identity(headers, meta, oauth)
        self._limits = Limits(limits)
        self._pages = Pages(sign_in) if sign_in else None
        self._tools = Tools(self._limits, self._identity, self._visit)
        entries, self._invalid = config.parse(servers)
        for failure in self._invalid.values():
            log.warning("%s", failure)
        slots = partial(asyncio.Semaphore, max_connections)
        self._servers = tuple(
            Server(name, entry, connect_timeout, bool(sign_in), slots(), self._tools.make)
            for name, entry in entries.items()
        )
        self._owners = {s: Owners(s) for s in self._servers if not s.config.per_request}
        self._own = RequestVar("mcp_connections", shared=True, factory=self._for_request)
        # The SDK's client hangs if it is used from a second loop. Jobs get time to end with an
        # error of their own, since cancelling one would cancel its caller too.
        self._host = LoopHost("ringfence-mcp", wind_down=self._wind_down, grace=15)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """A manager for the servers in an editor's file. It takes the constructor's options."""
        return cls(config.read(path), **options)

    @property
    def failures(self) -> Mapping[str, str]:
        """Why each server that cannot list its tools at present cannot, by its name."""
        return self._invalid | {s.name: why for s in self._servers if (why := s.failure)}

    async def get_tools(self, ctx: RequestContext) -> tuple[Tool, ...]:
        """This owner's tools, from every server that works. An agent calls this before each turn.

        Raises:
            LimitError: A server had no free connection in time.
        """
        ctx.require_open()
        self._require_usable()
        now = perf_counter()
        listings = {server: self._at_hand(ctx, server, now) for server in self._servers}
        if due := [server for server, listing in listings.items() if listing is None]:
            asked = await asyncio.gather(*(self._listing(ctx, server, now) for server in due))
            listings.update(zip(due, asked, strict=True))
        offered = (self._tools.offered(ctx, s, found) for s, found in listings.items() if found)
        return tuple(tool for tools in offered for tool in tools)

    async def finish_sign_in(self, ctx: RequestContext, url: str) -> None:
        """Store the owner's tokens, from the URL that their browser came back to.

        Any worker that shares the `OAuthApp`'s store may call it.

        Raises:
            UsageError: The sign-in was declined, has expired, or is another owner's.
        """
        oauth, owner = self._identity.oauth, ctx.owner
        if oauth is None or not owner:
            raise UsageError("A sign-in needs McpManager(oauth=) and RequestContext(owner=).")

        async def finish() -> None:
            sender.set(Caller(owner))
            await oauth.finish_authorization(str(url), user_id=owner, session_id=owner)

        try:
            await self._run(finish)
        except OAuthError as error:
            raise UsageError(f"The sign-in failed: {cause_of(error).text}. Start again.") from error

    def close(self) -> None:
        """End every connection, and wait for the servers' processes to exit."""
        self._host.close()

    async def aclose(self) -> None:
        """`close`, without blocking the event loop."""
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        try:
            wait(self._connect())
        except BaseException:
            self.close()
            raise
        return self._entered()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.gather(*map(asyncio.wrap_future, self._connect()))
        except BaseException:
            await self.aclose()
            raise
        return self._entered()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _require_usable(self) -> None:
        if self._host.closed:
            raise UsageError("This McpManager is closed. Use it in its `with`, or make another.")
        if self._host.inherited:
            raise UsageError("This McpManager was started before a fork. Make one in each process.")

    def _submit(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        self._require_usable()
        return self._host.submit(job)

    def _run(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Awaitable[T]:
        return asyncio.wrap_future(self._submit(job))

    def _connect(self) -> list[Future[None]]:
        self._require_usable()
        now, varies = perf_counter(), self._identity.varies
        return [
            self._submit(partial(owners.shared.refresh, now, Caller(), trial=varies(server)))
            for server, owners in self._owners.items()
        ]

    def _entered(self) -> Self:
        # A misspelt pattern would let a tool run without the approval that was meant for it.
        listings = {s.name: owners.shared.listing for s, owners in self._owners.items()}
        complete = len(listings) == len(self._servers) and Listing() not in listings.values()
        if complete and not self.failures:
            known = [(s, d.name) for s, found in listings.items() for d in found.offer.definitions]
            for pattern in self._limits.patterns:
                if not any(matches(pattern, *names) for names in known):
                    log.warning("No MCP tool matches %r in limits. Check its spelling.", pattern)
        return self

    async def _wind_down(self) -> None:
        for server in self._servers:
            server.close()

    def _at_hand(self, ctx: RequestContext, server: Server, now: float) -> Listing | None:
        """The listing, if it can be had without a trip to the manager's loop."""
        if self._identity.varies(server):
            return None
        owners = self._owners.get(server)
        connection = owners.shared if owners else self._own.get(ctx=ctx)[server]
        current, listing = connection.is_current(now), connection.listing
        return listing if current and not (listing.cause and listing.cause.denied) else None

    async def _listing(self, ctx: RequestContext, server: Server, now: float) -> Listing:
        try:
            visit = await self._visit(ctx, server)
        except Exception as error:
            if server.config.per_request:
                raise
            # An owner with no key may never call this server. A call would get the error.
            visit = await self._visit(ctx, server, Caller())
            if (listing := await visit.listing(now)).cause:
                server.report(Cause(f"headers= failed with {type(error).__name__}"))
            return listing
        return await visit.listing(now)

    async def _visit(
        self, ctx: RequestContext, server: Server, caller: Caller | None = None
    ) -> Visit:
        caller = caller or await self._identity.caller(ctx, server)
        found = self._owners.get(server) or self._own.get(ctx=ctx)[server]
        return Visit(ctx, server, caller, found.find, self._run, self._pages)

    def _for_request(self) -> Mapping[Server, Connection]:
        connections = {s: Connection(s) for s in self._servers if s.config.per_request}

        async def close_all() -> None:
            await asyncio.gather(*(each.close() for each in connections.values()))

        async def finished(job: Future[None]) -> None:
            await asyncio.shield(asyncio.wrap_future(job))

        def release() -> Awaitable[None] | None:
            # Begun at once, since the request's own loop may end before it runs anything more.
            try:
                return finished(self._submit(close_all))
            except UsageError:  # The manager has closed them already.
                return None

        current_context().on_close(release)
        return connections
