"""Connection pools, one for each event loop. Only this module and `waiting` load aiohttp."""

from __future__ import annotations

import asyncio
import ipaddress
import os
import ssl
import weakref
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from contextvars import Context
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from yarl import URL

from ringfence._runtime.steps import await_in
from ringfence.errors import UsageError
from ringfence.models.client.waiting import Answer, answer

# asyncio asks for 256 KiB at each read. The C library maps and unmaps a block of that size, which
# is a fifth of the cost of a streamed token.
_READ_BYTES = 64 << 10


class Pools:
    """One model's connections to one endpoint.

    The table needs no lock, which a finalizer could not safely take: each step on it is atomic,
    and only a loop's own thread adds that loop's entry.
    """

    def __init__(self, url: str, connect_timeout: float) -> None:
        self.url = URL(url)
        self.proxy = find_proxy(self.url)
        self._tls = _trust() if self.url.scheme == "https" else True
        self._timeout = aiohttp.ClientTimeout(total=None, connect=connect_timeout)
        self._table: dict[asyncio.AbstractEventLoop, Pool] = {}
        weakref.finalize(self, _retire_all, self._table)

    def current(self) -> Pool:
        """The running loop's pool."""
        loop = asyncio.get_running_loop()
        pool = self._table.get(loop)
        if pool is None or pool.inherited:
            for other, stale in self._table.copy().items():
                if stale.inherited or other.is_closed():  # By hand, without its usual shutdown.
                    stale.retire()
            session = aiohttp.ClientSession(
                connector=_Connector(limit=0, ssl=self._tls, resolver=aiohttp.ThreadedResolver()),
                cookie_jar=aiohttp.DummyCookieJar(),
                timeout=self._timeout,
                proxy=self.proxy,
                middlewares=(_send_apart,),
            )
            pool = self._table[loop] = Pool(session, loop, self._table)
        return pool

    def answer(
        self, request: Awaitable[aiohttp.ClientResponse], patience: float
    ) -> Awaitable[Answer]:
        """`waiting.answer`, for callers that must not load aiohttp when they are imported."""
        return answer(request, patience)

    async def aclose(self) -> None:
        """Close every loop's pool, each once its requests have ended."""
        _retire_all(self._table)
        for _ in range(2):  # One step of the loop closes the pool, and the next its sockets.
            await asyncio.sleep(0)


class _Connector(aiohttp.TCPConnector):
    """A forked child shares its parent's sockets and poller, so it must leave them as they are."""

    def __init__(self, **options: Any) -> None:
        self._process = os.getpid()
        super().__init__(**options)

    async def connect(self, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **options)
        if hasattr(transport := connection.transport, "max_size"):
            transport.max_size = _READ_BYTES  # type: ignore[union-attr]
        return connection

    def __del__(self, *args: Any) -> None:
        if self._process == os.getpid():
            super().__del__(*args)


class Pool:
    """One loop's session. `with pool as session` keeps it open for a request."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        loop: asyncio.AbstractEventLoop,
        table: dict[asyncio.AbstractEventLoop, Pool],
    ) -> None:
        self._session, self._loop, self._table = session, loop, table
        self._users, self._process = 0, os.getpid()
        self._retired = False
        # A loop closes its started async generators as it shuts down. That is its only such hook.
        self._watch = self._until_shutdown()
        Context().run(lambda: _step(self._watch.asend(None)))  # So that it outlives a sync run.

    @property
    def inherited(self) -> bool:
        """Whether it is the parent's, seen from a forked child."""
        return self._process != os.getpid()

    def __enter__(self) -> aiohttp.ClientSession:
        self._users += 1
        return self._session

    def __exit__(self, *exc: object) -> None:
        self._users -= 1
        if self._retired:
            self.retire()

    def retire(self) -> None:
        """Take no more requests, and close after the last. Call it on the pool's own loop."""
        self._retired = True
        if self._table.get(self._loop) is self:
            self._table.pop(self._loop, None)
        if self.inherited or not self._users:
            connector = self._session.connector
            self._session.detach()
            if connector and not self.inherited:
                # The public close() starts a task, which a loop that is ending would abandon.
                connector._close(abort_ssl=True)
            if not self._watch.ag_running:  # type: ignore[attr-defined]
                _step(self._watch.aclose())

    async def _until_shutdown(self) -> AsyncGenerator[None, None]:
        try:
            yield
        finally:
            self.retire()


def _step(awaitable: Any) -> None:
    """Run an awaitable that never suspends."""
    with suppress(StopIteration):
        awaitable.send(None)


def _retire_all(table: dict[asyncio.AbstractEventLoop, Pool]) -> None:
    for loop, pool in table.copy().items():
        with suppress(RuntimeError):  # The loop is closed.
            if not pool.inherited:
                loop.call_soon_threadsafe(pool.retire, context=Context())
                continue
        pool.retire()


async def _send_apart(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    # Sockets and timers keep the context in which they were set up, and they outlive the request.
    # As a middleware, so that aiohttp's tracing hooks still see the caller's span.
    return await await_in(Context(), send(request))


def find_proxy(url: URL) -> URL | None:
    """The proxy that the environment names for this address. This machine never needs one."""
    host = url.host or ""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        if address.is_loopback or address.is_unspecified:
            return None
    if host == "localhost":
        return None
    proxies = getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass_environment(f"{host}:{url.port}", proxies):
        return None
    with suppress(ValueError):
        found = URL(proxy if "://" in proxy else f"http://{proxy}")
        if found.scheme in ("http", "https") and found.host:
            return found
    raise UsageError(
        f"The proxy for {host} is not an http(s) URL. Correct {url.scheme.upper()}_PROXY or "
        "ALL_PROXY, or add the host to NO_PROXY."
    )


def _trust() -> ssl.SSLContext | bool:
    names = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_DIR")
    name = next(filter(os.environ.get, names), None)
    if name is None:
        return True
    path = os.environ[name]
    try:
        if os.path.isdir(path):
            return ssl.create_default_context(capath=path)
        return ssl.create_default_context(cafile=path, capath=os.environ.get("SSL_CERT_DIR"))
    except OSError as error:
        raise UsageError(f"Cannot load {name}: {error}. Point it at a PEM file.") from error
