"""The `Tracing` hook."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from ringfence._messages import Kind, Message, ModelReply, ModelRequest, ToolCall, partial_reply
from ringfence.agent import Agent, Hook, RunResult
from ringfence.agent.inner import spec
from ringfence.context import RequestContext
from ringfence.errors import ModelError
from ringfence.integrations.otel import attributes as names
from ringfence.integrations.otel.steps import Instruments, Step


@dataclass
class _Run:
    step: Step
    tools: set[str] = field(default_factory=set)


_run: ContextVar[_Run | None] = ContextVar("ringfence.otel", default=None)


class Tracing(Hook):
    """A hook that makes a span, and records metrics, for each run, model call and tool call.

    Args:
        tracer_provider: By default, OpenTelemetry's global one.
        content: Also record prompts, replies, tool arguments, results and exception messages.
        meter_provider: By default, OpenTelemetry's global one.
    """

    def __init__(
        self,
        *,
        tracer_provider: TracerProvider | None = None,
        content: bool = False,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        self._instruments = Instruments(tracer_provider, meter_provider, content=content)
        self._content = content

    async def on_run(
        self,
        ctx: RequestContext,
        agent: Agent[Any],
        prompt: Message,
        proceed: Callable[[Message], Awaitable[RunResult[Any]]],
    ) -> RunResult[Any]:
        """Make the `invoke_agent` span."""
        known = {
            "gen_ai.agent.name": agent.name,
            "gen_ai.provider.name": "ringfence",  # Required, even if no model is ever chosen.
            "gen_ai.output.type": "json" if spec(agent).output else None,
        }
        if model := ctx.model or spec(agent).model:
            known |= _served_by(model)
        with self._instruments.step(ctx, "invoke_agent", agent.name, known) as step:
            token = _run.set(_Run(step))
            try:
                result = await proceed(prompt)
            finally:
                _run.reset(token)
            step.note(
                {"ringfence.stop_reason": result.stop_reason, **names.of_tokens(result.usage)}
            )
            if result.stop_reason not in ("done", "cancelled"):
                step.fail(result.stop_reason)
            return result

    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        """Make the `chat` span."""
        known = names.of_model(request.model) | names.of_request(request)
        name, watcher, began = known["gen_ai.request.model"], request.emit, list[float]()
        if run := _run.get():
            run.step.note(_served_by(request.model))
            run.tools.update(tool.name for tool in request.tools)
        if known["server.address"]:  # Every model on HTTP streams, whether or not anyone watches.
            known["gen_ai.request.stream"] = True

        async def emit(kind: Kind, text: str) -> None:
            began[:] = began or [perf_counter()]
            await watcher(kind, text)  # type: ignore[misc]

        with self._instruments.step(ctx, "chat", name, known) as step:
            if content := self._content and step.span.is_recording():
                _note(step, "system_instructions", [names.text_part(request.instructions)])
                _note(step, "input.messages", [names.of_message(m) for m in request.messages])
            try:
                reply = await proceed(replace(request, emit=emit) if watcher else request)
            except (ModelError, asyncio.CancelledError) as error:
                if cut := partial_reply(error):
                    self._book(step, cut, request, began)
                raise
            self._book(step, reply, request, began)
            called = reply.message.tool_calls
            reason = "length" if reply.truncated else "tool_call" if called else "stop"
            step.note({"gen_ai.response.finish_reasons": (reason,)})
            if content:
                _note(
                    step, "output.messages", [names.of_message(reply.message, finish_reason=reason)]
                )
            return reply

    async def on_tool(
        self, ctx: RequestContext, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Message]]
    ) -> Message:
        """Make the `execute_tool` span."""
        name = call.name[:64]  # The model wrote it, and it may name no tool at all.
        known = {"name": name, "call.id": call.id, "type": "function"}
        known = {f"gen_ai.tool.{key}": value for key, value in known.items()}
        with self._instruments.step(ctx, "execute_tool", name, known) as step:
            if self._content:
                _note(step, "tool.call.arguments", call.arguments)
            result = await proceed(call)
            if self._content:
                _note(step, "tool.call.result", result.content)
            if result.is_error:
                step.fail("tool_error")
                if (run := _run.get()) and name not in run.tools:  # Or each invention is a series.
                    step.dimensions["gen_ai.tool.name"] = "_OTHER"
            return result

    def _book(self, step: Step, reply: ModelReply, asked: ModelRequest, began: list[float]) -> None:
        """Put the call down to the model that answered, which may not be the one asked."""
        model = reply.model or asked.model
        served = names.of_model(model)
        name = served["gen_ai.request.model"]
        step.span.update_name(f"chat {name}")
        step.note(served | names.of_tokens(reply) | {"gen_ai.response.model": name})
        step.note({"gen_ai.response.id": reply.id or None})
        if run := _run.get():
            run.step.note(_served_by(model))
        for kind, count in (("input", reply.input_tokens), ("output", reply.output_tokens)):
            if reply.input_tokens or reply.output_tokens:  # A count that is unknown is not 0.
                dimensions = {**step.dimensions, "gen_ai.token.type": kind}
                self._instruments.tokens.record(count, dimensions)
        for moment in began:
            step.note({"gen_ai.response.time_to_first_chunk": moment - step.began})
            self._instruments.first_chunk.record(moment - step.began, step.dimensions)


def _served_by(model: object) -> names.Attributes:
    return {key: value for key, value in names.of_model(model).items() if key.startswith("gen_ai.")}


def _note(step: Step, key: str, value: object) -> None:
    step.span.set_attribute(f"gen_ai.{key}", names.as_json(value))
