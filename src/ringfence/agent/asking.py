"""One turn's model call: what is asked, of whom, and what it costs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from inspect import isawaitable
from typing import Any

from pydantic_core import from_json

from ringfence._messages import (
    Message,
    Model,
    ModelReply,
    ModelRequest,
    ToolCall,
    copy_nested,
    own_copy,
    partial_reply,
)
from ringfence._runtime.data import taken_over
from ringfence._runtime.substitute import substitute
from ringfence.agent.hooks import wrapped
from ringfence.agent.run import Run
from ringfence.agent.spec import add_tool
from ringfence.agent.state import Replied, StopReason
from ringfence.context import active_model, inner
from ringfence.errors import ModelError, QuotaSpent, UsageError
from ringfence.models.prices import priced, require_price
from ringfence.tools import Tool
from ringfence.tools.inner import Lending


class OutOfTurns(BaseException):
    """A hook asked the model once too often. No `except Exception` of its own can hide that."""

    def __init__(self, reason: StopReason) -> None:
        self.reason = reason


class Asking(Run):
    """The part of a run that talks to the model.

    Attributes:
        chosen: What `Agent(model=fn)` last gave.
        cut: The text of a reply that broke off.
        retries: Model calls that hooks made beyond one for each turn.
        unpaid: The model that is being asked, unless that is through hooks.
    """

    __slots__ = ("chosen", "cut", "retries", "unpaid")
    chosen: Model | str | None
    cut: str
    retries: int
    unpaid: Model | None

    def take_turn(self) -> StopReason | None:
        """Reserve a model call, or say what forbids it."""
        if self.state.turns + self.retries >= self.spec.max_turns:
            return "max_turns"
        return self.meter.take_turn()

    async def find_tools(self) -> Mapping[str, Tool]:
        """This turn's tools. No other can be called."""
        allows, tools = self.spec.tool_filter, dict[str, Tool]()
        for source in self.spec.sources:
            for found in (
                (source,) if isinstance(source, Tool) else await source.get_tools(self.ctx)
            ):
                tool = found if isinstance(found, Tool) else Tool(found)
                if allows is not None:
                    with Lending((tool,)):
                        if not await _called(allows, self.ctx, tool):
                            continue
                add_tool(tools, tool)
        return tools

    async def prepare(self, base: str, tools: Mapping[str, Tool]) -> ModelRequest:
        """This turn's request, for an agent whose instructions, tools or model may vary."""
        spec, ctx = self.spec, self.ctx
        instructions, offered = base, spec.offered
        for part in spec.instructions:
            text = part if isinstance(part, str) else await _called(part, ctx)
            instructions = joined(instructions, text)
        if tools is not spec.tools:
            offered = tuple(tools.values())
            # An MCP server's own instructions come with its tools.
            theirs = dict.fromkeys(getattr(tool, "instructions", "") for tool in offered)
            instructions = joined(instructions, *theirs)
        if spec.choose_model is not None:
            self.chosen = await _called(spec.choose_model, ctx)
        return self.request(instructions, offered)

    def request(self, instructions: str, offered: tuple[Tool, ...]) -> ModelRequest:
        spec = self.spec
        model = self.chosen if spec.choose_model else active_model.get(ctx=self.ctx) or spec.model
        return ModelRequest(
            instructions,
            self.state.history,
            offered,
            spec.settings and own_copy(spec.settings),
            self.meter.deadline,
            self.audience.emit if self.audience else None,
            self.resolve(model),
            spec.output.schema() if spec.output else None,
        )

    def ask(self, request: ModelRequest) -> Awaitable[ModelReply]:
        """Begin the turn's model call. Its outcome goes to `hear`, or else to `break_off`."""
        if self.spec.on_model:
            return self._ask_hooks(request)
        self.unpaid = request.model
        return self._send(request.model, request)

    def hear(self, reply: ModelReply) -> None:
        model, self.unpaid = self.unpaid, None
        if model is not None:
            reply = self._charged(model, reply)
        message, spent = reply.message, False
        if message.tool_calls:
            # With no call left, this was the model's chance to answer after the last allowed one.
            spent = self.meter.calls_left() == 0
            used = {call.id for earlier in self.state.history for call in earlier.tool_calls}
            message = _tidied(message, used)
        elif message.extra:
            message = own_copy(message)
        self.note(Replied(message, reply.truncated, spent))

    def break_off(self, error: BaseException) -> None:
        """Take note of an error, in case it is the model call that it ended."""
        if self.unpaid is not None:
            self.unpaid = None
            self._settle(error)

    async def _ask_hooks(self, request: ModelRequest) -> ModelReply:
        """All that the hooks can reach and change is this run's own."""
        given, asked = request.model, False

        async def proceed(request: ModelRequest) -> ModelReply:
            nonlocal asked
            if asked:
                self.retries += 1
                if refusal := self.take_turn():
                    raise OutOfTurns(refusal)
                if self.audience is not None:
                    self.audience.ask_again()
            asked = True
            if request.model is not given:
                request = replace(request, model=self.resolve(request.model))
            reply = await self._respond(request)
            return replace(
                reply, message=own_copy(reply.message), model=reply.model or request.model
            )

        step = wrapped(proceed, self.spec.on_model, ModelReply, self.ctx)
        try:
            with Lending(request.tools):
                reply: ModelReply = await step(request)
        except BaseExceptionGroup as group:  # A hook may ask several models in a TaskGroup.
            if (stops := group.subgroup(OutOfTurns)) is None:
                raise
            raise stops.exceptions[0] from None
        return reply

    async def _respond(self, request: ModelRequest) -> ModelReply:
        """A hook's model call. It is charged here, since the hook may throw the reply away."""
        try:
            return self._charged(request.model, await self._send(request.model, request))
        except BaseException as error:
            self._settle(error)
            if not isinstance(error, ModelError):
                raise
            own = taken_over(error)
            raise own from own.__cause__

    def _send(self, model: Any, request: ModelRequest) -> Awaitable[ModelReply]:
        if self.limits_cost:
            require_price(model)
        if not (quota := inner.quota(self.ctx)):
            return model.respond(request)  # type: ignore[no-any-return]
        from ringfence.limits.inner import within  # Here, or it would slow every import.

        return within(quota, self.ctx, model, request)

    def _charged(self, model: Any, reply: object) -> ModelReply:
        if not isinstance(reply, ModelReply) or reply.message.role != "assistant":
            raise ModelError("A model must return ModelReply(Message('assistant', ...)). Fix it.")
        if reply.cost is None and hasattr(model, "price"):
            reply = priced(reply, model)
        self.meter.charge(reply.input_tokens, reply.output_tokens, reply.cached_tokens, reply.cost)
        if reply.cost is None and self.limits_cost:
            raise UsageError(
                f"The budget limits cost, but {model!r:.60} gave a reply with none. Give the model "
                "price=Price(...), or set ModelReply(cost=)."
            )
        return reply

    def _settle(self, error: BaseException) -> None:
        """Square the account for a model call that gave no whole reply."""
        if isinstance(error, QuotaSpent):
            self.meter.return_turn()
        elif part := partial_reply(error):
            self.meter.charge(part.input_tokens, part.output_tokens, part.cached_tokens, part.cost)
            # What a hook keeps from the reader, it has not checked yet.
            self.cut = "" if self.spec.on_model else part.message.content

    def resolve(self, model: Model | str | None) -> Model:
        """The model that takes a turn, from the one that was chosen or its name."""
        if isinstance(model, str) and model.startswith("marker:"):  # A label, and no model's name.
            model = self.spec.model
        if (swap := substitute.get()) is not None:
            model = swap(self.agent, model) or self.spec.model
        if isinstance(model, str):
            return self.spec.names.get(model)
        if model is None or not hasattr(model, "respond"):
            raise UsageError(
                f"The run has no model (got {type(model).__name__}). Give Agent(model=) or "
                "RequestContext(model=) a Model, or a name such as 'ollama:qwen3'."
            )
        return model


def joined(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def _tidied(message: Message, used: set[str]) -> Message:
    """The run's own copy, with an id of its own for each call, and the arguments parsed."""
    calls = []
    for call in message.tool_calls:
        call_id, arguments, number = call.id, call.arguments, len(used)
        while not call_id or call_id in used:
            number += 1
            call_id = f"call_{number}"
        used.add(call_id)
        if isinstance(arguments, str):
            try:
                parsed = from_json(arguments.strip() or "{}", allow_inf_nan=False)
                arguments = parsed if isinstance(parsed, dict) else arguments
            except (ValueError, TypeError):
                pass  # It stays text, and the tool reports what is wrong with it.
        else:
            arguments = copy_nested(arguments)
        calls.append(
            ToolCall(call.name, arguments, call_id, call.extra and copy_nested(call.extra))
        )
    m, extra = message, message.extra and copy_nested(message.extra)
    return Message(m.role, m.content, tuple(calls), None, False, (), m.reasoning, extra)


async def _called(fn: Callable[..., Any], *args: object) -> Any:
    outcome = fn(*args)
    return await outcome if isawaitable(outcome) else outcome
