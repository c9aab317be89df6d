"""What the layers above may use of durable runs that a user may not. It is not public."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from ringfence.agent import Event
from ringfence.context import RequestContext
from ringfence.durable.books import missing
from ringfence.durable.runs import DurableRuns, _key
from ringfence.durable.story import Story
from ringfence.errors import UsageError


def checked_events(
    runs: DurableRuns, ctx: RequestContext, id: str, after: int
) -> AsyncGenerator[Event[Any], None]:
    """`runs.events`, but its errors come from this call, which blocks for one read."""
    story = Story(_key(ctx, id))
    head, entries = runs._books.journals.read_sync(story.key)
    if head is None or (head.state == "ended" and head.due):
        raise missing(id)
    story.read(head, entries if after else entries[:1])
    if after > (last := story.narrator.seq + (story.closed is not None)):
        raise UsageError(f"after is {after}, but the run has {last} events.")
    return runs.events(ctx, id, after=after)
