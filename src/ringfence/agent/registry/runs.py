"""Runs that outlive their caller: how many are held, for how long, and for whom."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from math import inf
from os import urandom
from threading import Lock
from typing import Any, Self, cast, overload

from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import Shared
from ringfence._runtime.substitute import run_context
from ringfence.agent.agent import Agent, Prompt
from ringfence.agent.conversations.conversation import Conversation
from ringfence.agent.events import SomeEvent
from ringfence.agent.registry.handle import RunHandle
from ringfence.agent.registry.keeping import sharing
from ringfence.agent.registry.table import Table
from ringfence.agent.registry.work import AgentWork, LoopWork, OwnLoop, Work
from ringfence.agent.results import RunResult, T_co
from ringfence.context import RequestContext, inner
from ringfence.context.request import Values
from ringfence.errors import NotFoundError, RingfenceError, UsageError
from ringfence.store import Store
from ringfence.store.inner import erased_at, on_erase


class RunRegistry(Shared):
    """Holds, in one process, runs that go on when their caller has left.

    As an async context manager, it cancels what is still running on exit.

    Args:
        max_runs: The most runs held. At the limit, an ended run makes room, and an owner who
            holds many gives first.
        ttl: Seconds for which a run is kept after its end.
        max_events: How many of each run's latest events are kept.
        store: Its `erase` also takes the owner's runs here. Nothing is written to it.
    """

    def __init__(
        self,
        *,
        max_runs: int = 1000,
        ttl: float = 600.0,
        max_events: int = 10_000,
        store: Store | None = None,
    ) -> None:
        check_limit("max_runs", max_runs, least=1, required=True)
        check_limit("ttl", ttl, whole=False, required=True)
        check_limit("max_events", max_events, least=1, required=True)
        if not isinstance(store, Store | None):
            raise UsageError(f"store is a {type(store).__name__}. Give one from open_store(url).")
        self._max_events, self._store = max_events, store
        self._lock = Lock()
        self._table = Table[RunHandle[Any]](max_runs, ttl)
        self._closed = False

    @overload
    def start(
        self,
        agent: Agent[T_co],
        prompt: Prompt,
        *,
        ctx: RequestContext | None = None,
        conversation: Conversation | None = None,
        values: Values | None = None,
        id: str | None = None,
    ) -> RunHandle[T_co]: ...

    @overload
    def start(
        self,
        agent: OwnLoop,
        prompt: object,
        *,
        ctx: RequestContext | None = None,
        values: Values | None = None,
        id: str | None = None,
    ) -> RunHandle[str]: ...

    def start(
        self,
        agent: Agent[Any] | OwnLoop,
        prompt: Any,
        *,
        ctx: RequestContext | None = None,
        conversation: Conversation | None = None,
        values: Values | None = None,
        id: str | None = None,
    ) -> RunHandle[Any]:
        """Start a run on this thread's event loop or, with none, on a thread of its own.

        Args:
            agent: An `Agent`, or your own `loop(ctx, prompt)` that returns an async generator.
            prompt: Text, or a list of text, images and files. Your own loop gets it as it is.
            ctx: The run's request is a `fork` of it. By default it is the current context.
            conversation: Carries an agent's history, document and model from run to run.
            values: More values for the run's request, which inherits only portable ones.
            id: Its name among its owner's runs, taken over from one that has ended. By default
                it is random.

        Raises:
            LimitError: There is no room for it.
            ConflictError: This owner's run of that id is still going on.
        """
        if id is not None and not (isinstance(id, str) and 0 < len(id) <= 200):
            raise UsageError(f"id is {id!r:.40}. Use 1 to 200 characters of text.")
        caller, context = ctx or inner.get_current(), run_context()
        own = caller.fork(values=values) if caller else RequestContext(values=values)
        run = RunHandle[Any]()
        try:
            work = context.run(_work, agent, prompt, own, conversation)
            stores = [] if self._store is None else [self._store]
            if conversation and (kept := conversation._kept.store) and kept is not self._store:
                stores.append(kept)
            run._open(own, id or urandom(16).hex(), self._max_events, stores)
            for store in stores:
                on_erase(store, self, partial(RunRegistry._erase, store=store))
            with self._lock:
                if self._closed:
                    raise UsageError("This RunRegistry is closed. Make a new one for more runs.")
                self._table.add(name := (own.owner, run.id), run)
            try:
                run._start(work, context, partial(self._retire, run, conversation is not None))
            except BaseException:
                with self._lock:
                    self._table.remove(name)
                raise
        except BaseException:
            own.close()
            raise
        return run

    def get(self, ctx: RequestContext, id: str) -> RunHandle[Any]:
        """Find one of this owner's runs, or raise `NotFoundError`."""
        ctx.require_open()
        with self._lock:
            run = self._table.get((ctx.owner, id)) if isinstance(id, str) else None
        if run is not None and ctx.owner is not None:
            for store in run._stores:  # Another process may have erased the owner.
                with suppress(RingfenceError):  # A run stays readable when its store has closed.
                    if (erased := erased_at(store, ctx.owner)) >= run._began_at:
                        self._erase(ctx.owner, store, erased)
        if run is None or run._erased:
            raise NotFoundError(f"There is no run {id!r:.60}. Check the id; it may have expired.")
        return run

    def events(
        self, ctx: RequestContext, id: str, *, after: int = 0
    ) -> AsyncGenerator[SomeEvent[Any], None]:
        """Replay a run's events after number `after`, then follow it until `done`.

        Errors come from this call, before any reading. The reading may outlive `ctx`.

        Raises:
            NotFoundError: This owner has no such run.
            LimitError: Some of those events were dropped. A reader that falls `max_events` behind
                gets it while reading.
            UsageError: `after` is not the number of an event so far, or 0.
        """
        run = self.get(ctx, id)
        check_limit("after", after, required=True)
        run._next(after)
        return cast("AsyncGenerator[SomeEvent[Any], None]", run._follow(after))

    def cancel(self, ctx: RequestContext, id: str) -> RunHandle[Any]:
        """Stop a run, from any thread, without waiting. A run that has ended stays as it is."""
        run = self.get(ctx, id)
        run._cancel()
        return run

    async def aclose(self, *, grace: float = 0.0) -> None:
        """Refuse new runs, give the rest `grace` seconds, then cancel them and wait for them."""
        check_limit("grace", grace, whole=False)
        with self._lock:
            self._closed = True
            runs = list(self._table.runs.values())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    for run in runs:
                        await run._end()
        finally:
            for run in runs:
                run._cancel()
        for run in runs:
            await run._end()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _retire(self, run: RunHandle[Any], chat: bool, result: RunResult[Any]) -> RunResult[Any]:
        name = run._ctx.owner, run.id
        with self._lock:
            earlier = self._table.ended(name[0]) if chat else []
            if run._erased:
                self._table.remove(name)
            else:
                self._table.retire(name)
        return sharing(result, (other._result for other in reversed(earlier) if other._result))

    def _erase(self, owner: str, store: Store, before: float = inf) -> None:
        """Forget the owner's runs that this store covers. A live one goes as it ends."""
        with self._lock:
            runs = [run for (who, _), run in self._table.runs.items() if who == owner]
            runs = [run for run in runs if store in run._stores and run._began_at <= before]
            for run in runs:
                run._erased = True
            for run in self._table.ended(owner):
                if run._erased:
                    self._table.remove((owner, run.id))
        for run in runs:
            run._cancel()


def _work(agent: object, prompt: Any, ctx: RequestContext, chat: Conversation | None) -> Work:
    if isinstance(agent, Agent):
        return AgentWork(ctx, agent.stream(prompt, ctx=ctx, conversation=chat))
    if not callable(agent):
        raise UsageError(
            f"{agent!r:.40} cannot be run. Pass an Agent, or your loop itself: start(loop, prompt)."
        )
    if chat is not None:
        raise UsageError("conversation= is for an Agent. Your own loop keeps its own history.")
    return LoopWork(ctx, agent, prompt)
