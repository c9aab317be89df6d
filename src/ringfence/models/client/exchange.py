"""One attempt: a request, and its reply as it streams."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ringfence._messages import Message
from ringfence.errors import LimitError
from ringfence.models.failures import Failure, gist, spent_for
from ringfence.models.formats.reader import Reader
from ringfence.models.formats.turn import Turn

if TYPE_CHECKING:
    from ringfence.models.client.pool import Pools
    from ringfence.models.client.waiting import Answer

_EXCERPT_BYTES = 64 << 10
_LINGER = 0.25  # Seconds to wait for a finished body's end, so that its connection can be reused.
_MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, RecursionError)


class Post(NamedTuple):
    """A turn in one format, ready to be sent."""

    url: str
    headers: dict[str, str]
    body: bytes
    reader: Callable[[Turn], Reader]


class Exchange:
    """Whatever the server does wrong comes out as a `Failure`."""

    def __init__(self, turn: Turn, post: Post, idle_timeout: float) -> None:
        self.reader = post.reader(turn)
        self.shown = self.begun = self.broken = False
        self._post, self._emit, self._idle_timeout = post, turn.request.emit, idle_timeout

    async def run(self, pools: Pools, hold: Callable[[float], None]) -> Message:
        """The reply. `hold` is told when the headers say that the allowance is spent."""
        url, headers, body, _ = self._post
        with pools.current() as session:
            post = session.post(url, data=body, headers=headers, allow_redirects=False)
            async with await pools.answer(post, self._idle_timeout) as answer:
                response = answer.response
                if seconds := spent_for(response.headers):
                    hold(seconds)
                if response.status >= 300:
                    text = await self._excerpt(answer)
                    raise Failure.of_response(response.status, response.headers, text)
                self.begun = True
                await self._stream(answer)
        try:
            message = self.reader.finish()
        except _MISSHAPEN as error:
            raise _misshapen(error) from None
        await self._show()
        return message

    async def _excerpt(self, answer: Answer) -> bytes:
        text, end = b"", time.monotonic() + min(self._idle_timeout, 5.0)
        with suppress(Failure):
            while len(text) < _EXCERPT_BYTES and (
                chunk := await answer.read(end - time.monotonic())
            ):
                text += chunk
        return text[:_EXCERPT_BYTES]

    async def _stream(self, answer: Answer) -> None:
        reader, start, events = self.reader, b"", 0
        parser, seen, end = reader.framing(), -1, 0.0
        while not reader.done:
            now = time.monotonic()
            if reader.progress != seen:  # Pings, and bytes that finish no event, buy no time.
                seen, end = reader.progress, now + self._idle_timeout
            try:
                chunk = await answer.read(end - now)
            except Failure:
                if reader.stop:  # Only the token counts can be missing.
                    self.broken = True
                    return
                raise
            if not events and len(start) < _EXCERPT_BYTES:
                start += chunk
            try:
                for data in parser.feed(chunk):
                    events += 1
                    reader.feed(data)
            except Failure:
                if self.shown:  # What came with the error is kept, so it must be shown too.
                    await self._show()
                raise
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
            if not events and start.strip() and answer.response.content_type != "text/event-stream":
                fix = "Check that base_url is the API's address, and that the server can stream."
                raise Failure("did not send a stream", fix, said=gist(start), status=200)
            fix = "Try again, and check the server's log."
            raise Failure("ended its stream before the reply was finished", fix, retry=True)
        if not answer.response.content.is_eof():
            with suppress(Failure):
                await answer.read(_LINGER)

    async def _show(self) -> None:
        pieces = self.reader.pieces
        if self._emit:
            for kind, text in pieces:
                self.shown = True
                await self._emit(kind, text)
        pieces.clear()


def _misshapen(error: Exception) -> Failure:
    fix = "Check that the server speaks this model's wire format."
    return Failure("sent an event that cannot be read", fix, said=error, retry=True)
