"""What a journal is, what can be asked of it, and the rule by which it changes."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from secrets import randbits
from time import monotonic
from typing import Any, NamedTuple

from ringfence.errors import ConflictError
from ringfence.store.base import Write


class Key(NamedTuple):
    owner: str
    kind: str
    id: str


class Held(ConflictError):
    """Another worker has a live lease."""


class LeaseLost(ConflictError):
    """The lease was taken over, revoked or erased."""


@dataclass(frozen=True, slots=True)
class Head:
    """A journal without its entries. `held` and `due` are by the database's clock."""

    key: Key
    length: int
    state: str
    lane: str
    queue: str
    data: dict[str, Any]
    held: bool
    due: bool


class Lease:
    """One worker's claim on one key. It holds nothing until a `Change` takes it.

    Attributes:
        on_lost: Called once, from any thread, if the lease is lost while it is held.
        on_renewed: Called on the heartbeat's thread after each renewal.
        on_tick: Called there about four times a second. None of the three may block.
        watched: Look four times a second, not only at each renewal, for a loss to another process.
    """

    def __init__(self, key: Key, seconds: float, on_lost: Callable[[], object] | None) -> None:
        self.key = key
        self.seconds = seconds
        self.on_lost = on_lost
        self.on_renewed: Callable[[], object] | None = None
        self.on_tick: Callable[[], object] | None = None
        self.watched = False
        self.token = randbits(63) | 1
        self.number = 0  # of its row
        self.until = inf  # on the monotonic clock, as is `renew_at`
        self.renew_at = inf
        self.dropped = False
        self.leaving = False  # its release is on the way

    @property
    def lost(self) -> bool:
        # By the clock too, so that a process that was frozen knows as soon as it wakes.
        return monotonic() >= self.until

    def drop(self) -> None:
        """Stop the heartbeat, without any write. The lease then lapses."""
        self.dropped = True


@dataclass(slots=True, kw_only=True)
class Change:
    """One change to one journal. `None` keeps what is there.

    Attributes:
        lease: `LeaseLost` unless the row has its token. One that merely lapsed still counts.
        take: Acquire it for `lease` if it is free or has lapsed, or else raise `Held`.
        force: Take it even from a live holder. With no `lease`, only revoke it.
        at: The length that the journal must have, or else `ConflictError`.
        entries: JSON texts to append.
        due_in: Seconds from now until it is due. `math.inf` is never.
        writes: Records of the same owner, in the same transaction.
        release: Give the lease up. A row with no lease, entries or state vanishes.
        delete: Remove the row and its entries.
    """

    key: Key
    lease: Lease | None = None
    take: bool = False
    force: bool = False
    at: int | None = None
    entries: Sequence[str] = ()
    state: str | None = None
    lane: str | None = None
    queue: str | None = None
    data: dict[str, Any] | None = None
    due_in: float | None = None
    writes: Sequence[Write] = ()
    release: bool = False
    delete: bool = False


class Row(NamedTuple):
    """A head as it is stored. The defaults are those of a key that has none."""

    number: int = 0
    length: int = 0
    state: str = ""
    lane: str = ""
    queue: str = ""
    data: str = "{}"
    due: float = inf
    token: int = 0
    expires: float = 0.0
    term: float = 0.0  # the lease's length

    def head(self, key: Key, now: float) -> Head:
        try:
            data = json.loads(self.data)
        except ValueError:
            data = None
        # A damaged head has no data, and its reader says so. To raise would spoil a whole page.
        data = data if isinstance(data, dict) else {}
        return Head(key, *self[1:5], data, self.expires > now, self.due <= now)


def compact(data: dict[str, Any]) -> str:
    return json.dumps(data, separators=(",", ":"))


def changed(row: Row | None, change: Change, now: float, number: Callable[[], int]) -> Row | None:
    """The row after the change, or `None` if there is none. Every back end keeps this one rule."""
    old, lease, key = row or Row(), change.lease, change.key
    token, expires, term = old.token, old.expires, old.term
    if lease and token != lease.token and not change.force:
        if not change.take:
            raise LeaseLost(f"The lease on the {key.kind} {key.id!r} was lost. Stop working on it.")
        if expires > now:
            raise Held(f"Another worker has the {key.kind} {key.id!r}. Wait until it has finished.")
    if change.at is not None and change.at != old.length:
        raise ConflictError(
            f"The {key.kind} {key.id!r} has {old.length} entries, not {change.at}, so nothing was "
            "written. Read it again."
        )
    if lease and not change.release:
        token, expires, term = lease.token, now + lease.seconds, lease.seconds
    elif lease or change.force:
        token, expires, term = 0, 0.0, 0.0
    length = old.length + len(change.entries)
    state = old.state if change.state is None else change.state
    if change.delete or not (token or length or state):
        return None
    return Row(
        old.number or number(),
        length,
        state,
        old.lane if change.lane is None else change.lane,
        old.queue if change.queue is None else change.queue,
        old.data if change.data is None else compact(change.data),
        old.due if change.due_in is None else now + change.due_in,
        token,
        expires,
        term,
    )
