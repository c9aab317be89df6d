"""One connection to a server, from its handshake to its end. It lives on the manager's loop."""

from __future__ import annotations

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import Context, ContextVar
from http.cookiejar import CookieJar, DefaultCookiePolicy
from math import inf
from time import perf_counter
from typing import Any, TextIO, cast

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ringfence.mcp.config import ServerConfig

MAX_EVENT_BYTES = 64 << 20
# The SDK posts each message in its sender's context, so this follows a call to its HTTP request.
_call_headers: ContextVar[Mapping[str, str] | None] = ContextVar("ringfence.mcp", default=None)


class Unreachable(Exception):
    """No connection could be made, so nothing was sent."""


class Link:
    """One task enters and leaves the SDK's client, as the SDK requires. Any task may use it.

    Attributes:
        alive: New calls may use it.
        users: How many calls are using it.
        changed_at: When the tool list may last have changed.
        notifies: The server has undertaken to say when its tools change.
    """

    def __init__(self, config: ServerConfig, headers: Mapping[str, str], timeout: float) -> None:
        self.alive = True
        self.users = 0
        self.changed_at = -inf
        self.notifies = self.modern = False
        self._config = config
        self._headers = headers
        self._timeout = timeout
        self._client: Client | None = None
        self._problem = "it was closed"
        self._status = ""
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        # An empty Context: the connection must not keep the request that happened to open it.
        self.task = asyncio.create_task(self._own(), context=Context())

    async def ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise Unreachable(self._problem)
        return self._client

    @contextmanager
    def use(self, headers: Mapping[str, str]) -> Iterator[None]:
        """Send this task's messages with these headers, and keep the link open meanwhile."""
        self.users += 1
        token = _call_headers.set(headers)
        try:
            yield
        finally:
            _call_headers.reset(token)
            self.users -= 1
            # One call's broken stream retires the link, but other owners' calls may still finish.
            if not (self.alive or self.users):
                self.close()

    def close(self) -> None:
        self.alive = False
        self._scope.cancel()

    async def _own(self) -> None:
        try:
            with self._scope:
                await self._connect()
            if anyio.current_time() >= self._scope.deadline:
                self._problem = f"it did not answer within {self._timeout:g} s"
        except Exception as error:
            self._problem = describe(error) + self._status
        finally:
            self.alive = False
            self._settled.set()

    async def _connect(self) -> None:
        # Only the older handshake gives an HTTP client a session of its own.
        own_session = self._config.per_request and self._config.url
        first, second = ("legacy", "auto") if own_session else ("auto", "legacy")
        try:
            await self._serve(first)
        except* MCPError:  # Some older servers exit when asked which revisions they speak.
            if self._client is None:
                await self._serve(second)

    async def _serve(self, mode: str) -> None:
        sink, source = anyio.create_memory_object_stream[Any]()
        async with (
            sink,
            source,
            self._transport() as (read, write),
            anyio.create_task_group() as tg,
        ):

            async def relay() -> None:
                # The SDK tells nobody that a server has gone, and hands on notices out of order.
                with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for item in read:
                        method = getattr(getattr(item, "message", None), "method", None)
                        if method == "notifications/tools/list_changed":
                            self.changed_at = perf_counter()
                        await sink.send(item)
                if self._client is not None:
                    self.close()

            tg.start_soon(relay)
            streams = nullcontext((source, write))
            client = Client(streams, mode=mode, cache=None, validate_tool_results=False)
            async with client, AsyncExitStack() as stack:
                tools = client.server_capabilities.tools
                self.modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
                self.notifies = bool(tools and tools.list_changed)
                notices = None
                if self.modern and self.notifies:  # Since 2026, notices must be asked for.
                    self.notifies = False
                    with suppress(Exception):
                        notices = await stack.enter_async_context(
                            client.listen(tools_list_changed=True)
                        )
                        self.notifies = bool(notices.honored.tools_list_changed)
                self._scope.deadline = inf
                self._client = client
                self._settled.set()
                if notices is not None:
                    with suppress(Exception):
                        async for _ in notices:
                            pass  # The relay has noted it.
                    self.notifies, self.changed_at = False, perf_counter()
                await anyio.sleep_forever()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        config = self._config
        if config.command:
            program = StdioServerParameters(
                command=config.command, args=list(config.args), env=dict(config.env), cwd=config.cwd
            )
            # A spawn that is cancelled half way leaves its process and pipes behind.
            with anyio.CancelScope(shield=True) as spawning:
                # Not sys.stderr, which notebooks and test runners replace with something fileless.
                async with stdio_client(program, cast("TextIO", sys.__stderr__)) as streams:
                    spawning.shield = False
                    yield streams
            return

        async def identify(request: httpx2.Request) -> None:
            headers = _call_headers.get()
            request.headers.update(self._headers if headers is None else headers)

        async def note(response: httpx2.Response) -> None:
            # The SDK's error leaves out the status, which is what tells a wrong key from a crash.
            self._status = f" (HTTP {response.status_code})" if response.is_error else ""
            # The protocol says 404 for a forgotten session, but its own sample servers say 400.
            if (
                response.status_code == 400
                and "mcp-session-id" in response.request.headers
                and re.search(rb"(?i)session|not initialized", await response.aread())
            ):
                response.status_code = 404

        http = httpx2.AsyncClient(
            headers=config.headers,
            # A cookie set on one owner's call would go out with the next owner's.
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=())),
            event_hooks={"request": [identify], "response": [note]},
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            timeout=httpx2.Timeout(None, connect=self._timeout),
        )
        transport = streamable_http_client(
            config.url,
            http_client=http,
            max_sse_event_size=MAX_EVENT_BYTES,
            keep_open_on_network_error=True,
        )
        async with http, transport as streams:
            yield streams


def describe(error: BaseException) -> str:
    """The cause in a few words. Other errors show only their type: their text may hold a key."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    known = isinstance(error, MCPError | OSError | Unreachable)
    text = ((known and str(error)) or type(error).__name__)[:1000].rstrip(".")
    return "".join(c if c.isprintable() else " " for c in text)  # It may reach a terminal.
