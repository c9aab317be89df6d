"""One connection to a server, from its handshake to its end. It lives on the manager's loop."""

from __future__ import annotations

import asyncio
import logging
import ssl
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext, suppress
from contextvars import Context
from dataclasses import dataclass, replace
from importlib.metadata import version
from math import inf
from time import perf_counter
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client import ClientRequestContext, MCPMessage, SendNext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from ringfence.mcp.client.causes import Cause, HttpError, Unreachable, cause_of, is_page
from ringfence.mcp.client.config import ServerConfig
from ringfence.mcp.client.listing import sifted
from ringfence.mcp.client.results import mend
from ringfence.mcp.client.transport import Caller, Credentials, on_http, on_stdio, sender

log = logging.getLogger("ringfence")


@dataclass(eq=False, repr=False)
class Endpoint:
    """What every link to one server needs.

    Attributes:
        has_pages: The application can show an owner a page.
    """

    name: str
    config: ServerConfig
    timeout: float
    has_pages: bool

    def __post_init__(self) -> None:
        self.client_info = types.Implementation(name="ringfence", version=version("ringfence"))
        self._tls: ssl.SSLContext | None = None

    def tls(self) -> ssl.SSLContext:
        """Made once: it takes 20 ms, which is too long for each owner."""
        self._tls = self._tls or httpx2.create_ssl_context()
        return self._tls


class Link:
    """One task enters and leaves the SDK's client, as the SDK requires. Any task may use it.

    Attributes:
        alive: New calls may use it.
        users: The calls that are using it.
        used_at: When the last of them ended.
        spare: It may be closed while idle, to make room for another owner's.
        changed_at: When the tool list may last have changed.
        notifies: The server has undertaken to say when its tools change.
    """

    def __init__(self, server: Endpoint, opener: Caller, *, spare: bool = False) -> None:
        self.alive, self.spare = True, spare
        self.users: list[Caller] = []
        self.changed_at = self.used_at = -inf
        self.notifies = self.modern = False
        self._server = server
        self._client: Client | None = None
        self._cause = Cause("it was closed")
        self._askers: dict[Any, Caller | None] = {}
        self._settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + server.timeout)
        # An empty Context: the connection must not keep the request that happened to open it.
        self.task = asyncio.create_task(self._own(opener._replace(visit=None)), context=Context())

    async def ready(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise Unreachable(self._cause)
        return self._client

    @contextmanager
    def use(self, caller: Caller) -> Iterator[None]:
        """Send this task's messages as this caller, and keep the link open meanwhile."""
        self.users.append(caller)
        token = sender.set(caller)
        try:
            yield
        finally:
            sender.reset(token)
            self.users.remove(caller)
            self.used_at = perf_counter()
            if not self.alive:
                self.retire()

    def retire(self) -> None:
        """Take no new calls. Those under way, which may be other owners', can still finish."""
        self.alive = False
        if not self.users:
            self.close()

    def close(self) -> None:
        self.alive = False
        self._scope.cancel()

    async def _own(self, opener: Caller) -> None:
        sender.set(opener)
        try:
            with self._scope:
                await self._connect()
            if anyio.current_time() >= self._scope.deadline:
                self._cause = Cause(f"it did not answer within {self._server.timeout:g} s")
        finally:
            self.alive = False
            self._settled.set()

    async def _connect(self) -> None:
        config = self._server.config
        # Only the older handshake gives an HTTP client a session of its own.
        modes = ["legacy", "auto"] if config.per_request and config.url else ["auto", "legacy"]
        for mode in ["sse"] if config.type == "sse" else [*modes, "sse"]:
            guess = mode == "sse" and config.type != "sse"
            # A server on the oldest transport turns away a POST to its address.
            if guess and self._cause.status not in (400, 404, 405):
                return
            auth = Credentials(sse=mode == "sse")
            try:
                await self._serve(mode, auth)
            except Exception as error:
                cause = cause_of(error)
                if not cause.status and auth.status >= 400:
                    cause = Cause(f"{cause.text} (HTTP {auth.status})", auth.status, 0, cause.urls)
                if not guess or cause.denied:
                    self._cause = cause
                # Some older servers exit or fail when asked which revisions they speak.
                answered = ExceptionGroup("", [error]).subgroup((MCPError, HttpError))
                if self._client or not answered or cause.wait or cause.status in (401, 429):
                    return

    async def _serve(self, mode: str, auth: Credentials) -> None:
        server, sse = self._server, mode == "sse"
        if server.config.command:
            transport = on_stdio(server.config)
        else:
            transport = on_http(server.config, auth, server.tls(), server.timeout, sse=sse)
        sink, source = anyio.create_memory_object_stream[Any]()
        async with sink, source, transport as (read, write), anyio.create_task_group() as tg:
            tg.start_soon(self._relay, read, sink)
            client = Client(
                nullcontext((source, write)),
                mode="legacy" if sse else mode,
                cache=None,
                validate_tool_results=False,
                client_info=server.client_info,
                middleware=[self._adjust],
                elicitation_callback=self._visit,
                elicitation_capabilities=types.ElicitationCapability(
                    url=types.UrlElicitationCapability()
                ),
            )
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

    async def _relay(self, read: Any, sink: Any) -> None:
        # The SDK tells nobody that a server has gone, and hands on notices out of order.
        with sink, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in read:
                message: Any = getattr(item, "message", None)
                method = getattr(message, "method", None)
                if method == "notifications/tools/list_changed":
                    self.changed_at = perf_counter()
                elif method == "elicitation/create" and hasattr(message, "id"):
                    # On HTTP it comes in the response to the call that caused it.
                    came_in = getattr(read, "last_context", None) or Context()
                    self._askers[message.id] = came_in.get(sender)
                    if len(self._askers) > 1000:  # Malformed requests, which nothing collects.
                        del self._askers[next(iter(self._askers))]
                await sink.send(item)
        if self._client is not None:
            self.close()

    async def _visit(
        self, context: ClientRequestContext, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        asker = sender.get() if self.modern else self._askers.pop(context.request_id, None)
        visit = asker and asker.visit
        if not visit and (self.spare or self._server.config.per_request):  # It has one owner.
            visit = next((user.visit for user in self.users if user.visit), None)
        if not (isinstance(params, types.ElicitRequestURLParams) and is_page(params.url)):
            why = "It asked for input, and this client can only show a web page"
        elif not visit:
            why = 'Nothing says whose call the page is for. Set "perRequest": true'
            log.warning("The MCP server %s asked to show a page. %s.", self._server.name, why)
        elif await visit(params.url):
            return types.ElicitResult(action="accept")
        else:
            why = "The user has not opened the page yet"
        return types.ErrorData(code=types.INVALID_REQUEST, message=why)

    async def _adjust(self, message: MCPMessage, send: SendNext) -> dict[str, Any]:
        if message.method == "initialize" and not self._server.has_pages:
            # Many older servers take any offer of elicitation as an offer to fill in forms.
            message = replace(message, params={**message.params, "capabilities": {}})
        result = await send(message)
        if message.method == "tools/list" and isinstance(result.get("tools"), list):
            revision = message.context.protocol_version
            result["tools"] = [sifted(tool, revision) for tool in result["tools"]]
        elif message.method == "tools/call":
            mend(result)
        return result
