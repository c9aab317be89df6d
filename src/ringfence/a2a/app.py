"""An agent and a facade behind one ASGI door."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from typing import Any

from ringfence._runtime.checks import check_limit
from ringfence.a2a.facade import A2aLocalFacade
from ringfence.agent import Agent, RunRegistry
from ringfence.context import RequestContext
from ringfence.durable import DurableRuns
from ringfence.durable.inner import Served
from ringfence.errors import UsageError, missing_extra
from ringfence.integrations.guard import (
    MAX_BODY,
    Authenticate,
    Guard,
    Receive,
    Scope,
    Send,
    lifespan,
)
from ringfence.store import Store


class A2aApp:
    """An ASGI application that serves an agent over A2A 1.0, as JSON-RPC. It needs the `a2a` extra.

    Args:
        agent: Answers each message, as a task.
        facade: Answers every method that is not A2A's own.
        authenticate: Takes the headers, and returns the owner, or `None` for a 401. Without it,
            only this machine may call, as the owner `local`.
        store: Keeps conversations. Without it, the latest `max_tasks` are kept in the process.
        context: Makes each call's context from its owner: the place for a budget or a model. A
            task gets a `fork` of it.
        url: The address on the agent card. By default it is the one that the caller used.
        card: Fields that replace the card's own, in A2A's JSON form, such as `description`.
        origins: Web origins that may call, besides loopback ones.
        max_body: The largest request body, in bytes.
        max_tasks: The most tasks held. At the limit, the task that ended first makes room.
        ttl: Seconds for which a task is kept after its end.
        runs: Makes each task a durable run, in place of `store`, `max_tasks` and `ttl`. While a
            server runs this app, its process does their work.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        facade: A2aLocalFacade | None = None,
        authenticate: Authenticate | None = None,
        store: Store | None = None,
        context: Callable[[str], RequestContext] | None = None,
        url: str | None = None,
        card: Mapping[str, Any] | None = None,
        origins: Iterable[str] = (),
        max_body: int = MAX_BODY,
        max_tasks: int = 1000,
        ttl: float = 3600.0,
        runs: DurableRuns | None = None,
    ) -> None:
        try:
            from ringfence.a2a.endpoint import CARD_PATH, Endpoint, make_card
            from ringfence.a2a.tasks.durable import DurableKeeper
            from ringfence.a2a.tasks.held import HeldKeeper
            from ringfence.a2a.tasks.methods import Tasks
        except ImportError as error:
            raise missing_extra("a2a") from error
        if not isinstance(agent, Agent):
            raise UsageError(f"agent is {agent!r:.40}. Pass an Agent.")
        options = (facade, A2aLocalFacade), (store, Store), (url, str), (runs, DurableRuns)
        for value, kind in options:
            if value is not None and not isinstance(value, kind):
                raise UsageError(f"An option is a {type(value).__name__}. Pass a {kind.__name__}.")
        if context is not None and not callable(context):
            raise UsageError(
                "context is a function. Write lambda owner: RequestContext(owner=owner)."
            )
        check_limit("max_body", max_body or 0, least=1)
        check_limit("max_tasks", max_tasks or 0, least=1)
        self._runs = RunRegistry(max_runs=max_tasks, ttl=ttl)
        self._served = served = None if runs is None else Served(runs, agent)
        if served and store not in (None, served.store):
            raise UsageError("Conversations are kept in the store of `runs`. Leave store= out.")
        keeper = (
            DurableKeeper(served) if served else HeldKeeper(agent, self._runs, store, max_tasks)
        )
        endpoint = Endpoint(
            Tasks(keeper),
            facade or A2aLocalFacade(),
            make_card(agent.name, authenticate is not None, runs is not None, card or {}),
            url,
            context or (lambda owner: RequestContext(owner=owner)),
        )
        self._guarded = Guard(
            endpoint,
            authenticate=authenticate,
            origins=origins,
            max_body=max_body,
            public_paths=[CARD_PATH],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            async with AsyncExitStack() as stack:
                stack.push_async_callback(self.aclose)
                if self._served is not None:
                    await stack.enter_async_context(self._served.working())
                return await lifespan(receive, send, stack.aclose)
        # Under a mount, the path starts with the mount's own.
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) or "/"
        return await self._guarded({**scope, "path": path}, receive, send)

    async def aclose(self, *, grace: float = 0.0) -> None:
        """Cancel the tasks that are working after `grace` seconds, and wait for them.

        A server does this as it stops. Call it yourself for a mounted app, which gets no lifespan.
        Durable tasks are not cancelled.
        """
        await self._runs.aclose(grace=grace)
