"""The one way in which a request reaches a model server: streamed, timed and retried."""

from __future__ import annotations

import asyncio
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Self
from urllib.parse import SplitResult, parse_qsl

from ringfence._messages import Emit, ModelReply, ModelRequest, ModelSettings
from ringfence.errors import LimitError, ModelError, UsageError
from ringfence.models.endpoint import overlaid
from ringfence.models.failures import Failure, gist
from ringfence.models.sse import EventParser
from ringfence.models.wire import Reader

if TYPE_CHECKING:
    from aiohttp import ClientResponse

    from ringfence.models.pool import Pools

_EXCERPT_BYTES = 64 << 10
_LINGER = 0.25  # Seconds to wait for a finished body's end, so that its connection can be reused.
_MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, RecursionError)


class HttpModel(ABC):
    """A model behind an HTTP endpoint. A subclass adds a wire format."""

    name: str
    """The model's name, as its server knows it."""
    provider: str

    def __init__(
        self,
        name: str,
        url: SplitResult,
        headers: dict[str, str],
        settings: ModelSettings | None,
        max_retries: int,
        connect_timeout: float,
        idle_timeout: float,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError("A model needs a name. Pass the one that its server knows it by.")
        if not isinstance(max_retries, int) or max_retries < 0:
            raise UsageError("max_retries must be a whole number. Use 0 for no retries.")
        for timeout in (connect_timeout, idle_timeout):
            if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
                raise UsageError("A model's timeouts are in seconds. Pass a number above 0.")
        _check_type(settings)
        self.name = name
        self._url = url
        self._settings = settings or ModelSettings()
        headers = {"content-type": "application/json", "user-agent": "ringfence", **headers}
        self._headers = overlaid(headers, self._settings.extra_headers)
        self._key = f"{self.provider}:{url.netloc}"
        self._max_retries = max_retries
        self._connect_timeout, self._idle_timeout = connect_timeout, idle_timeout
        self._lock = threading.Lock()
        self._pools: Pools | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r} at {self._url.scheme}://{self._url.netloc})"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. Requests under way finish first, and a later one reconnects."""
        if self._pools:
            await self._pools.aclose()

    @abstractmethod
    def _body(self, request: ModelRequest, settings: ModelSettings) -> bytes: ...

    @abstractmethod
    def _reader(self, request: ModelRequest, settings: ModelSettings) -> Reader: ...

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Take one turn.

        Raises:
            ModelError: The server failed for good, or refused to answer.
        """
        settings = _settle(self._settings, request)
        body = self._body(request, settings)
        theirs = request.settings.extra_headers if request.settings else None
        headers = overlaid(self._headers, theirs)
        pools = self._pools or self._open()
        attempt = 0
        while True:
            exchange = _Exchange(self._reader(request, settings), request.emit, self._idle_timeout)
            try:
                return await exchange.run(pools, body, headers)
            except Failure as failure:
                wait, status = failure.wait(attempt, request.deadline), failure.status
                attempt += 1
                if wait is None or exchange.shown or attempt > self._max_retries:
                    message = failure.explain(repr(self), attempt, self._secrets(headers, pools))
                    break
            await asyncio.sleep(wait)
        # Raised out here so that it has no __context__: aiohttp's errors hold the headers.
        raise ModelError(message, status=status)

    def _open(self) -> Pools:
        from ringfence.models.pool import Pools

        with self._lock:
            self._pools = self._pools or Pools(self._url.geturl(), self._connect_timeout)
            return self._pools

    def _secrets(self, headers: dict[str, str], pools: Pools) -> Iterator[str]:
        public = ("content-type", "user-agent", "anthropic-version", "anthropic-beta")
        values = [value for name, value in headers.items() if name not in public]
        values += [value for _, value in parse_qsl(self._url.query)]
        if pools.proxy:
            values += (pools.proxy.password or "", pools.proxy.raw_password or "")
        # The part after "Bearer " too. Hiding a placeholder such as "x" would garble the text.
        return (part for v in values for part in (v, v.partition(" ")[2]) if len(part) > 3)


class _Exchange:
    """One attempt. Whatever the server does wrong comes out as a `Failure`."""

    def __init__(self, reader: Reader, emit: Emit | None, idle_timeout: float) -> None:
        self._reader, self._emit, self._idle_timeout = reader, emit, idle_timeout
        self.shown = False

    async def run(self, pools: Pools, body: bytes, headers: dict[str, str]) -> ModelReply:
        with pools.current() as session:
            post = session.post(pools.url, data=body, headers=headers, allow_redirects=False)
            async with await pools.wait(post, self._idle_timeout) as response:
                if response.status >= 300:
                    text = await self._excerpt(pools, response)
                    raise Failure.of_response(response.status, response.headers, text)
                await self._stream(pools, response)
        try:
            reply = self._reader.reply()
        except _MISSHAPEN as error:
            raise _misshapen(error) from None
        await self._show()
        return reply

    async def _excerpt(self, pools: Pools, response: ClientResponse) -> bytes:
        text, patience = b"", min(self._idle_timeout, 5.0)
        with suppress(Failure):
            while len(text) < _EXCERPT_BYTES and (chunk := await pools.read(response, patience)):
                text += chunk
        return text[:_EXCERPT_BYTES]

    async def _stream(self, pools: Pools, response: ClientResponse) -> None:
        reader, parser, start, events = self._reader, EventParser(), b"", 0
        while not reader.done:
            try:
                chunk = await pools.read(response, self._idle_timeout)
            except Failure:
                if reader.stop:  # Only the token counts can be missing.
                    return
                raise
            if not events and len(start) < _EXCERPT_BYTES:
                start += chunk
            try:
                for data in parser.feed(chunk):
                    events += 1
                    reader.feed(data)
            except LimitError as error:
                raise Failure(str(error), "Set max_tokens, or check the server.") from None
            except _MISSHAPEN as error:
                if chunk:  # At the end, it is an event that was cut off.
                    raise _misshapen(error) from None
            if reader.pieces:
                await self._show()
            if not chunk:
                break
        if not reader.stop:
            if not events and start.strip() and response.content_type != "text/event-stream":
                fix = "Check that base_url is the API's address, and that the server can stream."
                raise Failure("did not send a stream", fix, said=gist(start), status=200)
            fix = "Try again, and check the server's log."
            raise Failure("ended its stream before the reply was finished", fix, retry=True)
        if not response.content.is_eof():
            with suppress(Failure):
                await pools.read(response, _LINGER)

    async def _show(self) -> None:
        pieces = self._reader.pieces
        if self._emit:
            for kind, text in pieces:
                self.shown = True
                await self._emit(kind, text)
        pieces.clear()


def _misshapen(error: Exception) -> Failure:
    fix = "Check that the server speaks this model's wire format."
    return Failure("sent an event that cannot be read", fix, said=error, retry=True)


def _check_type(settings: object) -> None:
    if not isinstance(settings, ModelSettings | None):
        raise UsageError("settings has the wrong type. Pass ModelSettings(...).")


def _settle(mine: ModelSettings, request: ModelRequest) -> ModelSettings:
    """This turn's settings: the agent's over the model's, with a tool choice that applies now."""
    if theirs := request.settings:
        _check_type(theirs)
        mine = ModelSettings(
            temperature=mine.temperature if theirs.temperature is None else theirs.temperature,
            max_tokens=mine.max_tokens if theirs.max_tokens is None else theirs.max_tokens,
            tool_choice=theirs.tool_choice or mine.tool_choice,
            extra_body={**(mine.extra_body or {}), **(theirs.extra_body or {})},
        )
    choice = mine.tool_choice
    if choice is None or (request.tools and choice in ("auto", "none")):
        return mine
    if not (request.tools and request.messages and request.messages[-1].is_prompt):
        return replace(mine, tool_choice=None)
    if choice != "required" and all(tool.name != choice for tool in request.tools):
        raise UsageError(
            f"tool_choice is {choice!r}, but this turn has no such tool. Use auto, none, "
            "required, or the name of a tool that is on."
        )
    return mine
