"""What the layers above may use of durable runs that a user may not. It is not public."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ringfence._messages import Message
from ringfence.agent import Agent, Event, RunResult
from ringfence.agent.agent import Prompt
from ringfence.agent.inner import spec
from ringfence.agent.problems import problem
from ringfence.agent.state import Decided, Ended
from ringfence.context import RequestContext
from ringfence.durable.arguments import key_of
from ringfence.durable.books import missing
from ringfence.durable.format import KIND, Closed, Note, Opened, Stored, dump
from ringfence.durable.runs import DurableRuns
from ringfence.durable.status import status_of
from ringfence.durable.story import Story
from ringfence.durable.watchers import Watch
from ringfence.errors import ConflictError, UsageError
from ringfence.store import Store
from ringfence.store.inner import Change

__all__ = ["Label", "Served", "Story", "checked_events", "label"]


def checked_events(
    runs: DurableRuns, ctx: RequestContext, id: str, after: int
) -> AsyncGenerator[Event[Any], None]:
    """`runs.events`, but its errors come from this call, which blocks for one read."""
    story = Story(key_of(ctx, id))
    head, entries = runs._books.journals.read_sync(story.key)
    if head is None or (head.state == "ended" and head.due):
        raise missing(id)
    story.read(head, entries if after else entries[:1])
    if after > (last := story.narrator.seq + (story.closed is not None)):
        raise UsageError(f"after is {after}, but the run has {last} events.")
    return runs.events(ctx, id, after=after)


class Label(NamedTuple):
    """What a served run's head says. `how` is its stop reason, or `rejected`."""

    id: str
    status: str
    agent: str
    conversation: str
    since: float
    how: str | None


def label(story: Story) -> Label:
    return Label(story.key.id, story.status, *story.data["label"])


class Served:
    """One agent's runs as a protocol serves them: each has notes, which last as long as it does."""

    def __init__(self, runs: DurableRuns, agent: Agent[Any]) -> None:
        if runs._crew.agents.get(agent.name) is not agent:
            raise UsageError(f"{agent!r:.60} is not known to runs. Add it to DurableRuns(agents=).")
        self.runs, self._agent, self._books = runs, agent, runs._books
        self.store: Store = runs._books.store

    def working(self) -> AbstractAsyncContextManager[object]:
        """Have this process do the work, unless it does already."""
        return nullcontext() if self.runs._working() else self.runs

    async def start(
        self,
        ctx: RequestContext,
        id: str,
        prompt: Prompt,
        conversation: str,
        note: dict[str, Any],
        behind: Story | None = None,
    ) -> None:
        """`ConflictError` if the conversation is busy or, with `behind`, if that has moved on."""
        if_busy = "queue" if behind else "refuse"
        await self.runs._open(
            ctx, self._agent, prompt, conversation, id, if_busy, Note(note), behind
        )

    async def reject(
        self, ctx: RequestContext, id: str, conversation: str, note: dict[str, Any]
    ) -> None:
        """Store a run that ended as `busy` before it began."""
        opened = Opened(self._agent.name, "", self.runs._keep, conversation, Message("user"))
        story, closed = Story(key_of(ctx, id)), Closed(Ended("error", problem("busy")), None)
        entries: list[Stored] = [opened, Note(note), closed]
        for entry in entries:
            story.add(entry)
        change = self._books.closing(story, None, {"document": None, "model": None})
        change.at, change.entries = 0, [*map(dump, entries)]
        await self._books.commit(story, change)

    async def find(self, ctx: RequestContext, id: str) -> Story:
        story = await self._books.read(Story(key_of(ctx, id)))
        if not story.notes or story.opened.agent != self._agent.name:
            raise missing(id)
        return story

    async def catch_up(self, story: Story) -> None:
        await self._books.read(story)

    def watch(self, story: Story) -> AbstractContextManager[Watch]:
        return self._books.watchers.watch(story.key)

    def result(self, story: Story) -> RunResult[Any]:
        """How it ended, with its own messages only."""
        result: RunResult[Any] = status_of(story, spec(self._agent)).result
        return result

    async def answer(self, story: Story, note: dict[str, Any], given: Sequence[Decided]) -> None:
        """Store a note with these decisions. `ConflictError` if the run has moved on."""
        if story.due:  # No worker was there to end the wait.
            await self._books.expire(story.key)
            raise ConflictError("It is too late to decide. Read the run again.")
        if given:
            await self._books.decide(story, [Note(note), *given])
            await self.runs._hand_on(story.key)
        else:
            change = Change(key=story.key, at=story.length, entries=[dump(Note(note))])
            await self._books.commit(story, change)

    async def labels(self, ctx: RequestContext, limit: int) -> list[Label]:
        """Those among the owner's `limit` latest runs, newest first."""
        heads = await self._books.journals.list(ctx.require_owner(), KIND, limit=limit)
        kept = (h for h in heads if "label" in h.data and not (h.state == "ended" and h.due))
        labels = (Label(head.key.id, head.state, *head.data["label"]) for head in kept)
        return [each for each in labels if each.agent == self._agent.name]
