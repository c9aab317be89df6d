"""One turn's tool calls: all at once, and each with a result whatever happens."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Awaitable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ringfence._messages import Message, ToolCall, own_copy
from ringfence.agent.hooks import wrapped
from ringfence.agent.journal import Journal, Paused, Resumable, nested
from ringfence.agent.run import Run
from ringfence.agent.state import UNKNOWN, ApprovalAsked, CallEnded, CallReserved, CallStarted, Step
from ringfence.agent.tool_results import failed, succeeded
from ringfence.context import RequestContext
from ringfence.errors import LimitError, Refused, ToolError
from ringfence.tools import Tool
from ringfence.tools.call import perform

log = logging.getLogger("ringfence")
# How long a cancelled tool may take to clean up before the run ends without it.
GRACE_SECONDS = 5.0


class Calls:
    """Each call has a task, so that what it does to `ContextVar`s stays its own."""

    __slots__ = ("_failure", "_left", "_repeats", "_run", "_steps", "_tools", "_wake")

    def __init__(self, run: Run, tools: Mapping[str, Tool]) -> None:
        self._run = run
        self._tools = tools
        self._steps = run.state.steps
        self._repeats: tuple[int, ...] = ()  # Calls that an earlier attempt had let through.
        self._left = len(self._steps)
        self._failure: BaseException | None = None  # Once it is set, the turn is over.
        self._wake: asyncio.Future[None] | None = None

    async def finish(self) -> None:
        """Run the calls. If some must wait, raise `Paused` once the others have ended."""
        run, loop = self._run, asyncio.get_running_loop()
        tasks: list[asyncio.Task[None]] = []
        try:
            if run.audience is not None:
                await run.audience.drained()
            for index, step in enumerate(self._steps):
                tasks.append(_start(self._one(index, step), loop))
            if self._left and self._failure is None:
                self._wake = loop.create_future()
                await self._wake
            if self._failure is not None:
                raise self._failure
        except (Exception, asyncio.CancelledError) as error:
            self._failure = error
            if busy := [task for task in tasks if task.cancel()]:
                await asyncio.wait(busy, timeout=GRACE_SECONDS)
            raise
        if run.state.steps:
            raise Paused

    async def _one(self, index: int, step: Step) -> None:
        run, call = self._run, step.call
        try:
            if self._failure is not None or step.result is not None:
                return
            try:
                if run.journal is not None and run.journal.durable:
                    self._take_up(index, step, run.journal)
                if hooks := run.spec.on_tool:
                    answer = wrapped(partial(self._answer, index), hooks, Message, run.ctx)
                    result = own_copy(await answer(call))
                    if result.role != "tool" or result.tool_call_id != call.id:
                        result = replace(result, role="tool", tool_call_id=call.id)
                else:
                    result = await self._answer(index, call)
            except ToolError as error:
                result = failed(call, str(error))
            except Paused:
                return
            except asyncio.CancelledError:
                if self._failure is not None:
                    raise
                result = step.outcome()  # The tool's own cancellation, so the run goes on.
            if run.state.steps is self._steps:  # Or else the run has ended without it.
                run.note(CallEnded(index, result))
        except KeyboardInterrupt:
            raise
        except Exception as error:  # From a hook, which thereby ends the run.
            self._failure = self._failure or error
        finally:
            self._left -= 1
            if self._wake and not self._wake.done() and (not self._left or self._failure):
                self._wake.set_result(None)

    def _take_up(self, index: int, step: Step, journal: Journal) -> None:
        """Settle what an earlier attempt means for this call, before any hook sees it."""
        if step.repeatable is False:
            raise ToolError(UNKNOWN)
        if journal.leaving or (step.asked and not step.decided):
            raise Paused
        if step.repeatable or step.reserved:
            self._repeats += (index,)

    async def _answer(self, index: int, call: ToolCall) -> Message:
        run, step, journal = self._run, self._steps[index], self._run.journal
        approve, key, took, reserved = run.spec.approve, None, None, index in self._repeats
        again = reserved and step.repeatable is not None
        if step.asked and step.asked.sent.name == call.name:
            call = step.asked.sent  # A decision binds what was asked, whatever a hook says now.
        tool = self._tools.get(call.name)
        if reserved:
            self._repeats = tuple(other for other in self._repeats if other != index)
            if again and (tool is None or not _repeatable(tool)):
                return failed(call, UNKNOWN)
        if tool is None:
            run.meter.record(call.name[:64], "error")
            names = ", ".join(self._tools) or "none"
            return failed(call, f"There is no tool {call.name!r:.80}. The tools are: {names}.")
        if journal is not None and journal.durable:
            key = journal.key(index)
            if tool.serial or tool.min_interval:
                took = partial(run.note, CallReserved(index))
            if approve is None or step.asked:
                approve = partial(self._ask_a_person, index, call, key or "")
        try:
            value = await perform(
                tool,
                run.ctx,
                call,
                approve=approve,
                executor=run.spec.executor,
                key=key,
                started=partial(self._started, index, tool, again),
                took=took,
                reserved=reserved,
            )
            return succeeded(call, value)
        except (KeyboardInterrupt, Refused):  # A scheduler's time limit is also an Exception.
            raise
        except (ToolError, LimitError) as error:
            if step.decided and not step.decided.approve and step.decided.reason:
                return failed(call, f"{error} The reason given: {step.decided.reason}")
            return failed(call, str(error))
        except (Exception, SystemExit) as error:  # sys.exit() in one tool must not end every loop.
            if not run.ctx.closed:
                log.exception("The tool %s failed in context %s", tool.name, run.ctx.id)
            # The type alone: the message may hold a secret, or someone else's data.
            return failed(call, f"{tool.name} failed with {type(error).__name__}.")

    def _ask_a_person(
        self, index: int, sent: ToolCall, key: str, _: RequestContext, shown: ToolCall
    ) -> bool:
        step, shown = self._steps[index], replace(shown, id=key)
        if step.asked is None:
            self._run.note(ApprovalAsked(index, shown, own_copy(sent)))
        if step.asked is None or step.decided is None:
            raise Paused
        # They differ if the tool was changed while the call waited.
        return step.decided.approve and step.asked.shown == shown

    def _started(self, index: int, tool: Tool, again: bool) -> Awaitable[None] | None:
        run = self._run
        if run.state.steps is not self._steps:
            raise Paused
        if not again:
            run.note(CallStarted(index, run.journal is not None and _repeatable(tool)))
        if run.journal is None:
            return None
        if isinstance(tool.fn, Resumable):
            nested.set(run.journal.nested(index))
        return run.journal.save()


def _repeatable(tool: Tool) -> bool:
    return tool.idempotent or isinstance(tool.fn, Resumable)


def _start(work: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop) -> asyncio.Task[None]:
    if sys.version_info >= (3, 12):
        # A call that never suspends is over here, with no trip through the event loop.
        return asyncio.Task(work, loop=loop, eager_start=True)
    return loop.create_task(work)
