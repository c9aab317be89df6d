"""One turn's tool calls: all at once, and each with a result whatever happens."""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_json

from ringfence.agent.hooks import wrapped
from ringfence.errors import ToolError
from ringfence.models import Message, ToolCall
from ringfence.tools import Tool

if TYPE_CHECKING:
    from ringfence.agent.loop import Run

log = logging.getLogger("ringfence")
MAX_RESULT_CHARS = 100_000
# How long a cancelled tool may take to clean up before the run ends without it.
GRACE_SECONDS = 5.0
_UNFINISHED = "The call was cancelled; outcome unknown."


def tidied(message: Message, used_ids: list[str]) -> Message:
    """The model's message, with an id of its own for each call, and the arguments parsed."""
    calls, used = [], set(used_ids)
    for call in message.tool_calls:
        call_id, arguments, number = call.id, call.arguments, len(used_ids)
        while not call_id or call_id in used:
            number += 1
            call_id = f"call_{number}"
        used.add(call_id)
        used_ids.append(call_id)
        if isinstance(arguments, str):
            try:
                parsed = from_json(arguments.strip() or "{}", allow_inf_nan=False)
                arguments = parsed if isinstance(parsed, dict) else arguments
            except (ValueError, TypeError):
                pass  # It stays text, and the tool reports what is wrong with it.
        calls.append(ToolCall(call.name, arguments, call_id, call.extra))
    m = message
    return Message(m.role, m.content, tuple(calls), None, False, (), m.reasoning, m.extra)


class Calls:
    """Each call has a task, so that what it does to `ContextVar`s stays its own."""

    __slots__ = ("_calls", "_failure", "_left", "_results", "_run", "_tools", "_wake")

    def __init__(self, run: Run, calls: tuple[ToolCall, ...], tools: Mapping[str, Tool]) -> None:
        self._run = run
        self._calls = calls
        self._tools = tools
        self._results: list[Message | None] = [None] * len(calls)
        self._left = len(calls)
        self._failure: BaseException | None = None  # Once it is set, the turn is over.
        self._wake: asyncio.Future[None] | None = None

    async def finish(self) -> None:
        """Run the calls, and add their results to the history in the calls' order."""
        run, loop = self._run, asyncio.get_running_loop()
        tasks: list[asyncio.Task[None]] = []
        try:
            if run.channel is not None:
                for call in self._calls:
                    run.channel.send("tool_call", call=call)
                await run.channel.drained()
            for index, call in enumerate(self._calls):
                tasks.append(_start(self._one(index, call), loop))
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
        finally:
            for call, result in zip(self._calls, self._results, strict=True):
                run.history.append(result or _failed(call, _UNFINISHED))

    async def _one(self, index: int, call: ToolCall) -> None:
        run = self._run
        try:
            if self._failure is not None:
                return
            try:
                if hooks := run.agent._on_tool:
                    result = await wrapped(self._answer, hooks, Message, run.ctx)(call)
                    if result.role != "tool" or result.tool_call_id != call.id:
                        result = replace(result, role="tool", tool_call_id=call.id)
                else:
                    result = await self._answer(call)
            except ToolError as error:
                result = _failed(call, str(error))
            except asyncio.CancelledError:
                if self._failure is not None:
                    raise
                result = _failed(call, _UNFINISHED)  # The tool's own, so the run goes on.
            self._results[index] = result
            if run.channel is not None and self._failure is None:
                run.channel.send("tool_result", result.content, call, result.is_error)
        except Exception as error:  # From a hook, which thereby ends the run.
            self._failure = self._failure or error
        finally:
            self._left -= 1
            if self._wake and not self._wake.done() and (not self._left or self._failure):
                self._wake.set_result(None)

    async def _answer(self, call: ToolCall) -> Message:
        ctx, agent = self._run.ctx, self._run.agent
        tool = self._tools.get(call.name)
        if tool is None:
            ctx._meter.record(call.name[:64], "error")
            names = ", ".join(self._tools) or "none"
            return _failed(call, f"There is no tool {call.name!r:.80}. The tools are: {names}.")
        try:
            value = await tool.invoke(ctx, call, approve=agent._approve, executor=agent._executor)
            return Message("tool", _bounded(as_text(value)), (), call.id)
        except ToolError as error:
            return _failed(call, str(error))
        except (Exception, SystemExit) as error:  # sys.exit() in one tool must not end every loop.
            if not ctx.closed:
                log.exception("The tool %s failed in context %s", tool.name, ctx.id)
            # The type alone: the message may hold a secret, or someone else's data.
            return _failed(call, f"{tool.name} failed with {type(error).__name__}.")


def as_text(value: object) -> str:
    """A tool's value as the model reads it: text as it is, anything else as JSON."""
    if isinstance(value, str):
        return value
    try:
        return to_json(value, fallback=str).decode()
    except ValueError:
        return repr(value)  # The call has had its effect, so it must not look failed.


def _bounded(text: str) -> str:
    if len(text) <= MAX_RESULT_CHARS:
        return text
    note = f"\n[The result was cut: it had {len(text):,} characters.]"
    return text[: MAX_RESULT_CHARS - len(note)] + note


def _failed(call: ToolCall, text: str) -> Message:
    return Message("tool", _bounded(text), (), call.id, True)


def _start(work: Coroutine[Any, Any, None], loop: asyncio.AbstractEventLoop) -> asyncio.Task[None]:
    if sys.version_info >= (3, 12):
        # A call that never suspends is over here, with no trip through the event loop.
        return asyncio.Task(work, loop=loop, eager_start=True)
    return loop.create_task(work)
