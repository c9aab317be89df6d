"""One request's dealings with one server: who it is there, and what a failure tells the model."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, TypeVar

from mcp import Client, MCPError, types
from mcp.client import InputRequiredRoundsExceededError
from mcp.client.oauth import OAuthError, UserAuth
from mcp.shared.exceptions import ConnectionClosedError
from pydantic import ValidationError

from ringfence.context import RequestContext
from ringfence.errors import LimitError, ToolError
from ringfence.mcp.client.causes import Cause, HttpError, Unreachable, cause_of
from ringfence.mcp.client.connection import Connection, Send
from ringfence.mcp.client.link import Link
from ringfence.mcp.client.listing import Listing
from ringfence.mcp.client.pool import Server
from ringfence.mcp.client.sign_in import Pages
from ringfence.mcp.client.transport import Caller, sender

T = TypeVar("T")
_FAILURES = (
    *(Unreachable, LimitError, OAuthError, MCPError),
    *(ValidationError, InputRequiredRoundsExceededError),
)
_UNKNOWN = "outcome unknown. Check whether it took effect before you repeat it."


@dataclass(eq=False, repr=False)
class Visit:
    """It runs on the caller's loop, and hands each step to the manager's through `run`."""

    ctx: RequestContext
    server: Server
    caller: Caller
    find: Callable[[Caller], Awaitable[Connection]]
    run: Callable[[Callable[[], Coroutine[Any, Any, Any]]], Awaitable[Any]]
    pages: Pages | None
    _unvisited: list[str] = field(default_factory=list)

    async def listing(self, now: float) -> Listing:
        async def look() -> Listing:
            return await (await self.find(self.caller)).look(now, self.caller)

        found: Listing = await self.run(look)
        if found.cause and found.cause.needs_sign_in and self.pages:
            try:
                if await self._sign_in(found.cause):
                    now = inf
                    found = await self.run(look)
            except (OAuthError, TimeoutError) as error:
                self.server.report(cause_of(error))
        return found

    async def call(self, name: str, arguments: dict[str, Any], meta: Any) -> types.CallToolResult:
        async def send(link: Link, client: Client) -> types.CallToolResult:
            try:
                return await client.call_tool(name, arguments, meta=meta)
            finally:
                # Except on the older stdio, a notice that this call caused can trail its result.
                if link.notifies and (link.modern or self.server.config.url):
                    link.changed_at = perf_counter()

        result = await self._ask(send, repeatable=False)
        if self._unvisited:
            result.content.append(types.TextContent(text=self._wanted()))
        return result

    async def read(self, uri: str, meta: Any) -> types.ReadResourceResult:
        async def send(_: Link, client: Client) -> types.ReadResourceResult:
            return await client.read_resource(uri, meta=meta)

        return await self._ask(send, repeatable=True)

    async def _ask(self, send: Send[T], *, repeatable: bool) -> T:
        loop = asyncio.get_running_loop()

        async def visit(url: str) -> bool:
            # Back on the caller's loop, where the application expects its callback.
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(self._show(url), loop)
            )

        async def ask() -> T:
            connection, caller = await self.find(self.caller), self.caller._replace(visit=visit)
            return await connection.ask(send, caller, repeatable=repeatable)

        # Twice at most: to sign in, and then to grant a scope.
        sign_ins = 2
        failure: Exception
        while True:
            try:
                value: T = await self.run(ask)
                return value
            except _FAILURES as error:
                cause, failure = cause_of(error), error
            try:
                if not (cause.needs_sign_in and sign_ins and await self._sign_in(cause)):
                    break
            except (OAuthError, TimeoutError) as error:
                failure = error
                break
            sign_ins -= 1
        if self._unvisited:
            raise ToolError(self._wanted(cause.text if cause.needs_sign_in else "")) from failure
        raise ToolError(f"The MCP server {self.server.name}{_explained(failure)}") from failure

    async def _sign_in(self, cause: Cause) -> bool:
        async def start(auth: UserAuth) -> str:
            sender.set(self.caller)
            async with asyncio.timeout(self.server.timeout):
                # The owner stands for the session: only their own request can finish it.
                begun = await auth.start_authorization(cause.challenge, session_id=auth.user_id)
            return begun.url

        if cause.oauth and (auth := self.caller.auth):
            scopes = cause.challenge.scopes if cause.challenge else ()
            return await self._show(scopes, lambda: self.run(partial(start, auth)))
        return all([await self._show(url) for url in cause.urls]) and bool(cause.urls)

    async def _show(self, topic: Any, make: Callable[[], Awaitable[str]] | None = None) -> bool:
        async def url() -> str:
            return await make() if make else str(topic)

        if self.pages and await self.pages.show(self.ctx, self.server.name, topic, url):
            return True
        self._unvisited.append("" if self.pages else await url())
        return False

    def _wanted(self, why: str = "") -> str:
        urls = " and ".join(dict.fromkeys(self._unvisited))
        fix = "They have been given the page" if self.pages else f"Ask them to open {urls} now"
        needs = f"The MCP server {self.server.name} needs the user to sign in first"
        return f"{needs}{why and ': '}{why}. {fix}. Try again once they have been there."


def _explained(error: Exception) -> str:
    cause = cause_of(error)
    if isinstance(error, LimitError):
        return f" cannot be reached, so nothing ran: {error}."
    if isinstance(error, Unreachable) and not (cause.denied or cause.status == 429):
        return f" cannot be reached, so nothing ran: {cause.text}."
    if isinstance(error, HttpError) and (cause.status >= 500 or cause.status == 408):
        return f" failed: {cause.text}; {_UNKNOWN}"
    if isinstance(error, Unreachable | OAuthError):
        return f" refused the call, so nothing ran: {cause.text}."
    if isinstance(error, ConnectionClosedError):
        return f" went away during the call; {_UNKNOWN}"
    if isinstance(error, MCPError):
        return f" answered with an error: {cause.text}."
    return f"'s reply is not a tool's result; {_UNKNOWN}"
