"""A conversation in a store: a head with its state, and parts that each hold some messages."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from os import urandom
from time import time
from typing import Any

from ringfence._messages.saved import dump_message, load_message
from ringfence.agent.conversations.value import Carried, check_size, from_header, json_size
from ringfence.errors import ConflictError
from ringfence.store import Record, Store, Write

HEAD, _PART = "conversation", "conversation-part"
# In the head's `holder`: a plain run, whose lock is the store's lease. Else a durable run's id.
LEASED = True
_HEADER_ROOM = 1 << 16


@dataclass(frozen=True, slots=True)
class Stored:
    """The records of one conversation, as they were last read or written.

    Attributes:
        epoch: Changes whenever a part is replaced, so that every reader starts over.
        tail: Where the last part begins in the messages, if it is ours to replace, and its size.
        until: When its lock ends, for workers that know no other lock.
        holder: Who has it, if that is not such a worker.
    """

    id: str
    value: Carried = Carried()  # noqa: RUF009 (it is frozen)
    version: int = 0
    epoch: str = ""
    parts: int = 0
    size: int = 0
    tail: tuple[int, int] | None = None
    until: float = 0.0
    holder: str | bool | None = None

    @property
    def reserved(self) -> bool:
        """Whether a durable run or an older worker has it. A plain run shows in the lease."""
        return self.holder is not LEASED and (self.holder is not None or self.until > time())

    def with_head(self, head: Record | None) -> Stored:
        """What the head alone says. It has no messages."""
        if head is None:
            return Stored(self.id)
        data = head.data
        known = data["epoch"], data["parts"], 0, None, data["lease"], data.get("holder")
        return Stored(self.id, from_header(data), head.version, *known)

    def read(self, store: Store, owner: str) -> Stored:
        """Catch up with the store. Only the parts that are new are read."""
        now = self.with_head(store.get(owner, HEAD, self.id))
        known = self if now.epoch == self.epoch else Stored(self.id)
        if now.version == known.version:
            return replace(known, tail=None)
        messages, parts, size = list(known.value.messages), known.parts, known.size
        while parts < now.parts:
            after, limit = self._part_id(parts - 1) if parts else "", min(now.parts - parts, 100)
            page = store.list(owner, _PART, prefix=self._prefix(), after=after, limit=limit)
            if not page:
                raise ConflictError("The conversation was changed as it was read. Try again.")
            for part in page:
                messages += map(load_message, json.loads(part.data["messages"]))
                size += json_size(part.data["messages"])
            parts += len(page)
        return replace(now, value=replace(now.value, messages=tuple(messages)), size=size)

    def changed(
        self, value: Carried, seconds: float = 0.0, holder: str | bool | None = None
    ) -> tuple[Stored, list[Write]]:
        """The writes that store `value` and lock it for `seconds`, and the records after them."""
        old, new = self.value.messages, value.messages
        start, parts, size, epoch, tail = len(old), self.parts, self.size, self.epoch, self.tail
        writes = []
        if tail is not None and new[tail[0] : len(old)] != old[tail[0] :]:
            start, parts, size, epoch, tail = tail[0], parts - 1, size - tail[1], "", None
            writes = [Write(_PART, self._part_id(parts), None)]
        if added := [dump_message(message) for message in new[start:]]:
            # As text: a model's arguments may nest deeper, or hold larger numbers, than a record.
            text = json.dumps(added, ensure_ascii=False, default=str)
            writes = [Write(_PART, self._part_id(parts), {"messages": text})]
            tail = start, json_size(text)
            parts, size = parts + 1, size + tail[1]
            check_size(size + _HEADER_ROOM)
        epoch, until = epoch or urandom(8).hex(), seconds and time() + seconds
        head: dict[str, Any] = value.header() | {"epoch": epoch, "parts": parts, "lease": until}
        head |= {"holder": holder} if holder else {}
        after = Stored(self.id, value, self.version + 1, epoch, parts, size, tail, until, holder)
        return after, [Write(HEAD, self.id, head, self.version), *writes]

    def deletion(self) -> list[Write]:
        parts = (Write(_PART, self._part_id(number), None) for number in range(self.parts))
        return [Write(HEAD, self.id, None, self.version), *parts]

    def _prefix(self) -> str:
        return f"{len(self.id)}:{self.id}:"  # The length keeps "a" apart from "a:b".

    def _part_id(self, number: int) -> str:
        return f"{self._prefix()}{number:08}"


def busy() -> ConflictError:
    return ConflictError(
        "Another run is using this conversation, which takes one at a time. Wait for it to end, "
        "cancel it, or start a new conversation."
    )
