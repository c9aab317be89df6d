"""The tools that stand for a server's own, and the one that reads what they link to."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from mcp import types

from ringfence.context import RequestContext, RequestVar
from ringfence.errors import ToolError
from ringfence.mcp.client.calls import Visit
from ringfence.mcp.client.identity import Identity
from ringfence.mcp.client.listing import READER, Listing, Offer
from ringfence.mcp.client.pool import Server
from ringfence.mcp.client.remote import Limits, tool_name
from ringfence.mcp.client.results import Part, joined, resource_part, result_value
from ringfence.tools import Tool

MAX_LINKS = 1000


class Tools:
    """Makes the tools. A request may read only the resources that its own results linked to."""

    def __init__(
        self,
        limits: Limits,
        identity: Identity,
        visit: Callable[[RequestContext, Server], Awaitable[Visit]],
    ) -> None:
        self._limits = limits
        self._identity = identity
        self._visit = visit
        self._links: RequestVar[dict[Server, dict[str, None]]] = RequestVar(
            "mcp_links", shared=True, factory=dict
        )

    def make(self, server: Server, offer: Offer) -> tuple[Tool, ...]:
        """A tool for each definition, and then the reader if the server has resources."""
        make = partial(self._limits.tool, server.name, instructions=offer.instructions)
        reader = tool_name(server.name, READER) if offer.readable else ""
        tools = [make(d, partial(self._call, server, d.name, reader)) for d in offer.definitions]
        if offer.readable:
            definition = types.Tool(
                name=READER,
                description=f"Read a resource that a result from {server.name} linked to.",
                input_schema={"properties": {"uri": {"type": "string"}}, "required": ["uri"]},
                annotations=types.ToolAnnotations(read_only_hint=True),
            )
            tools.append(make(definition, partial(self._read, server)))
        return tuple(tools)

    def offered(self, ctx: RequestContext, server: Server, listing: Listing) -> tuple[Tool, ...]:
        """The reader is left out until there is something to read."""
        if listing.offer.readable and server not in self._links.get(ctx=ctx):
            return listing.tools[:-1]
        return listing.tools

    async def _call(
        self, server: Server, name: str, reader: str, ctx: RequestContext, arguments: dict[str, Any]
    ) -> str | list[Part]:
        visit = await self._visit(ctx, server)
        result = await visit.call(name, arguments, await self._identity.meta_for(ctx, server))
        if uris := [block.uri for block in result.content if block.type == "resource_link"]:
            links = self._links.get(ctx=ctx).setdefault(server, {})
            links.update(dict.fromkeys(uris))
            for old in list(links)[:-MAX_LINKS]:
                links.pop(old, None)
        return result_value(result, reader)

    async def _read(
        self, server: Server, ctx: RequestContext, arguments: dict[str, Any]
    ) -> str | list[Part]:
        if (uri := arguments["uri"]) not in self._links.get(ctx=ctx).get(server, ()):
            raise ToolError(f"No recent result linked to {uri!r:.200}. Copy the uri from one.")
        visit = await self._visit(ctx, server)
        result = await visit.read(uri, await self._identity.meta_for(ctx, server))
        return joined([resource_part(each) for each in result.contents])
