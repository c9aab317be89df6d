"""Streamable HTTP: telling which client a request is from. The guard has named its owner."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any

from mcp.server import Server
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse

from ringfence.integrations.guard import OWNER, Receive, Scope, Send, lifespan
from ringfence.mcp.server.clients import Clients, Key

CLIENT = "ringfence.mcp.client"


class HttpApp:
    """It starts with its first request, since an app mounted in another gets no lifespan."""

    def __init__(
        self,
        protocol: Callable[[Clients], Server[Any]],
        new_clients: Callable[[], Clients],
        max_body: int,
        max_sessions: int,
        ttl: float,
    ) -> None:
        self._protocol = protocol
        self._new_clients = new_clients
        self._max_body = max_body
        self._max_sessions = max_sessions
        self._ttl = ttl
        self._task: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await lifespan(receive, send, self._stop)
        if not scope["path"].rstrip("/").endswith("/mcp"):
            return await PlainTextResponse("The MCP endpoint is /mcp.", 404)(scope, receive, send)
        if self._task is None or self._task.done():
            self._start()
        await self._started.wait()

        headers, owner = Headers(raw=scope["headers"]), scope[OWNER]
        revision = headers.get("mcp-protocol-version")
        # Newer revisions have no sessions, so nothing would check an id that the caller made up.
        has_sessions = revision is None or revision in HANDSHAKE_PROTOCOL_VERSIONS
        key = Key(owner, headers.get("mcp-session-id", "") if has_sessions else None)
        # The SDK ties a session to this user, and hides it from every other.
        user = AuthenticatedUser(AccessToken(token="", client_id=owner, scopes=[]))

        async def answer(message: Scope) -> None:
            if scope["method"] == "DELETE" and message.get("status") == 200:
                self._clients.drop(key)
            await send(message)

        with self._clients.hold(key):
            await self._sessions.handle_request(
                {**scope, CLIENT: key, "user": user}, receive, answer
            )
        return None

    def _start(self) -> None:
        self._clients = clients = self._new_clients()
        self._started = started = asyncio.Event()
        self._sessions = sessions = StreamableHTTPSessionManager(
            self._protocol(clients),
            # Not an event stream: the official client refuses an event of over 1 MiB.
            json_response=True,
            json_cancel_on_disconnect=True,
            session_idle_timeout=self._ttl,
            max_sessions=self._max_sessions,
            max_request_body_size=self._max_body,
        )

        async def run() -> None:
            try:
                async with sessions.run():
                    started.set()
                    await asyncio.Event().wait()
            finally:
                await clients.aclose()

        self._task = asyncio.create_task(run(), context=Context())

    async def _stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])
