"""A durable run's tool calls: they can wait for a person, and follow on from an attempt."""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ringfence._messages import Message, ToolCall, own_copy
from ringfence.agent.calls import Calls
from ringfence.agent.journal import Journal, Paused, Resumable, nested
from ringfence.agent.run import Run
from ringfence.agent.state import UNKNOWN, ApprovalAsked, CallReserved
from ringfence.context import RequestContext
from ringfence.errors import ToolError
from ringfence.tools import Tool
from ringfence.tools.call import perform


class DurableCalls(Calls):
    __slots__ = ("_journal", "_let_through")

    def __init__(self, run: Run, tools: Mapping[str, Tool], journal: Journal) -> None:
        super().__init__(run, tools)
        self._journal = journal
        # An earlier attempt had these approved, and took their share of the limits.
        self._let_through = {n for n, s in enumerate(self.steps) if s.repeatable or s.reserved}

    def outcome(self, index: int, call: ToolCall) -> Awaitable[Message]:
        """What an earlier attempt has settled, no hook sees again."""
        step = self.steps[index]
        if step.repeatable is False or (step.repeatable and call.name not in self.tools):
            raise ToolError(UNKNOWN)
        if self._journal.leaving or (step.asked and not step.decided):
            raise Paused
        return super().outcome(index, call)

    async def perform(self, index: int, tool: Tool, call: ToolCall) -> Any:
        run, step, key = self.run, self.steps[index], self._journal.key(index)
        if step.asked and step.asked.sent.name == call.name:
            call = step.asked.sent  # A decision binds what was asked, whatever a hook says now.
        reserved = index in self._let_through
        self._let_through.discard(index)
        again = reserved and step.repeatable is not None
        if again and not _repeatable(tool):
            raise ToolError(UNKNOWN)
        asks = run.spec.approve is None or step.asked
        queues = tool.serial or tool.min_interval
        try:
            return await perform(
                tool,
                run.ctx,
                call,
                approve=partial(self._ask, index, call, key or "") if asks else run.spec.approve,
                executor=run.spec.executor,
                key=key,
                started=partial(self._begin, index, tool, again),
                took=partial(run.note, CallReserved(index)) if queues else None,
                reserved=reserved,
            )
        except ToolError as error:
            if step.decided and not step.decided.approve and step.decided.reason:
                raise ToolError(f"{error} The reason given: {step.decided.reason}") from None
            raise

    def _ask(
        self, index: int, sent: ToolCall, key: str, _: RequestContext, shown: ToolCall
    ) -> bool:
        step, shown = self.steps[index], replace(shown, id=key)
        if step.asked is None:
            self.run.note(ApprovalAsked(index, shown, own_copy(sent)))
        if step.asked is None or step.decided is None:
            raise Paused
        # They differ if the tool was changed while the call waited.
        return step.decided.approve and step.asked.shown == shown

    async def _begin(self, index: int, tool: Tool, again: bool) -> None:
        await (self._journal.save() if again else self.start(index, _repeatable(tool)))
        if isinstance(tool.fn, Resumable):
            nested.set(self._journal.nested(index))


def _repeatable(tool: Tool) -> bool:
    return tool.idempotent or isinstance(tool.fn, Resumable)
