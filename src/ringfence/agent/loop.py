"""The loop: ask the model, run the tools that it calls, and go round again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from ringfence.agent.calls import Calls, tidied
from ringfence.agent.conversation import Conversation
from ringfence.agent.hooks import wrapped
from ringfence.agent.interrupt import Interrupt
from ringfence.agent.results import RunResult, StopReason
from ringfence.context import RequestContext, active_document, active_model
from ringfence.context.current import get_current
from ringfence.errors import ModelError, UsageError
from ringfence.models import Message, Model, ModelReply, ModelRequest
from ringfence.tools import Tool

if TYPE_CHECKING:
    from ringfence.agent.agent import Agent
    from ringfence.agent.stream import Channel


class Run:
    """All the state of one run. The agent holds none."""

    __slots__ = (
        *("_base", "_caller", "_conversation", "_ids", "_meter", "_model", "_output", "_text"),
        *("agent", "channel", "ctx", "history"),
    )

    def __init__(
        self, agent: Agent[Any], ctx: RequestContext | None, conversation: Conversation | None
    ) -> None:
        if ctx is not None and not isinstance(ctx, RequestContext):
            raise UsageError(f"ctx is {ctx!r:.40}. Pass a RequestContext.")
        if conversation is not None and not isinstance(conversation, Conversation):
            raise UsageError(f"conversation is {conversation!r:.40}. Pass Conversation(store, id).")
        self.agent = agent
        self.channel: Channel | None = None
        self._conversation = conversation
        self._caller = caller = ctx or get_current()
        self.ctx = RequestContext() if caller is None else caller._offspring(None)
        self._meter = self.ctx._meter

    async def play(self, prompt: Message) -> RunResult[Any]:
        """Carry out the run in its own context."""
        if self._caller is not None:
            self._caller._adopt(self.ctx)
        async with self.ctx as ctx:
            step = wrapped(self._converse, self.agent._on_run, RunResult, ctx, self.agent)
            result: RunResult[Any] = await step(prompt)
        return result

    async def _converse(self, prompt: Message) -> RunResult[Any]:
        self.history: list[Message] = []
        self._text = self._base = ""
        self._output: Any = None
        self._model: Model | str | None = None
        self._ids: list[str] = []
        conversation, reason = self._conversation, None
        if conversation is not None:
            conversation._take(self.ctx)
        try:
            with Interrupt(self.ctx) as interrupt:
                if conversation is not None:
                    self.history += await conversation._resume(self.ctx)
                    self._ids += (c.id for m in self.history for c in m.tool_calls)
                self.history.append(prompt)
                reason = await self._turns(interrupt)
            return self._result(reason or interrupt.reason or "cancelled")
        except ModelError as error:
            error.result = self._result("error")
            raise
        finally:
            if conversation is not None:
                await conversation._release(self.ctx, self.history)

    async def _turns(self, interrupt: Interrupt) -> StopReason:
        agent, ctx, meter = self.agent, self.ctx, self._meter
        corrections = agent._output_retries
        if agent._base:
            self._base = ctx.prompt_cache.get_or_build(_base_prompt, *agent._base)
        for _ in range(agent._max_turns):
            if ctx._closing:
                return "cancelled"
            if refusal := interrupt.reason or meter.take_turn():
                return refusal
            tools = await self._tools() if agent._tools_vary else agent._tools
            truncated = await self._ask(tools)
            text = self.history[-1].content
            if calls := self.history[-1].tool_calls:
                # The model had its chance to answer after the last allowed call.
                spent = meter.calls_left() == 0
                await Calls(self, calls, tools).finish()
                if spent:
                    return "budget"
            elif truncated:
                return "length"
            elif agent._output is None:
                self._output = self._text = text
                return "done"
            else:
                self._output, correction = agent._output.parse(text)
                if correction is None:
                    return "done"
                if (corrections := corrections - 1) < 0:
                    return "error"
                self.history.append(Message("user", correction, is_error=True))
            if self._conversation is not None:
                await self._conversation._save(ctx, self.history)
            if self.channel is not None:
                await self.channel.drained()
        return "max_turns"

    async def _tools(self) -> Mapping[str, Tool]:
        """This turn's tools. No other can be called."""
        agent = self.agent
        tools: dict[str, Tool] = {}
        for source in agent._sources:
            for found in (
                (source,) if isinstance(source, Tool) else await source.get_tools(self.ctx)
            ):
                tool = found if isinstance(found, Tool) else Tool(found)
                if agent._tool_filter is None or await _called(agent._tool_filter, self.ctx, tool):
                    add_tool(tools, tool)
        return tools

    async def _ask(self, tools: Mapping[str, Tool]) -> bool:
        """Take one turn, add the model's message to the history, and say if it was cut off."""
        agent, ctx, channel = self.agent, self.ctx, self.channel
        instructions = self._base
        for part in agent._instructions:
            text = part if isinstance(part, str) else await _called(part, ctx)
            instructions = _base_prompt(instructions, text)
        if agent._choose_model is None:
            model = active_model.get(ctx=ctx) or agent._model
        else:
            model = self._model = await _called(agent._choose_model, ctx)
        resolved = agent._resolve(model)
        request = ModelRequest(
            instructions,
            tuple(self.history),
            agent._offered if tools is agent._tools else tuple(tools.values()),
            agent._settings,
            self._meter.deadline,
            channel.start_turn() if channel else None,
            resolved,
        )
        reply: ModelReply
        if agent._on_model:
            reply = await wrapped(self._respond, agent._on_model, ModelReply, ctx)(request)
        else:  # The same, with one frame less for each waiting run to hold.
            reply = self._charged(await resolved.respond(request))
        message = reply.message
        self._text = message.content or self._text
        if channel is not None:
            await channel.end_turn(message)
        self.history.append(tidied(message, self._ids) if message.tool_calls else message)
        return reply.truncated

    async def _respond(self, request: ModelRequest) -> ModelReply:
        # Charged inside the hooks, so that a reply which a guardrail throws away is still paid for.
        return self._charged(await self.agent._resolve(request.model).respond(request))

    def _charged(self, reply: ModelReply) -> ModelReply:
        if not isinstance(reply, ModelReply) or reply.message.role != "assistant":
            raise ModelError("A model must return ModelReply(Message('assistant', ...)). Fix it.")
        self._meter.charge(reply.input_tokens, reply.output_tokens, reply.cached_tokens, None)
        return reply

    def _result(self, reason: StopReason) -> RunResult[Any]:
        values = self.ctx._values  # Read directly, since a cancelled run's context is closed.
        return RunResult(
            reason,
            self._text,
            tuple(self.history),
            self._meter.usage(),
            values.get(active_document),
            self._model or values.get(active_model) or self.agent._model,
            self._output,
        )


def add_tool(tools: dict[str, Tool], tool: Tool) -> None:
    if tools.setdefault(tool.name, tool) is not tool:
        raise UsageError(f"Two tools are named {tool.name}. Rename one with tool(fn, name=...).")


def _base_prompt(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


async def _called(fn: Callable[..., Any], *args: object) -> Any:
    outcome = fn(*args)
    return await outcome if isawaitable(outcome) else outcome
