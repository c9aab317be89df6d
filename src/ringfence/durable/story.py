"""All that a durable run's journal says, folded. Workers and readers see a run through this."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from ringfence._messages import Message, ToolCall
from ringfence.agent.events import Narrator
from ringfence.agent.state import UNKNOWN, ApprovalAsked, CallEnded, Decided, Started, State
from ringfence.durable import format as stored
from ringfence.durable.format import ATTEMPT, PAUSED, Closed, Mark, Note, Opened, Reserved, Shown
from ringfence.store.inner import Head, Key


class Story:
    """One run, as of the entries that have been read.

    Attributes:
        status: `queued`, `running`, `waiting` or `ended`.
        due: Whether the time that it had in that status was up.
        data: What the head holds: the request and the usage as last written.
        earlier: How many messages its conversation had. `None` until it has the conversation.
        asked: The key of each call that was put to a person, with the decision if there is one.
        crashes: Attempts that broke off since a call last ended.
    """

    opened: Opened

    def __init__(self, key: Key) -> None:
        self.key = key
        self.length = self.crashes = 0
        self.status, self.due = "queued", False
        self.data: dict[str, Any] = {}
        self.state = State()
        self.narrator = Narrator()
        self.earlier: int | None = None
        self.asked: dict[str, Decided | None] = {}
        self.closed: Closed | None = None
        self.notes: list[dict[str, Any]] = []

    def read(self, head: Head, entries: Iterable[str]) -> Story:
        """Take in the head, and fold the entries that follow those already read."""
        self.status, self.due, self.data = head.state, head.due, head.data
        for text in entries:
            try:
                self.add(*stored.load(text, self.opened.prompt if self.length else None))
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
                raise self._damaged(f"Entry {self.length + 1}") from error
        if not head.data:
            raise self._damaged("The head")
        return self

    def add(self, entry: stored.Stored, path: stored.Path = ()) -> None:
        narrator = self.narrator
        if isinstance(entry, Opened):
            self.opened = entry
        elif isinstance(entry, Reserved):
            self.earlier = entry.earlier
        elif isinstance(entry, Note):
            self.notes.append(entry.data)
        elif isinstance(entry, Shown):
            narrator.show(entry.kind, entry.text)
        elif isinstance(entry, Mark):
            self._withdraw()
            self.crashes = 0 if entry == PAUSED else self.crashes + (entry == ATTEMPT)
        elif isinstance(entry, Closed):
            entry.ended.fold(self.state)
            self.closed = entry
        else:
            state = self.state
            for index in path:
                step = state.steps[index]
                state = step.sub = step.sub or State()
            entry.fold(state)
            if isinstance(entry, ApprovalAsked):
                self.asked[entry.shown.id] = None
                narrator.send("approval", "", entry.shown)
            elif isinstance(entry, Decided):
                self.asked[entry.key] = entry
            elif isinstance(entry, CallEnded) and entry.result.content != UNKNOWN:
                self.crashes = 0
            if isinstance(entry, Started) and not path:
                self._withdraw()
            if not path:
                narrator.add(entry)
        self.length += 1

    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that wait for a person."""
        steps = (step for _, step in self.state.unstarted())
        return tuple(step.asked.shown for step in steps if step.asked and not step.decided)

    def follow(self, earlier: Sequence[Message]) -> None:
        """Put the conversation's messages before the run's own."""
        self.state.history = (*earlier, *self.state.history[self.state.earlier :])
        self.state.earlier = len(earlier)

    def _damaged(self, part: str) -> stored.Unreadable:
        return stored.Unreadable(
            f"{part} of the run {self.key.id!r} is damaged. Restore the database from a backup."
        )

    def _withdraw(self) -> None:
        if any(self.narrator.shown.values()):
            self.narrator.send("reset", self.narrator.take_shown())
