"""Readers of durable runs. They take no lease, and may join on any worker at any time."""

from __future__ import annotations

import asyncio
import builtins
import logging
from collections.abc import AsyncGenerator
from typing import Any

from ringfence._messages import Message
from ringfence.agent.events import SomeEvent
from ringfence.agent.inner import spec
from ringfence.durable.crew import Crew
from ringfence.durable.format import KIND, Unreadable
from ringfence.durable.status import DurableRun, status_of
from ringfence.durable.story import Story
from ringfence.errors import NotFoundError, UsageError
from ringfence.store.inner import Key

log = logging.getLogger("ringfence")
_SETTLED = ("ended", "waiting")
_NO_ENTRIES = 1 << 62


class Reader:
    def __init__(self, crew: Crew) -> None:
        self._books, self._agents = crew.books, crew.agents

    async def status(
        self, story: Story, chats: dict[str | None, tuple[Message, ...]] | None = None
    ) -> DurableRun:
        """`chats` holds the conversations that have been read already."""
        state, name, earlier = story.state, story.opened.conversation, story.earlier
        if story.closed is not None and earlier and not state.earlier:
            chats = {} if chats is None else chats
            if name not in chats:
                chats[name] = (await self._books.conversation(story)).value.messages
            # Unless it was deleted since, and perhaps begun again.
            kept = state.lasting()
            if len(chats[name]) >= earlier and chats[name][earlier:][: len(kept)] == kept:
                story.follow(chats[name][:earlier])
        agent = self._agents.get(story.opened.agent)
        return status_of(story, spec(agent) if agent else None)

    async def list(self, owner: str, status: str | None, limit: int) -> builtins.list[DurableRun]:
        found, chats = [], dict[str | None, tuple[Message, ...]]()
        for head in await self._books.journals.list(owner, KIND, state=status, limit=limit):
            try:
                story = await self._books.read(Story(head.key))
            except NotFoundError:
                continue
            except Unreadable as error:  # One such run must not hide all the others.
                log.warning("The run %r is left out of the list. %s", head.key.id, error)
                continue
            if status in (None, story.status):
                found.append(await self.status(story, chats))
        return found

    async def settled(self, key: Key, here: asyncio.Task[Story | None] | None) -> DurableRun:
        """`here` is the task that has the run in this process, which saves reading it back."""
        if here is not None:
            await asyncio.wait([here])
            story = None if here.cancelled() or here.exception() else here.result()
            if story is not None and story.status == "ended":
                return await self.status(story)
        with self._books.watchers.watch(key) as watch:
            while True:
                head, _ = await self._books.journals.read(key, _NO_ENTRIES)
                if head is None or head.state in _SETTLED:
                    story = await self._books.read(Story(key))
                    if story.status in _SETTLED:
                        return await self.status(story)
                await watch.next()

    async def events(self, key: Key, after: int) -> AsyncGenerator[SomeEvent[Any], None]:
        story = Story(key)
        narrator = story.narrator
        with self._books.watchers.watch(key) as watch:
            while True:
                await self._books.read(story)
                if story.closed is not None:
                    result = (await self.status(story)).result
                    narrator.send("done", result.text, None, False, result)
                if after > narrator.seq:
                    raise UsageError(f"after is {after}, but the run has {narrator.seq} events.")
                lively = bool(narrator.events)
                while narrator.events:
                    if (event := narrator.events.popleft()).seq > after:
                        yield event
                if story.closed is not None:
                    return
                await watch.next(lively)
