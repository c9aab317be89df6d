"""Where a run's entries are kept, and the writing that goes on behind it."""

from __future__ import annotations

import asyncio
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar

from ringfence.agent.state import Entry, State
from ringfence.context import RequestContext


class Paused(asyncio.CancelledError):
    """Unwinds a run that cannot go on here: it waits, is handed over, or lost its lease."""


class Journal(ABC):
    """What the loop asks of a conversation or a durable run. A plain run has none."""

    # Whether it outlives the process, so that its run can wait and be taken up again.
    durable = False
    # Whether its worker is shutting down, so that no new step should begin.
    leaving = False
    conversation: str | None = None

    @abstractmethod
    async def open(self, ctx: RequestContext, stop: Callable[[], None]) -> State:
        """The state to go on from. It may call `stop` from any thread, to interrupt the run."""

    @abstractmethod
    def add(self, entry: Entry) -> None:
        """Take an entry that was just folded into the state."""

    @abstractmethod
    async def save(self) -> None:
        """Return once every entry so far is stored, or raise `Paused`."""

    @abstractmethod
    async def close(self) -> None:
        """Follows each `open`, even one that failed. It raises what kept entries from the store."""

    def key(self, index: int) -> str | None:
        """The `CallKey` of a call of the open turn."""
        return None

    def nested(self, index: int) -> Journal | None:
        """The journal for the sub-agent that a call of the open turn runs."""
        return None


class Resumable:
    """A tool's function that is itself a run. It finds its journal in `nested`."""


nested: ContextVar[Journal | None] = ContextVar("ringfence.nested", default=None)
# For hooks that trace: the id of the conversation that their run goes on with.
conversation_id: ContextVar[str | None] = ContextVar("ringfence.conversation", default=None)


class Writer:
    """Commits in a task of its own, so that a frozen store never holds up a cancellation.

    What is added in one pass of the event loop shares a commit, as a turn's calls do.

    Attributes:
        error: Why a commit failed. No other is tried after it.
        since: When the commit under way began, on the event loop's clock.
    """

    def __init__(self, commit: Callable[[], Awaitable[None]], stop: Callable[[], None]) -> None:
        self._commit, self._stop = commit, stop
        self._added = self._saved = 0
        self._progress = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        self.error: Exception | None = None
        self.since = 0.0

    def touch(self) -> None:
        """Say that there is something to commit."""
        self._added += 1
        if self.task is None and self.error is None:
            loop = asyncio.get_running_loop()
            self.since = loop.time()
            # An empty Context, or a hook's override would be saved as the run's own value.
            self.task = loop.create_task(self._drain(), context=Context())

    async def saved(self) -> None:
        """Wait for all that was added so far."""
        wanted = self._added
        while self._saved < wanted:
            if self.task is None:
                raise Paused
            await self._progress.wait()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self._stop()

    async def _drain(self) -> None:
        try:
            if sys.version_info < (3, 12):
                await asyncio.sleep(0)  # There a turn's calls start only after this task has.
            while self._saved < self._added and self.error is None:
                upto, self.since = self._added, asyncio.get_running_loop().time()
                await self._commit()
                self._saved = upto
                self._wake()
        except Exception as error:
            self.fail(error)
        finally:
            self.task = None
            self._wake()

    def _wake(self) -> None:
        self._progress.set()
        self._progress.clear()
