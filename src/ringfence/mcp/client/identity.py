"""What a request shows a server of itself: headers, `_meta` and OAuth tokens."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any, TypeAlias

from mcp.client.oauth import OAuthApp
from pydantic_core import to_json

from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.mcp.client.config import check_headers
from ringfence.mcp.client.link import Endpoint
from ringfence.mcp.client.transport import Caller

Lookup: TypeAlias = Callable[
    [RequestContext, str], Mapping[str, Any] | Awaitable[Mapping[str, Any] | None] | None
]


@dataclass(frozen=True, repr=False)
class Identity:
    headers: Lookup | None
    meta: Lookup | None
    oauth: OAuthApp | None

    def __post_init__(self) -> None:
        if not all(fn is None or callable(fn) for fn in (self.headers, self.meta)):
            raise UsageError(
                "headers and meta are functions of (ctx, server). Fixed headers go in the config."
            )
        if not isinstance(self.oauth, OAuthApp | None):
            raise UsageError("oauth must be an OAuthApp, from mcp.client.oauth.")

    def varies(self, server: Endpoint) -> bool:
        """Whether owners may differ in the server's eyes."""
        return bool(server.config.url and (self.headers or self.oauth))

    async def caller(self, ctx: RequestContext, server: Endpoint) -> Caller:
        if not self.varies(server):
            return Caller(ctx.owner)
        headers, auth = await _looked_up(self.headers, ctx, server), None
        check_headers(headers)
        has_key = "authorization" in map(str.lower, (*headers, *server.config.headers))
        if self.oauth and ctx.owner and not has_key:
            auth = self.oauth.auth(server.config.url, user_id=ctx.owner)
        return Caller(ctx.owner, tuple(headers.items()), auth)

    async def meta_for(self, ctx: RequestContext, server: Endpoint) -> dict[str, Any] | None:
        meta = await _looked_up(self.meta, ctx, server)
        try:
            to_json(meta)  # What the SDK cannot write ends the connection, for every request.
        except ValueError:
            raise UsageError("meta must return JSON values, with text that is Unicode.") from None
        return meta or None


async def _looked_up(fn: Lookup | None, ctx: RequestContext, server: Endpoint) -> dict[str, Any]:
    found = fn(ctx, server.name) if fn else None
    return dict((await found if isawaitable(found) else found) or {})
