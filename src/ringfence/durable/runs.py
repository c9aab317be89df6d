"""Durable runs as the application uses them."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from os import getpid, urandom
from typing import Any, Literal, Self, get_args

from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import Shared
from ringfence._runtime.loops import call_in, running_loop
from ringfence._runtime.substitute import run_context
from ringfence.agent import Agent
from ringfence.agent.agent import Prompt, as_message
from ringfence.agent.events import SomeEvent
from ringfence.agent.state import Decided
from ringfence.context import RequestContext, inner
from ringfence.context.inner import owner_of
from ringfence.durable.arguments import by_name, checked_name, key_of
from ringfence.durable.attempt import MakeContext
from ringfence.durable.books import KEEP_SECONDS, Books
from ringfence.durable.crew import Crew, Slot
from ringfence.durable.engine import Engine, Outbox
from ringfence.durable.format import KIND, Opened
from ringfence.durable.opening import open_run
from ringfence.durable.reading import Reader
from ringfence.durable.scope import model_refused
from ringfence.durable.status import DurableRun, Status
from ringfence.durable.story import Story
from ringfence.durable.sync import SyncRuns
from ringfence.durable.worker import Worker
from ringfence.errors import ConflictError, NotFoundError, UsageError
from ringfence.store import Store
from ringfence.store.inner import Key


class DurableRuns(Shared):
    """Runs whose every step is stored before it is taken, so that any worker can carry them on.

    Each call works from any process on the same store, and sees only the runs of `ctx.owner`.
    Inside `async with`, this process does the work too, and takes up what a dead one left.

    Args:
        store: From `open_store`.
        agents: Those that may be started or worked on here. Runs find theirs by its name.
        lease: Seconds after which a silent worker's runs go to another.
        keep: Seconds for which an ended run is kept, and for which a run waits for a person.
        context: Makes the request from its snapshot, at each attempt. By default it is
            `RequestContext.restore`.
        engine: Sends the work to other processes, as `CeleryEngine` does.
        max_runs: The most runs that this process works on at once. The rest stay queued.

    Attributes:
        sync: The same calls, and `with`, for sync code.
    """

    sync: SyncRuns

    def __init__(
        self,
        store: Store,
        agents: Iterable[Agent[Any]],
        *,
        lease: float = 10.0,
        keep: float = KEEP_SECONDS,
        context: MakeContext | None = None,
        engine: Engine | None = None,
        max_runs: int = 256,
    ) -> None:
        if not isinstance(store, Store):
            raise UsageError("DurableRuns takes a Store. Pass open_store(url), not the URL.")
        check_limit("lease", lease, whole=False, required=True, zero=False)
        check_limit("keep", keep, whole=False, required=True)
        check_limit("max_runs", max_runs, least=1, required=True)
        books = Books(store, lease)
        if not books.journals.keeps_entries:
            raise UsageError(
                f"A {type(store).__name__} cannot keep durable runs. Use a store from open_store."
            )
        self._crew = Crew(books, by_name(agents), context or RequestContext.restore)
        self._books, self._reader = books, Reader(self._crew)
        self._keep, self._max_runs = keep, max_runs
        if engine is not None and not (hasattr(engine, "_bind") and hasattr(engine, "_send")):
            raise UsageError(f"engine is {engine!r:.40}. Pass CeleryEngine(app), or leave it out.")
        self._outbox = None if engine is None else Outbox(books, engine)
        self._restores = context is None
        self._worker: Worker | None = None
        self.sync = SyncRuns(self)
        if engine is not None:
            engine._bind(self)  # noqa: SLF001

    async def start(
        self,
        ctx: RequestContext,
        agent: Agent[Any],
        prompt: Prompt,
        *,
        conversation: str | None = None,
        id: str | None = None,
        if_busy: Literal["queue", "refuse"] = "queue",
    ) -> DurableRun:
        """Store a run, and return once it is safe.

        Args:
            ctx: The run gets its owner, document, model name, portable variables and limits.
            agent: One of `agents`.
            prompt: Text, or a list of text, images and files.
            conversation: The id of a conversation in the same store.
            id: Starting the same id again gives the same run. By default it is random.
            if_busy: What to do if the conversation has a run: wait in line, or refuse.

        Raises:
            ConflictError: The id has another prompt, or the conversation is busy and you refuse.
        """
        return await self._reader.status(
            await self._open(ctx, agent, prompt, conversation, id, if_busy)
        )

    async def _open(
        self,
        ctx: RequestContext,
        agent: Agent[Any],
        prompt: Prompt,
        conversation: str | None,
        id: str | None,
        if_busy: str,
        *served: Any,
    ) -> Story:
        key = Key(owner_of(ctx), KIND, urandom(12).hex() if id is None else checked_name("id", id))
        if not isinstance(agent, Agent) or self._crew.agents.get(agent.name) is not agent:
            raise UsageError(f"{agent!r:.60} is not known here. Add it to DurableRuns(agents=).")
        if if_busy not in ("queue", "refuse"):
            raise UsageError(f"if_busy is {if_busy!r:.40}. Use 'queue' or 'refuse'.")
        if not isinstance(ctx.model, str | None):
            raise model_refused()
        if self._restores and inner.quota(ctx) is not None:
            raise UsageError(
                "The request has a quota, which a worker must be given again. Pass DurableRuns("
                "context=lambda snapshot: RequestContext.restore(snapshot, quota=quota))."
            )
        chat = None if conversation is None else checked_name("conversation", conversation)
        opened = Opened(agent.name, urandom(8).hex(), self._keep, chat, as_message(prompt))
        sent, request = bool(self._outbox), ctx.snapshot()
        door = self._books.journals.arrivals(key.owner)
        await door.enter()
        try:
            with ctx.bind():  # The store shares its threads by the current owner.
                story, ready = await open_run(
                    self._crew, self._here(), key, opened, request, if_busy, sent, *served
                )
        finally:
            door.leave()
        if ready:
            await self._hand_on(key)
        return story

    async def get(self, ctx: RequestContext, id: str) -> DurableRun:
        """One of this owner's runs, or `NotFoundError`."""
        return await self._reader.status(await self._books.read(Story(key_of(ctx, id))))

    async def list(
        self, ctx: RequestContext, *, status: Status | None = None, limit: int = 100
    ) -> builtins.list[DurableRun]:
        """This owner's latest runs, newest first."""
        if status is not None and status not in get_args(Status):
            raise UsageError(f"status is {status!r:.40}. Use queued, running, waiting or ended.")
        check_limit("limit", limit, least=1, required=True)
        return await self._reader.list(owner_of(ctx), status, limit)

    async def wait(self, ctx: RequestContext, id: str) -> DurableRun:
        """Wait until the run has ended, or waits for a person. Cancelling leaves it going."""
        key, worker = key_of(ctx, id), self._here()
        slot = worker.slots.get(key) if worker else None
        return await self._reader.settled(key, slot.task if slot else None)

    def events(
        self, ctx: RequestContext, id: str, *, after: int = 0
    ) -> AsyncGenerator[SomeEvent[Any], None]:
        """Replay the run's events after number `after`, then follow it until `done`.

        The reading may outlive `ctx`. A run that is not there raises at the first read.
        """
        check_limit("after", after, required=True)
        return self._reader.events(key_of(ctx, id), after)

    async def decide(
        self, ctx: RequestContext, id: str, call_id: str, *, approve: bool, reason: str = ""
    ) -> DurableRun:
        """Approve or deny one of the run's `pending` calls. The model reads a denial's `reason`.

        Raises:
            ConflictError: The opposite was decided, or the run ended without a decision.
        """
        key = key_of(ctx, id)
        if not (isinstance(approve, bool) and isinstance(reason, str)):
            raise UsageError("approve must be True or False, and reason must be text.")
        while True:
            story = await self._books.read(Story(key))
            if story.status == "waiting" and story.due:  # No worker was there to end the wait.
                await self._books.expire(key)
                continue
            if not isinstance(call_id, str) or call_id not in story.asked:
                raise NotFoundError(f"The run has no call {call_id!r:.80}. Use run.pending[0].id.")
            if (before := story.asked[call_id]) is not None and before.approve == approve:
                break
            if before is not None or story.closed is not None:
                what = "the opposite was decided" if before else "the run has ended"
                raise ConflictError(f"It is too late to decide: {what}. Read the run again.")
            with suppress(ConflictError):  # The run moved on as it was read.
                await self._books.decide(story, [Decided(call_id, approve, reason)])
                await self._hand_on(key)
                break
        return await self._reader.status(story)

    async def cancel(self, ctx: RequestContext, id: str) -> DurableRun:
        """End the run now, wherever it is. One that has ended stays as it is."""
        return await self._reader.status(await self._books.cancel(key_of(ctx, id)))

    async def resume(self, ctx: RequestContext, id: str) -> DurableRun:
        """Work on the run here, as far as it goes. If another worker has it, it is left alone."""
        key = key_of(ctx, id)
        while True:
            slot = Slot()
            slot.task = asyncio.create_task(self._crew.drive(key, slot), context=run_context())
            if worker := self._here():
                worker.host(slot, slot.task)
            story = await slot.outcome()
            again = story.status == "queued" if story else await self._books.expire(key)
            if slot.leaving or not again:
                return await self._reader.status(story or await self._books.read(Story(key)))

    async def aclose(self, *, grace: float = 5.0) -> None:
        """Stop working. Runs are handed over at their next step, or stopped after `grace`."""
        check_limit("grace", grace, whole=False)
        worker, self._worker = self._working(), None
        if worker is not None and worker.loop is running_loop():
            await worker.close(grace)
        elif worker is not None:
            await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(worker.close(grace), worker.loop)
            )

    async def __aenter__(self) -> Self:
        if self._working() is not None:
            raise UsageError("This DurableRuns is working already. Enter it once in a process.")
        self._worker = Worker(self._crew, self._max_runs, self._outbox)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _hand_on(self, key: Key) -> None:
        if self._outbox is not None:
            await self._outbox.send(key)
        elif worker := self._working():
            call_in(worker.loop, worker.offer, key, run_context())

    def _working(self) -> Worker | None:
        """The worker, unless it stayed behind in a fork or its loop has closed."""
        worker = self._worker
        return worker if worker and worker.pid == getpid() and not worker.loop.is_closed() else None

    def _here(self) -> Worker | None:
        worker = self._working()
        return worker if worker and worker.loop is running_loop() else None
