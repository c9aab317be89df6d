"""`McpManager`: other servers' tools, for any number of agents at once."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from fnmatch import fnmatchcase
from inspect import isawaitable
from time import perf_counter
from typing import Any, Self, TypeAlias

from mcp import types
from pydantic_core import to_json

from ringfence._runtime.checks import check_limit
from ringfence.context import RequestContext, RequestVar, current_context
from ringfence.errors import UsageError
from ringfence.mcp import config
from ringfence.mcp.background import Background
from ringfence.mcp.connection import Connection, Server
from ringfence.mcp.convert import RemoteTool, result_text, tool_name
from ringfence.tools import Tool

Identity: TypeAlias = Callable[
    [RequestContext, str], Mapping[str, Any] | Awaitable[Mapping[str, Any] | None] | None
]
log = logging.getLogger("ringfence")
CALL_SECONDS = 300.0
_LIMITS = ("max_calls", "min_interval", "timeout", "serial", "needs_approval")


class McpManager:
    """A toolset of MCP servers. One manager serves every thread, event loop and request.

    `with` or `async with` connects to the servers, and stops them at the end. Otherwise it connects
    on first use, and lasts until `close()` or the end of the program.

    Args:
        servers: The usual `mcpServers` mapping, with or without that outer key. A server with
            `"perRequest": true` gets one connection for each request.
        limits: Options of `@tool` by pattern, as in `{"mcp__git__*": {"needs_approval": True}}`.
            Later patterns win. A call's `timeout` is 300 seconds unless it is set here.
        headers: `fn(ctx, server)` gives HTTP headers for one call, such as its owner's token.
        meta: `fn(ctx, server)` gives the `_meta` of one call, on either transport.
        connect_timeout: Seconds for a server to start, to list its tools, or to have a free
            connection.
        max_connections: The most connections to one `perRequest` server. Further requests wait.
    """

    def __init__(
        self,
        servers: Mapping[str, Any],
        *,
        limits: Mapping[str, Mapping[str, Any]] | None = None,
        headers: Identity | None = None,
        meta: Identity | None = None,
        connect_timeout: float = 30.0,
        max_connections: int = 64,
    ) -> None:
        check_limit("connect_timeout", connect_timeout or -1, whole=False)
        check_limit("max_connections", max_connections or 0, least=1)
        if not all(fn is None or callable(fn) for fn in (headers, meta)):
            raise UsageError(
                "headers and meta are functions of (ctx, server). Fixed headers go in the config."
            )
        if not isinstance(limits, Mapping | None):
            raise UsageError('limits maps patterns to options: {"mcp__*": {"max_calls": 1}}.')
        self._limits = tuple(_checked(*each) for each in (limits or {}).items())
        self._headers = headers
        self._meta = meta
        self._servers = tuple(
            Server(name, entry, connect_timeout, asyncio.Semaphore(max_connections), self._tool)
            for name, entry in config.parse(servers).items()
        )
        self._shared = {s: Connection(s) for s in self._servers if not s.config.per_request}
        self._own = RequestVar("mcp_connections", shared=True, factory=self._for_request)
        self._background = Background(self._wind_down)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """A manager for the servers in a JSON file. It takes the constructor's options."""
        return cls(config.read(path), **options)

    @property
    def failures(self) -> Mapping[str, str]:
        """Why each server that is left out at present is left out, by its name."""
        return {s.name: failure for s in self._servers if (failure := s.failure)}

    async def get_tools(self, ctx: RequestContext) -> tuple[Tool, ...]:
        """The tools of every server that works. An agent calls this before each turn.

        Raises:
            LimitError: A `perRequest` server had no free connection in time.
        """
        ctx.require_open()
        self._background.require_usable()
        now = perf_counter()
        connections = [self._connection(ctx, server) for server in self._servers]
        awaited = []
        for each in connections:
            if not (each.is_current(now) or each.is_retrying):
                own = each.server.config.per_request
                headers = await self._headers_for(ctx, each.server) if own else {}
                failed = each.listing.failed
                job = self._background.submit(each.refresh, now, headers)
                if not failed:  # A server that is down must not hold up every turn.
                    awaited.append(job)
        if awaited:
            await asyncio.gather(*map(asyncio.wrap_future, awaited))
        return tuple(tool for each in connections for tool in each.listing.tools)

    def close(self) -> None:
        """End every connection, and wait for the servers' processes to exit."""
        self._background.close()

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

    def _connect(self) -> list[Future[None]]:
        self._background.require_usable()
        submit = self._background.submit
        return [submit(each.refresh, perf_counter(), {}) for each in self._shared.values()]

    def _entered(self) -> Self:
        # A misspelt pattern would let a tool run without the approval that was meant for it.
        if len(self._shared) == len(self._servers) and not self.failures:
            known = [
                (s.name, d.name) for s, c in self._shared.items() for d in c.listing.definitions
            ]
            for pattern, _ in self._limits:
                if not any(_matches(pattern, *names) for names in known):
                    log.warning("No MCP tool matches %r in limits. Check its spelling.", pattern)
        return self

    async def _wind_down(self) -> None:
        for server in self._servers:
            server.closed = True
            for link in server.links:
                link.close()

    def _connection(self, ctx: RequestContext, server: Server) -> Connection:
        return self._shared.get(server) or self._own.get(ctx=ctx)[server]

    def _for_request(self) -> Mapping[Server, Connection]:
        connections = {s: Connection(s) for s in self._servers if s.config.per_request}

        async def close_all() -> None:
            await asyncio.gather(*(each.close() for each in connections.values()))

        async def finished(job: Future[None]) -> None:
            await asyncio.shield(asyncio.wrap_future(job))

        def release() -> Awaitable[None] | None:
            # Begun at once, since the request's own loop may end before it runs anything more.
            try:
                return finished(self._background.submit(close_all))
            except UsageError:  # The manager has closed them already.
                return None

        current_context().on_close(release)
        return connections

    def _tool(self, server: Server, remote: types.Tool) -> Tool:
        async def call(ctx: RequestContext, arguments: dict[str, Any]) -> str:
            headers = await self._headers_for(ctx, server)
            meta = await self._meta_for(ctx, server)
            connection = self._connection(ctx, server)
            job = self._background.submit(connection.call, remote.name, arguments, headers, meta)
            return result_text(await asyncio.wrap_future(job))

        options: dict[str, Any] = {"timeout": CALL_SECONDS}
        for pattern, limits in self._limits:
            if _matches(pattern, server.name, remote.name):
                options.update(limits)
        return RemoteTool(
            call,
            name=tool_name(server.name, remote.name),
            description=remote.description or remote.title,
            # Some providers refuse an object that has no `properties`.
            parameters={"type": "object", "properties": {}, **remote.input_schema},
            **options,
        )

    async def _headers_for(self, ctx: RequestContext, server: Server) -> Mapping[str, str]:
        headers = await _identity(self._headers if server.config.url else None, ctx, server)
        config.check_headers(headers)
        return headers

    async def _meta_for(self, ctx: RequestContext, server: Server) -> dict[str, Any] | None:
        meta = await _identity(self._meta, ctx, server)
        try:
            to_json(meta)  # What the SDK cannot write ends the connection, for every request.
        except ValueError:
            raise UsageError("meta must return JSON values, with text that is Unicode.") from None
        return meta or None


async def _identity(fn: Identity | None, ctx: RequestContext, server: Server) -> dict[str, Any]:
    found = fn(ctx, server.name) if fn else None
    return dict((await found if isawaitable(found) else found) or {})


def _matches(pattern: str, server: str, name: str) -> bool:
    # Both forms, so that a tool whose name had to be changed does not slip past its limits.
    forms = (f"mcp__{server}__{name}", tool_name(server, name))
    return any(fnmatchcase(form, pattern) for form in forms)


def _checked(pattern: str, limits: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    if not (isinstance(limits, Mapping) and all(key in _LIMITS for key in limits)):
        raise UsageError(f"limits[{pattern!r}] must be a dict of these: {', '.join(_LIMITS)}.")
    Tool(_identity, parameters={}, **limits)  # A bad value fails now, not when a server connects.
    return pattern, dict(limits)
