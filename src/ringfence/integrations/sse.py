"""A run as server-sent events."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from math import inf
from typing import Any

from ringfence._runtime.checks import check_limit
from ringfence.agent import Event, RunRegistry
from ringfence.context import RequestContext
from ringfence.durable import DurableRuns
from ringfence.durable.inner import checked_events
from ringfence.errors import LimitError, NotFoundError, UsageError


def server_sent_events(
    ctx: RequestContext,
    registry: RunRegistry | DurableRuns,
    id: str,
    *,
    last_event_id: str | None = None,
    heartbeat: float = 15.0,
) -> AsyncGenerator[bytes, None]:
    """The body of a `text/event-stream` response that follows a run until `done`.

    Errors come from this call, while you can still choose a status. Leaving does not stop the run.

    Args:
        ctx: The reader's request, which must have the run's owner.
        registry: Where the run is. For `DurableRuns`, this call waits for one read of the store.
        id: The run's id.
        last_event_id: The request's `Last-Event-ID` header. With none, the run is replayed whole.
        heartbeat: Seconds of silence before a comment is sent, to keep the connection open.

    Raises:
        NotFoundError: This owner has no such run.
        UsageError: `last_event_id` is not the id of one of its events.
        LimitError: The events after it have been dropped.
    """
    after = str(last_event_id or 0)
    if not re.fullmatch(r"[0-9]{1,18}", after):
        raise UsageError(f"Last-Event-ID is {after!r:.40}. Send the id of the last event, or none.")
    if heartbeat != inf:
        check_limit("heartbeat", heartbeat, whole=False, required=True, zero=False)
    if isinstance(registry, DurableRuns):
        return _frames(checked_events(registry, ctx, id, int(after)), heartbeat)
    return _frames(registry.events(ctx, id, after=int(after)), heartbeat)


async def _frames(
    events: AsyncGenerator[Event[Any], None], heartbeat: float
) -> AsyncGenerator[bytes, None]:
    async def read() -> Event[Any] | None:
        # A reader who is too far behind, or whose run is gone, is told why on reconnecting.
        with suppress(LimitError, NotFoundError):
            return await anext(events, None)
        return None

    while True:
        # A task, since a timeout around the read itself would end the generator.
        reading = asyncio.create_task(read())
        try:
            while not (await asyncio.wait([reading], timeout=heartbeat))[0]:
                yield b": heartbeat\n\n"
        finally:
            reading.cancel()
        if (event := reading.result()) is None:
            return
        # JSON escapes each line break, so no text can start a field of its own.
        data = json.dumps(event.to_dict())
        yield f"id: {event.seq}\nevent: {event.type}\ndata: {data}\n\n".encode()
