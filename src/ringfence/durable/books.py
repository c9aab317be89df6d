"""The store's side of durable runs: reading one, and each change that needs no worker."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from time import time
from typing import Any

from ringfence._messages import Message
from ringfence.agent.conversations.records import HEAD, LEASED, Stored
from ringfence.agent.events import Narrator
from ringfence.agent.state import Decided, Ended, State
from ringfence.durable.format import KIND, Closed, Note, Opened, Reserved, Unreadable, dump, lane
from ringfence.durable.story import Story
from ringfence.durable.watchers import Watchers
from ringfence.errors import ConflictError, LimitError, NotFoundError, StoreError
from ringfence.store import Store, Write
from ringfence.store.inner import Change, Head, Key, journals
from ringfence.store.waits import may_pass

log = logging.getLogger("ringfence")
# The least for which a running run's conversation is closed to workers of the first release.
OLD_LEASE_SECONDS = 300.0
KEEP_SECONDS = 7 * 86400


class Books:
    """Each change names the journal's length, so it lands only on the run as it was read."""

    def __init__(self, store: Store, lease: float) -> None:
        self.store = store
        self.journals = journals(store)
        self.lease = lease
        self.watchers = Watchers()

    async def read(self, story: Story, *, strict: bool = True) -> Story:
        """Bring a story up to date. `strict` is for users, to whom an expired run is gone."""
        head, entries = await self.journals.read(story.key, story.length)
        expired = head and strict and head.state == "ended" and head.due and not story.length
        # A shorter journal is another run's, which was given the id of one that has gone.
        if head is None or expired or head.length < story.length:
            raise missing(story.key.id)
        return story.read(head, entries)

    async def conversation(self, story: Story) -> Stored:
        stored = Stored(story.opened.conversation or "")
        return await self.store.call(stored.read, self.store, story.key.owner)

    async def reserve(self, story: Story) -> tuple[Stored, Change] | None:
        """Give a run its conversation, unless that is busy. It holds once the change commits."""
        key, name = story.key, story.opened.conversation or ""
        first = await self.journals.first_in_queue(key.owner, KIND, name)
        if first is not None and first.key != key:
            return None
        lock = Key(key.owner, HEAD, name)
        head = Stored(name).with_head(await self.store.call(self.store.get, *lock))
        if isinstance(head.holder, str) and first is not None:
            # A later run slipped in. Out of the queue, it no longer waits behind this one.
            await self.journals.commit(Change(key=key._replace(id=head.holder), queue=""))
        held = head.holder is LEASED and (await self.journals.read(lock))[0]
        if head.reserved or (held and held.held):
            return None
        stored, request = await self.conversation(story), story.data["request"]
        if stored.version != head.version:
            return None
        value = stored.value.continued(request["document"], request["model"])
        request |= {"document": value.document, "model": value.model}
        stored, writes = stored.changed(value, self.running_term(story), key.id)
        story.add(Reserved(len(value.messages)))
        # Taken and given back at once: it fails if a plain run has got there first.
        lease = self.journals.lease(lock, self.lease)
        return stored, Change(key=lock, lease=lease, take=True, release=True, writes=writes)

    def running_term(self, story: Story) -> float:
        return max(story.opened.keep, OLD_LEASE_SECONDS)

    def closing(self, story: Story, chat: Stored | None, data: dict[str, Any]) -> Change:
        """The change that ends a run whose last entry is folded, and frees its conversation."""
        writes: Sequence[Write] = ()
        if chat is not None and chat.holder == story.key.id:
            ends = {name: data[name] for name in ("document", "model")}
            story.follow(chat.value.messages)
            try:
                _, writes = chat.changed(
                    replace(chat.value, messages=story.state.lasting(), **ends)
                )
            except LimitError:  # Or the run could never end, and would hold it for good.
                log.error("The conversation is full, and lacks the turns of %r", story.key.id)
                _, writes = chat.changed(chat.value)
        elif chat is not None:
            log.error("The run %r lost its conversation, which lacks its turns", story.key.id)
        ended = {"state": "ended", "lane": lane(None), "queue": "", "due_in": story.opened.keep}
        return Change(key=story.key, data=data, writes=writes, **ended)  # type: ignore[arg-type]

    async def end(self, story: Story, ended: Ended) -> None:
        """End a run from outside. Its worker, if it has one, loses the lease."""
        chat = None if story.earlier is None else await self.conversation(story)
        request, at = story.data["request"], story.length
        ended.cut = story.narrator.take_shown()
        story.add(closed := Closed(ended, None))
        data = {name: request[name] for name in ("document", "model")}
        change = self.closing(story, chat, data | {"usage": story.data.get("usage")})
        change.force, change.at, change.entries = True, at, [dump(closed)]
        await self.commit(story, change)

    async def cancel(self, key: Key) -> Story:
        while True:
            try:
                story = await self.read(Story(key))
            except Unreadable as error:
                story = await self._remains(key, error)
            with suppress(ConflictError):  # The run moved on as it was read.
                if story.closed is None:
                    await self.end(story, Ended("cancelled"))
                return story

    async def _remains(self, key: Key, error: Unreadable) -> Story:
        """Enough of a damaged run to end it. Its conversation gets none of its turns."""
        head, entries = await self.journals.read(key)
        if head is None or not head.lane.startswith(lane("")):  # It has ended, or is not ours.
            raise error
        story, agent = Story(key), head.lane.removeprefix(lane(""))
        story.opened = Opened(agent, "", KEEP_SECONDS, head.queue or None, Message("user"))
        with suppress(Unreadable):
            story.read(head, entries)
        story.state, story.narrator = State(), Narrator()
        story.length, story.closed = head.length, None
        chat = await self.conversation(story) if story.opened.conversation else Stored("")
        story.earlier = 0 if chat.holder == key.id else None
        story.data = {"request": {"document": chat.value.document, "model": chat.value.model}}
        return story

    async def decide(self, story: Story, decisions: Sequence[Decided | Note]) -> None:
        change = Change(key=story.key, at=story.length, entries=list(map(dump, decisions)))
        if story.status == "waiting":  # Or else its next attempt will find them.
            change.state, change.due_in = "queued", 0
        for decided in decisions:
            story.add(decided)
        await self.commit(story, change)

    async def expire(self, key: Key) -> bool:
        """Delete a run that ended long ago, or end a wait as a denial. Say if it can go on."""
        head, entries = await self.journals.read(key)
        if head is None or not head.due or head.state not in ("ended", "waiting"):
            return False
        try:
            if head.state == "ended":
                await self.journals.commit(Change(key=key, at=head.length, delete=True))
                return False
            story, why = Story(key).read(head, entries), "Nobody decided in time."
            await self.decide(story, [Decided(call.id, False, why) for call in story.pending()])
        except ConflictError:
            return False  # Another worker was quicker.
        except Exception as error:
            await self.put_off(head, self.lease, error)
            raise
        return True

    async def put_off(self, head: Head, seconds: float, error: Exception | None = None) -> None:
        """Keep a run that cannot go on out of the sweeps, where it would crowd out the others."""
        if error is None or not may_pass(error):
            with suppress(ConflictError, StoreError):
                await self.journals.commit(Change(key=head.key, at=head.length, due_in=seconds))

    async def commit(self, story: Story, change: Change, *more: Change) -> None:
        if story.notes and (change.state or change.data is not None):
            change.data = _labelled(story, change)
        await self.journals.commit(change, *more)
        story.status = change.state or story.status
        story.due = story.due if change.due_in is None else not change.due_in
        story.data = story.data if change.data is None else change.data
        self.watchers.tell(story.key)


def _labelled(story: Story, change: Change) -> dict[str, Any]:
    """A served run's head says enough to list it, and since when it has had its status."""
    opened, ended = story.opened, story.closed.ended if story.closed else None
    since = time() if change.state else story.data["label"][2]
    how: str | None = ended.reason if ended else None
    if ended and ended.problem and ended.problem.code == "busy" and story.earlier is None:
        how = "rejected"
    data = story.data if change.data is None else change.data
    return data | {"label": [opened.agent, opened.conversation, since, how]}


def missing(id: object) -> NotFoundError:
    return NotFoundError(f"There is no run {id!r:.60}. Check the id; it may have expired.")
