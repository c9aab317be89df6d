"""Taking up a run that is in the store, whoever asks: this process's worker, or an engine."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

from ringfence.agent import Agent
from ringfence.agent.calls import GRACE_SECONDS
from ringfence.agent.conversations.lock import PATIENCE_SECONDS
from ringfence.agent.problems import Problem, problem
from ringfence.agent.state import Ended
from ringfence.durable.attempt import Attempt, MakeContext, reservation
from ringfence.durable.books import Books
from ringfence.durable.format import lane
from ringfence.durable.story import Story
from ringfence.errors import ConflictError, LimitError, NotFoundError
from ringfence.store.inner import Change, Head, Key

log = logging.getLogger("ringfence")
# After this many broken attempts in a row, a run goes alone, so that it takes no other with it.
SUSPECT_CRASHES = 3
MAX_CRASHES = 5
# What a run that was stopped may take, for its tools to clean up and for its last write.
STOP_SECONDS = GRACE_SECONDS + PATIENCE_SECONDS


@dataclass(slots=True, eq=False)
class Slot:
    """One run's place on a worker."""

    task: asyncio.Task[Story | None] | None = None
    attempt: Attempt | None = None
    leaving: bool = False

    def leave(self) -> None:
        self.leaving = True
        if self.attempt is not None:
            self.attempt.leaving = True

    async def outcome(self) -> Story | None:
        """Wait for its task. A caller who is cancelled stops it, and has the run handed over."""
        task = cast("asyncio.Task[Story | None]", self.task)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self.leave()
            task.cancel()
            await asyncio.wait([task], timeout=STOP_SECONDS)
            raise
        return None if task.cancelled() else task.result()


@dataclass(frozen=True, slots=True)
class Crew:
    """The agents that this process knows, and how it makes their requests."""

    books: Books
    agents: Mapping[str, Agent[Any]]
    context: MakeContext

    def attempt(self, story: Story) -> Attempt:
        return Attempt(self.books, story, self.agents[story.opened.agent], self.context)

    async def drive(
        self, key: Key, slot: Slot, alone: AbstractAsyncContextManager[Any] | None = None
    ) -> Story | None:
        """Take the run as far as it goes. Its story comes back if this call moved it."""
        if slot.attempt is not None:
            return await _worked(slot.attempt)
        head, entries = await self.books.journals.read(key)
        if head is None or head.held or head.state not in ("queued", "running"):
            return None
        if head.lane not in map(lane, self.agents):
            return None
        try:
            story = Story(key).read(head, entries)
            if story.crashes >= MAX_CRASHES:
                log.error("The run %r broke off %d times, and is given up", key.id, story.crashes)
                return await self._give_up(story, problem("internal"))
            async with alone if alone and story.crashes >= SUSPECT_CRASHES else nullcontext():
                return await self._take(head, story, slot)
        except (ConflictError, NotFoundError):
            return None  # Another worker has it, or it has gone.
        except Exception as error:
            await self.books.put_off(head, self.books.lease, error)
            raise

    async def _take(self, head: Head, story: Story, slot: Slot) -> Story | None:
        change, reserved = Change(key=story.key, at=story.length), None
        if story.opened.conversation is not None and story.earlier is None:
            try:
                if (reserved := await self.books.reserve(story)) is None:
                    await self.books.put_off(head, self.books.lease / 10)
                    return None
            except LimitError:
                return await self._give_up(story, problem("too_long"))
            change.entries = reservation(story)
        if slot.leaving:
            return None
        slot.attempt = self.attempt(story)
        await slot.attempt.take(change, reserved)
        return await _worked(slot.attempt)

    async def _give_up(self, story: Story, why: Problem) -> Story:
        await self.books.end(story, Ended("error", why))
        return story


async def _worked(attempt: Attempt) -> Story | None:
    return attempt.story if await attempt.work() else None
