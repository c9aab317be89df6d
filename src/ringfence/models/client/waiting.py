"""Waiting for a server. Only this counts as idle time: a slow watcher does not."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from contextvars import Context
from typing import Self

import aiohttp
from aiohttp.http import HttpProcessingError

from ringfence._runtime.steps import await_in
from ringfence.models.failures import Failure

_BROKEN = (aiohttp.ClientError, HttpProcessingError, OSError)


async def answer(request: Awaitable[aiohttp.ClientResponse], patience: float) -> Answer:
    """Send a request, and wait for the headers."""
    try:
        async with asyncio.timeout(None) as timer:
            # Even when cancelled, a timer keeps its context until the loop next tidies up.
            Context().run(timer.reschedule, asyncio.get_running_loop().time() + patience)
            return Answer(await request)
    except _BROKEN as error:
        raise _failure(error) from None


class Answer:
    """A response whose body is still coming. Leaving its `async with` frees the connection.

    A stream takes a read for each token, so they share one timer, which is moved when it rings.
    """

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response
        self._loop = asyncio.get_running_loop()
        self._nobody = Context()  # A read may set the socket up again, which outlives the request.
        self._alarm: asyncio.TimerHandle | None = None
        self._end: float | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        self._disarm()
        self.response.release()
        await self.response.wait_for_close()

    async def read(self, patience: float) -> bytes:
        """The next bytes of the body, or `b""` at its end."""
        content = self.response.content
        end = self._end = self._loop.time() + patience
        if not content.is_eof() and (self._alarm is None or end < self._alarm.when()):
            self._arm(end)
        try:
            return await await_in(self._nobody, content.readany())
        except _BROKEN as error:
            raise _failure(error) from None
        finally:
            self._end = None

    def _arm(self, when: float) -> None:
        self._disarm()
        self._alarm = self._loop.call_at(when, self._ring, when, context=self._nobody)

    def _disarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None

    def _ring(self, when: float) -> None:
        if self._end is None:  # The next read sets it again.
            self._disarm()
        elif self._end > when:
            self._arm(self._end)
        else:
            self.response.content.set_exception(TimeoutError())


def _failure(error: Exception) -> Failure:
    cause, fix, retry = _diagnose(error)
    # The whole text of a response error would quote the proxy's URL, password and all.
    said = error.message if isinstance(error, aiohttp.ClientResponseError) else error
    return Failure(cause, fix, retry=retry, said=said)


def _diagnose(error: Exception) -> tuple[str, str, bool]:
    """A network error's cause, its fix, and whether another attempt may help."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "did not accept a connection in time", "Check base_url and connect_timeout.", True
    if isinstance(error, TimeoutError):
        return "went silent", "If the model is only slow, raise idle_timeout.", True
    if isinstance(error, aiohttp.ClientSSLError):
        fix = "Check base_url's scheme. For a private authority, set SSL_CERT_FILE."
        return "failed the TLS handshake", fix, False
    if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
        return "cannot be reached through the proxy", "Check HTTPS_PROXY and NO_PROXY.", False
    if isinstance(error, aiohttp.ClientConnectorError):
        reset = isinstance(error.os_error, ConnectionResetError)
        return "cannot be reached", "Check that the server is running at that address.", reset
    return "broke off its reply", "Try again, and check the server's log.", True
