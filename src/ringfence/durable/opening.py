"""Storing a new run: once for each id, and in its conversation's line."""

from __future__ import annotations

from typing import Any

from ringfence._runtime.substitute import run_context
from ringfence.agent.conversations.records import busy
from ringfence.agent.conversations.value import check_size
from ringfence.durable.attempt import reservation
from ringfence.durable.crew import Crew
from ringfence.durable.format import Note, Opened, dump, lane
from ringfence.durable.story import Story
from ringfence.durable.worker import Worker
from ringfence.errors import ConflictError
from ringfence.store.inner import Change, Key


async def open_run(
    crew: Crew,
    worker: Worker | None,
    key: Key,
    opened: Opened,
    request: dict[str, Any],
    if_busy: str,
    sent: bool,
    note: Note | None = None,
    behind: Story | None = None,
) -> tuple[Story, bool]:
    """The run's story, and whether it is new, free to start, and has no worker yet.

    Args:
        worker: If it has room, the run is stored with its lease, which saves a commit.
        sent: A message is about to be sent for it, so no sweep need send one soon.
        behind: A run in its conversation's line. If that has moved on, it is a `ConflictError`.
    """
    books, first = crew.books, dump(opened)
    check_size(len(first))
    guard = [Change(key=behind.key, at=behind.length)] if behind else []
    while True:
        story, reserved = Story(key), None
        story.add(opened)
        if note is not None:
            story.add(note)
        story.data = {"request": dict(request)}
        if opened.conversation is not None and behind is None:
            reserved = await books.reserve(story)
        free = opened.conversation is None or reserved is not None
        change = Change(
            key=key,
            at=0,
            entries=[first, *([dump(note)] if note else ()), *reservation(story)],
            state="queued",
            lane=lane(opened.agent),
            queue=opened.conversation,
            data=story.data,
            due_in=books.lease if sent and free else 0,
        )
        refused = not free and if_busy == "refuse"
        try:
            if free and worker is not None and (slot := worker.admit(key)):
                try:
                    slot.attempt = crew.attempt(story)
                    await slot.attempt.take(change, reserved)
                except BaseException:
                    worker.free(key)
                    raise
                slot.attempt.leaving = slot.leaving
                worker.launch(key, slot, run_context())
                return story, False
            if not refused:
                await books.commit(story, change, *(reserved[1:] if reserved else guard))
                return story, free
        except ConflictError:
            if behind is not None:  # Or else the id is taken, or the conversation just was.
                raise
        await books.expire(key)
        head, entries = await books.journals.read(key)
        if head is not None and entries:
            return _same(await books.read(Story(key), strict=False), opened), False
        if refused:
            raise busy()


def _same(story: Story, wanted: Opened) -> Story:
    has = story.opened
    if (has.agent, has.conversation, has.prompt) != (
        wanted.agent,
        wanted.conversation,
        wanted.prompt,
    ):
        raise ConflictError(
            f"The run {story.key.id!r} has another prompt, agent or conversation. Use a new id."
        )
    return story
