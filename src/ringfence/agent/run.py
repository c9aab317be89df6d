"""What the steps of one run share: its context, its state, and who hears of each entry."""

from __future__ import annotations

import logging
from typing import Protocol

from ringfence._messages import Kind
from ringfence.agent.journal import Journal
from ringfence.agent.spec import Spec
from ringfence.agent.state import CallEnded, Entry, Replied, State
from ringfence.context import RequestContext, inner
from ringfence.errors import UsageError

log = logging.getLogger("ringfence")


class Audience(Protocol):
    """Whoever watches a run as it goes."""

    async def emit(self, kind: Kind, text: str) -> None:
        """Take a piece of the reply under way."""

    def take_shown(self) -> str:
        """The text that was shown of a reply which will not be finished."""

    def ask_again(self) -> None:
        """The model is about to be asked for the same turn once more."""

    def add(self, entry: Entry) -> None:
        """Take an entry, before the journal does."""

    async def drained(self) -> None:
        """Wait until the run may go on."""


class Run:
    """All that belongs to one run. The agent holds none of it."""

    __slots__ = (
        "_debug",
        "agent",
        "audience",
        "ctx",
        "journal",
        "limits_cost",
        "meter",
        "spec",
        "state",
    )

    def __init__(
        self, agent: object, spec: Spec, ctx: RequestContext | None, journal: Journal | None
    ) -> None:
        if ctx is not None and not isinstance(ctx, RequestContext):
            raise UsageError(f"ctx is {ctx!r:.40}. Pass a RequestContext.")
        self.agent = agent
        self.spec = spec
        self.journal = journal
        self.audience: Audience | None = None
        caller = ctx or inner.get_current()
        self.ctx = RequestContext() if caller is None else inner.prepare_run(caller)
        self.meter = inner.meter(self.ctx)
        self.limits_cost = self.meter.limits_cost()
        self.state = State()
        self._debug = log.isEnabledFor(logging.DEBUG)

    def note(self, entry: Entry) -> None:
        """The one way in which a run's state changes."""
        if self._debug:
            self._log(entry)
        entry.fold(self.state)
        if self.audience is not None:
            self.audience.add(entry)
        if self.journal is not None:
            self.journal.add(entry)

    def _log(self, entry: Entry) -> None:
        """Names and counts only: a log is read by people who may not read the content."""
        where = self.spec.name, self.ctx.id
        if isinstance(entry, Replied):
            counts = self.state.turns + 1, len(entry.message.tool_calls), self.meter.usage().tokens
            log.debug("%s in context %s: turn %d, %d call(s), %d tokens so far", *where, *counts)
        elif isinstance(entry, CallEnded):
            name = self.state.steps[entry.index].call.name
            outcome = "failed" if entry.result.is_error else "ended"
            log.debug("%s in context %s: the call to %.64r %s", *where, name, outcome)
