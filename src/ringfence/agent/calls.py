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
from ringfence.agent.journal import Paused
from ringfence.agent.run import Run
from ringfence.agent.state import CallEnded, CallStarted
from ringfence.agent.tool_results import failed, succeeded
from ringfence.context import CallRecord
from ringfence.errors import LimitError, Refused, ToolError
from ringfence.tools import Tool
from ringfence.tools.call import perform

log = logging.getLogger("ringfence")
# How long a cancelled tool may take to clean up before the run ends without it.
GRACE_SECONDS = 5.0


class Calls:
    """Each call has a task, so that what it does to `ContextVar`s stays its own."""

    __slots__ = ("_failure", "_left", "_wake", "run", "steps", "tools")

    def __init__(self, run: Run, tools: Mapping[str, Tool]) -> None:
        self.run = run
        self.tools = tools
        self.steps = run.state.steps
        self._left = len(self.steps)
        self._failure: BaseException | None = None  # Once it is set, the turn is over.
        self._wake: asyncio.Future[None] | None = None

    async def finish(self) -> None:
        """Run the calls. If some must wait, raise `Paused` once the others have ended."""
        run, loop = self.run, asyncio.get_running_loop()
        tasks: list[asyncio.Task[None]] = []
        try:
            if run.audience is not None:
                await run.audience.drained()
            for index in range(self._left):
                tasks.append(_start(self._one(index), loop))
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

    def outcome(self, index: int, call: ToolCall) -> Awaitable[Message]:
        """The call's result, as the hooks leave it."""
        return self._hooked(index, call) if self.run.spec.on_tool else self.answer(index, call)

    async def answer(self, index: int, call: ToolCall) -> Message:
        """The call's result, as the hooks get it."""
        if (tool := self.tools.get(call.name)) is None:
            self.run.meter.record(CallRecord(call.name[:64], "error"))
            names = ", ".join(self.tools) or "none"
            return failed(call, f"There is no tool {call.name!r:.80}. The tools are: {names}.")
        try:
            return succeeded(call, await self.perform(index, tool, call))
        except (KeyboardInterrupt, Refused):  # A scheduler's time limit is also an Exception.
            raise
        except (ToolError, LimitError) as error:
            return failed(call, str(error))
        except (Exception, SystemExit) as error:  # sys.exit() in one tool must not end every loop.
            if not self.run.ctx.closed:
                log.exception("The tool %s failed in context %s", tool.name, self.run.ctx.id)
            # The type alone: the message may hold a secret, or someone else's data.
            return failed(call, f"{tool.name} failed with {type(error).__name__}.")

    def perform(self, index: int, tool: Tool, call: ToolCall) -> Awaitable[Any]:
        run = self.run
        # With no journal, nobody needs the entry: only the state must know that the call began.
        started = partial(self.start, index, False) if run.journal else self.steps[index].start
        approve, executor = run.spec.approve, run.spec.executor
        return perform(tool, run.ctx, call, approve=approve, executor=executor, started=started)

    async def start(self, index: int, repeatable: bool) -> None:
        """Write, then act: the tool runs only once this has returned."""
        run = self.run
        if run.state.steps is not self.steps or run.journal is None:
            raise Paused  # The run has ended, and this call ignored its cancellation.
        run.note(CallStarted(index, repeatable))
        await run.journal.save()

    async def _one(self, index: int) -> None:
        run, step = self.run, self.steps[index]
        try:
            if self._failure is not None or step.result is not None:
                return
            try:
                result = await self.outcome(index, step.call)
            except ToolError as error:
                result = failed(step.call, str(error))
            except Paused:
                return
            except asyncio.CancelledError:
                if self._failure is not None:
                    raise
                result = step.outcome()  # The tool's own cancellation, so the run goes on.
            if run.state.steps is self.steps:  # Or else the run has ended without it.
                run.note(CallEnded(index, result))
        except KeyboardInterrupt:
            raise
        except Exception as error:  # From a hook, which thereby ends the run.
            self._failure = self._failure or error
        finally:
            self._left -= 1
            if self._wake and not self._wake.done() and (not self._left or self._failure):
                self._wake.set_result(None)

    async def _hooked(self, index: int, call: ToolCall) -> Message:
        run = self.run
        step = wrapped(partial(self.answer, index), run.spec.on_tool, Message, run.ctx)
        result: Message = own_copy(await step(call))
        if result.role != "tool" or result.tool_call_id != call.id:
            return replace(result, role="tool", tool_call_id=call.id)
        return result


def _start(work: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop) -> asyncio.Task[None]:
    if sys.version_info >= (3, 12):
        # A call that never suspends is over here, with no trip through the event loop.
        return asyncio.Task(work, loop=loop, eager_start=True)
    return loop.create_task(work)
