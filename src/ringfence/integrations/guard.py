"""The door of every served protocol: who is calling, from where, and with how much."""

from __future__ import annotations

import asyncio
import json
import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from inspect import isawaitable, iscoroutinefunction
from ipaddress import ip_address
from typing import Any, TypeAlias

from ringfence.errors import UsageError

Scope: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Scope]]
Send: TypeAlias = Callable[[Scope], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]
Authenticate: TypeAlias = Callable[[Mapping[str, str]], str | Awaitable[str | None] | None]

log = logging.getLogger("ringfence")
LOCAL_OWNER = "local"
# Where the guarded app finds its caller: scope[OWNER].
OWNER = "ringfence.owner"
MAX_BODY = 4 << 20
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


def is_loopback(host: str) -> bool:
    """Whether this name or address can only mean this machine. It asks no resolver."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_address(host: str, authenticate: Authenticate | None) -> None:
    """Refuse to let other machines in when nothing tells one caller from another."""
    if authenticate is None and not is_loopback(host):
        raise UsageError(
            f"Other machines could reach {host!r:.80}, and nothing checks who they are. "
            "Listen on 127.0.0.1, or pass --auth MODULE:FUNCTION."
        )


async def lifespan(receive: Receive, send: Send, stop: Callable[[], Awaitable[None]]) -> None:
    """Answer a server's lifespan messages, and run `stop` as it shuts down."""
    await receive()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await stop()
    await send({"type": "lifespan.shutdown.complete"})


class Guard:
    """ASGI middleware that puts the caller's name in `scope[OWNER]`, or turns the request away.

    Args:
        app: The ASGI application behind it.
        authenticate: Takes the headers, and returns the owner, or `None` for a 401. A sync one
            runs on a thread. Without it, every caller is `LOCAL_OWNER`, and must be on loopback.
        origins: Web origins that may call, such as `https://app.example`, besides loopback ones.
        max_body: The largest request body, in bytes.
        public_paths: Paths that need no authentication. Their scope has no owner.
    """

    def __init__(
        self,
        app: App,
        *,
        authenticate: Authenticate | None = None,
        origins: Iterable[str] = (),
        max_body: int = MAX_BODY,
        public_paths: Iterable[str] = (),
    ) -> None:
        if authenticate is not None and not callable(authenticate):
            raise UsageError("authenticate must be a function that takes the request's headers.")
        if isinstance(origins, str):
            raise UsageError(f"origins is a list. Write origins=[{origins!r:.80}].")
        self._app = app
        self._authenticate = authenticate
        self._origins = frozenset(origin.lower().rstrip("/") for origin in origins)
        for origin in self._origins:
            if not _AUTHORITY.fullmatch(origin.partition("://")[2]):
                raise UsageError(f"origins has {origin!r:.80}. Write each as https://app.example.")
        self._max_body = max_body
        self._public_paths = frozenset(public_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        headers = _Headers(scope["headers"])
        try:
            self._check_source(scope, headers)
            if scope["path"] not in self._public_paths:
                scope = {**scope, OWNER: await self._owner(headers)}
            body = await self._read(receive)
        except _Refusal as refusal:
            return await _refuse(send, *refusal.args)
        if body is None:
            return None
        unread: list[Scope] = [{"type": "http.request", "body": body, "more_body": False}]

        async def replay() -> Scope:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    def _check_source(self, scope: Scope, headers: Mapping[str, str]) -> None:
        origin = headers.get("origin", "http://localhost").lower()
        scheme, _, authority = origin.partition("://")
        if origin not in self._origins and not (scheme in ("http", "https") and _local(authority)):
            raise _Refusal(403, "Pages from this Origin may not call. Add it to `origins`.")
        if self._authenticate is None:
            # A page whose name was rebound to 127.0.0.1 still sends that name as its Host.
            if not _local(headers.get("host", "").lower()):
                raise _Refusal(403, "Without authentication, Host must be a loopback name.")
            # An app that someone else binds never passes through check_address.
            if (peer := scope.get("client")) and not is_loopback(peer[0].removeprefix("::ffff:")):
                raise _Refusal(403, "Without authentication, only this machine may call.")

    async def _owner(self, headers: Mapping[str, str]) -> str:
        check = self._authenticate
        if check is None:
            return LOCAL_OWNER
        try:
            owner: object = await (
                check(headers) if iscoroutinefunction(check) else asyncio.to_thread(check, headers)
            )
            owner = await owner if isawaitable(owner) else owner
            if owner and not isinstance(owner, str):
                # `True` would make every caller the same owner.
                raise UsageError("authenticate must return the owner's name as text, or None.")
        except Exception:
            log.exception("authenticate failed")
            raise _Refusal(500, "Authentication failed. The server's log has the cause.") from None
        if not (owner and isinstance(owner, str)):
            raise _Refusal(401, "The credentials are missing or wrong.")
        return owner

    async def _read(self, receive: Receive) -> bytes | None:
        """The whole body, or `None` if the caller has gone."""
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > self._max_body:
                raise _Refusal(413, f"The body is over {self._max_body:,} bytes. Send less.")
            if not message.get("more_body"):
                return bytes(body)
        return None


class _Refusal(Exception):
    """Holds an HTTP status and the reason."""


class _Headers(Mapping[str, str]):
    """Found by name in any case. A repeated header is joined, so none can hide behind another."""

    def __init__(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        self._values: dict[str, str] = {}
        for raw_name, raw_value in pairs:
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
            self._values[name] = f"{self._values[name]}, {value}" if name in self._values else value

    def __getitem__(self, name: str) -> str:
        return self._values[name.lower()]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _local(authority: str) -> bool:
    match = _AUTHORITY.fullmatch(authority)
    return match is not None and is_loopback(match[1] or match[2])


async def _refuse(send: Send, status: int, reason: str) -> None:
    # Both protocols are JSON-RPC, whose clients show this message.
    error = {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": reason}}
    body = json.dumps(error).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
