"""Checks of what the application passes to `DurableRuns`."""

from __future__ import annotations

from collections.abc import Iterable
from types import MappingProxyType
from typing import Any

from ringfence.agent import Agent
from ringfence.context import RequestContext
from ringfence.context.inner import owner_of
from ringfence.durable.books import missing
from ringfence.durable.format import KIND
from ringfence.errors import UsageError
from ringfence.store.inner import Key


def by_name(agents: Iterable[Agent[Any]]) -> MappingProxyType[str, Agent[Any]]:
    named: dict[str, Agent[Any]] = {}
    for agent in agents if isinstance(agents, Iterable) else (None,):
        if not isinstance(agent, Agent):
            raise UsageError("agents is a list of Agents. Write DurableRuns(store, [agent]).")
        if named.setdefault(checked_name("An agent's name", agent.name), agent) is not agent:
            raise UsageError(f"Two agents are named {agent.name}. Give each its own Agent(name=).")
    return MappingProxyType(named)


def key_of(ctx: RequestContext, id: str) -> Key:
    owner = owner_of(ctx)
    if not (isinstance(id, str) and 0 < len(id) <= 200):
        raise missing(id)
    return Key(owner, KIND, id)


def checked_name(what: str, name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= 200):
        raise UsageError(f"{what} is {name!r:.40}. Use 1 to 200 characters of text.")
    return name
