"""The streams to a server, and the credentials that go with each HTTP request."""

from __future__ import annotations

import json
import re
import ssl
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from contextvars import ContextVar
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any, NamedTuple, TextIO, cast

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.oauth import UserAuth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from ringfence.mcp.client.causes import HttpError, cause_in
from ringfence.mcp.client.config import ServerConfig

MAX_EVENT_BYTES = 64 << 20


class Caller(NamedTuple):
    """Whom a message is sent for. The default is nobody: the config's headers alone.

    Attributes:
        visit: Shows the owner a page that the server asks for, and says whether they went there.
    """

    owner: str | None = None
    headers: tuple[tuple[str, str], ...] = ()
    auth: UserAuth | None = None
    visit: Callable[[str], Awaitable[bool]] | None = None


# The SDK posts each message in its sender's context, so this follows a call to its HTTP request.
sender: ContextVar[Caller | None] = ContextVar("ringfence.mcp", default=None)


class Credentials(httpx2.Auth):
    """Sends each request as its own caller, and keeps the status of one that is refused.

    Attributes:
        status: That of the last POST. The SDK's errors leave it out.
    """

    def __init__(self, *, sse: bool) -> None:
        self.status = 0
        self._sse = sse

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        caller, url = sender.get() or Caller(), request.url
        request.headers.update(dict(caller.headers))
        auth: httpx2.Auth | None = caller.auth
        if url.userinfo and not (auth or "authorization" in httpx2.Headers(caller.headers)):
            auth = httpx2.BasicAuth(url.username, url.password)
        async with aclosing((auth or httpx2.Auth()).async_auth_flow(request)) as flow:
            response = yield await anext(flow)
            with suppress(StopAsyncIteration):
                while True:
                    response = yield await flow.asend(response)
        if self._sse or request.method == "POST":
            await self._check(response)

    async def _check(self, response: httpx2.Response) -> None:
        status = self.status = response.status_code
        if not response.is_error:
            return
        body = await response.aread()
        # These three belong to the protocol, and the SDK acts on them.
        if self._sse or status not in (400, 404, 405):
            raise HttpError(cause_in(response))
        # The protocol says 404 for a forgotten session, but its own sample servers say 400.
        in_session = "mcp-session-id" in response.request.headers
        if status == 400 and in_session and re.search(rb"(?i)session|not initialized", body):
            response.status_code = 404
        elif b'"jsonrpc"' not in body and not (status == 404 and in_session):
            # A gateway's own page. Only the handshake has a use for it.
            method = json.loads(response.request.content).get("method", "")
            if method.startswith(("tools/", "resources/")):
                raise HttpError(cause_in(response))


@asynccontextmanager
async def on_stdio(config: ServerConfig) -> AsyncIterator[Any]:
    program = StdioServerParameters(
        command=config.command, args=list(config.args), env=dict(config.env), cwd=config.cwd
    )
    # A spawn that is cancelled half way leaves its process and pipes behind.
    with anyio.CancelScope(shield=True) as spawning:
        # Not sys.stderr, which notebooks and test runners replace with something fileless.
        async with stdio_client(program, cast("TextIO", sys.__stderr__)) as streams:
            spawning.shield = False
            yield streams


@asynccontextmanager
async def on_http(
    config: ServerConfig, auth: Credentials, tls: ssl.SSLContext, timeout: float, *, sse: bool
) -> AsyncIterator[Any]:
    def new_client(*_: object, **__: object) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=config.headers,
            auth=auth,
            verify=tls,
            # A cookie set on one owner's call would go out with the next owner's.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            timeout=httpx2.Timeout(None, connect=timeout),
        )

    if sse:
        async with sse_client(
            config.url, httpx_client_factory=new_client, max_sse_event_size=MAX_EVENT_BYTES
        ) as streams:
            yield streams
        return
    async with (
        new_client() as http,
        streamable_http_client(
            config.url,
            http_client=http,
            max_sse_event_size=MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams
