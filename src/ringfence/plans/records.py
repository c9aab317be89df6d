"""Plans in a store. Each move is a compare-and-swap, so of any racers exactly one makes it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from time import time
from typing import Literal, TypeAlias

from ringfence.documents.shelf import FORMAT, new_id, readable
from ringfence.errors import ConflictError, NotFoundError
from ringfence.store import Record, Store, Write
from ringfence.store.inner import Change, Held, Key, journals

PLAN, DRAFT = "plan", "plan-draft"
MAX_TEXT_CHARS = 100_000
Status: TypeAlias = Literal[
    "strategize", "execute", "apply", "applied", "cancelled", "failed", "error"
]


@dataclass(frozen=True, slots=True)
class Plan:
    """A plan, as it was when the call returned.

    Attributes:
        id: The plan's id.
        status: `strategize` (created), `execute` (the agent is working), `apply` (the draft is
            ready), `applied`, `cancelled`, `failed` (the agent stopped short) or `error`.
        goal: The agent's prompt.
        document: The id of the document that the agent starts on.
        summary: The agent's last text, once it has stopped.
        reason: Why the status is `failed` or `error`.
    """

    id: str
    status: Status
    goal: str
    document: str
    summary: str = ""
    reason: str = ""


def as_plan(record: Record) -> Plan:
    fields = ("status", "goal", "document", "summary", "reason")
    return Plan(record.id, *(record.data[field] for field in fields))


@dataclass(frozen=True, slots=True)
class Records:
    """One owner's plans."""

    store: Store
    owner: str

    def add(self, goal: str, document: str) -> Record:
        data = {"format": FORMAT, "status": "strategize", "goal": goal, "document": document}
        record = Record(new_id("plan"), 1, data | {"summary": "", "reason": "", "expires": 0})
        self.store.write(self.owner, Write(PLAN, record.id, record.data, 0))
        return record

    def read(self, id: str) -> Record:
        record = self.store.get(self.owner, PLAN, id)
        if record is None:
            raise NotFoundError(f"There is no plan {id!r:.80}. List the plans to find its id.")
        readable(record)
        return record

    def settled(self, record: Record) -> Record:
        """The plan, after giving up on a worker whose lease has run out. Any reader does this."""
        # A worker of an earlier release has no lease but `expires`.
        while readable(record)["status"] == "execute" and record.data["expires"] < time():
            reason = "The worker died or stalled, and its lease ran out. Create a new plan."
            after, write = moved(record, status="error", reason=reason)
            log, key = journals(self.store), self.key(record.id)
            try:
                ours = log.lease(key, 1)
                log.commit_sync(Change(key=key, lease=ours, take=True, delete=True, writes=[write]))
            except Held:
                break
            except ConflictError:
                after = self.read(record.id)
            record = after
        return record

    def load(self, id: str) -> Record:
        return self.settled(self.read(id))

    def move(self, record: Record, *also: Write, **fields: object) -> Record | None:
        """Change the plan and write `also` in one transaction. `None` if someone else was first."""
        after, write = moved(record, **fields)
        with suppress(ConflictError):
            if record.data["status"] == "execute":
                self.revoke(record.id, write, *also)
            else:
                self.store.write(self.owner, write, *also)
            return after
        return None

    def revoke(self, id: str, *writes: Write) -> None:
        """Write, and remove whatever lease the plan has."""
        journals(self.store).commit_sync(Change(key=self.key(id), delete=True, writes=writes))

    def key(self, id: str) -> Key:
        return Key(self.owner, PLAN, id)


def moved(record: Record, **fields: object) -> tuple[Record, Write]:
    """The plan with these fields changed, and the compare-and-swap that makes it so."""
    data = record.data | fields
    return Record(record.id, record.version + 1, data), Write(PLAN, record.id, data, record.version)
