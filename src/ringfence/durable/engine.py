"""Sending runs to other processes, and sending again those that nobody took."""

from __future__ import annotations

import asyncio
import logging
from contextlib import suppress
from contextvars import Context
from typing import Any, Protocol

from ringfence._runtime.pool import FairPool
from ringfence.durable.books import Books
from ringfence.errors import ConflictError
from ringfence.store.inner import Change, Head, Key

log = logging.getLogger("ringfence")
# How long anyone waits for a broker. The run is stored, so a sweep makes up for a lost message.
SEND_SECONDS = 2.0
MAX_RESEND_SECONDS = 60.0


class Engine(Protocol):
    """Moves work to other processes. It may lose or repeat a message: the store holds the truth."""

    def _bind(self, runs: Any) -> None:
        """Have each message lead to `runs.resume`, for its owner and id."""

    def _send(self, owner: str, id: str) -> None:
        """Send one message. It may block."""


class Outbox:
    def __init__(self, books: Books, engine: Engine) -> None:
        self._books, self._engine = books, engine
        self._threads = FairPool(4, "ringfence-send")

    async def send(self, key: Key) -> None:
        # In no request, so that nothing of one travels with the message.
        sending = asyncio.wrap_future(
            Context().run(self._threads.submit, key.owner, self._try, key)
        )
        with suppress(TimeoutError):
            await asyncio.wait_for(sending, SEND_SECONDS)

    async def send_again(self, head: Head) -> None:
        if not head.data:
            log.error("The run %r is damaged, and was not sent", head.key.id)
            await self._books.put_off(head, MAX_RESEND_SECONDS)
            return
        sent = head.data.get("sent", 0)
        # Ever more seldom, or a long queue in the broker would fill with copies.
        pause = min(self._books.lease * 2 ** min(sent, 16), MAX_RESEND_SECONDS)
        data = head.data | {"sent": sent + 1}
        with suppress(ConflictError):  # A worker got there first.
            await self._books.journals.commit(
                Change(key=head.key, at=head.length, due_in=pause, data=data)
            )
            await self.send(head.key)

    def _try(self, key: Key) -> None:
        try:
            self._engine._send(key.owner, key.id)  # noqa: SLF001
        except Exception:
            log.exception("Could not send the run %r. A sweep will send it again", key.id)
