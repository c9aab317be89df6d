"""What each kind of store does for journals."""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from secrets import randbits
from time import monotonic
from typing import Any

from ringfence.errors import StoreError
from ringfence.store.base import Write
from ringfence.store.erasure import Erased, work_began
from ringfence.store.heads import Change, Head, Key, Lease, Row, changed
from ringfence.store.waits import may_pass

RETRY_SECONDS = 20.0
DOUBT_SECONDS = 2.0  # for an error that does not look as if it will pass


class Job:
    """One caller's changes, which commit together."""

    def __init__(self, changes: Sequence[Change], writes: list[Write]) -> None:
        self.changes = changes
        self.writes = writes
        self.owner = changes[0].key.owner
        self.began = work_began(self.owner)
        self.context = copy_context()
        self.asked = monotonic()
        self.waiter: Any = None  # a future, of asyncio or of threads
        self.error: BaseException | None = None
        self.rows: dict[Key, Row | None] = {}  # as the changes leave them

    def work_out(
        self, rows: Mapping[Key, Row | None], now: float, number: Callable[[], int], erased: float
    ) -> list[tuple[Change, Row | None]]:
        """Each change with the row that it leaves. It raises if one is refused."""
        self.rows, steps = {}, []
        for change in self.changes:
            key = change.key
            before = self.rows[key] if key in self.rows else rows.get(key)
            self.rows[key] = row = changed(before, change, now, number)
            steps.append((change, row))
        if erased > self.began:
            raise Erased
        return steps


class Batch:
    """Jobs that share a transaction. Its stamp lets a second try recognise the first."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.tries = 0
        self._stamp = 0

    @property
    def stamp(self) -> int:
        self._stamp = self._stamp or randbits(63)
        return self._stamp


class Backend(ABC):
    keeps_entries = True
    threads = 1  # batches at once. With 0, each caller commits for itself.
    batch_size = 64

    def patience(self, error: Exception) -> float:
        """For how many seconds a commit that meets this error is tried again."""
        return RETRY_SECONDS if may_pass(error) else DOUBT_SECONDS * isinstance(error, StoreError)

    @abstractmethod
    def commit(self, batch: Batch) -> None:
        """Set each job's `error` and `rows`. If it raises, it can be called again."""

    @abstractmethod
    def renew(self, leases: Sequence[Lease], *, extend: bool) -> dict[int, float]:
        """The seconds that each token has left. One that is gone is left out."""

    @abstractmethod
    def read(self, key: Key, after: int) -> tuple[Head | None, builtins.list[str]]: ...

    @abstractmethod
    def list(
        self, owner: str, kind: str, state: str | None, queue: str | None, limit: int, oldest: bool
    ) -> builtins.list[Head]: ...

    @abstractmethod
    def due(self, kind: str, lanes: Sequence[str], limit: int, last: str) -> builtins.list[Head]:
        """Each owner's first, then each one's second, from the owner after `last`.

        An owner's held rows count as its first turns.
        """
