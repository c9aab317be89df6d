"""OpenTelemetry spans for runs, model calls and tool calls, by the GenAI conventions."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ringfence.agent import Agent, Hook, RunResult
from ringfence.context import RequestContext, Usage
from ringfence.errors import missing_extra
from ringfence.integrations.logs import request_id
from ringfence.models import Message, ModelReply, ModelRequest, ToolCall

try:
    from opentelemetry import trace
    from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
except ImportError as error:
    raise missing_extra("otel") from error

__all__ = ["Tracing"]


class Tracing(Hook):
    """A hook that makes a span for each run, model call and tool call.

    Args:
        tracer_provider: By default, OpenTelemetry's global one.
        content: Also record prompts, replies, tool arguments, results and exception messages.
    """

    def __init__(
        self, *, tracer_provider: TracerProvider | None = None, content: bool = False
    ) -> None:
        self._tracer = trace.get_tracer("ringfence", tracer_provider=tracer_provider)
        self._content = content

    async def on_run(
        self,
        ctx: RequestContext,
        agent: Agent[Any],
        prompt: Message,
        proceed: Callable[[Message], Awaitable[RunResult[Any]]],
    ) -> RunResult[Any]:
        """Make the `invoke_agent` span."""
        with self._span(ctx, "invoke_agent", agent.name, {"agent.name": agent.name}) as span:
            result = await proceed(prompt)
            span.set_attribute("ringfence.stop_reason", result.stop_reason)
            _note_tokens(span, result.usage)
            if result.stop_reason not in ("done", "cancelled"):
                _note_failure(span, result.stop_reason)
            return result

    async def on_model(
        self,
        ctx: RequestContext,
        request: ModelRequest,
        proceed: Callable[[ModelRequest], Awaitable[ModelReply]],
    ) -> ModelReply:
        """Make the `chat` span."""
        kind = type(request.model).__name__
        name = str(getattr(request.model, "name", kind))
        known = {
            "provider.name": getattr(request.model, "provider", None) or kind,
            "request.model": name,
            "request.temperature": request.settings and request.settings.temperature,
            "request.max_tokens": request.settings and request.settings.max_tokens,
        }
        with self._span(ctx, "chat", name, known, SpanKind.CLIENT) as span:
            if content := self._content and span.is_recording():
                _note(span, "system_instructions", [_text(request.instructions)])
                _note(span, "input.messages", [_message(m) for m in request.messages])
            reply = await proceed(request)
            called = reply.message.tool_calls
            reason = "length" if reply.truncated else "tool_call" if called else "stop"
            span.set_attribute("gen_ai.response.finish_reasons", (reason,))
            _note_tokens(span, reply)
            if content:
                _note(span, "output.messages", [_message(reply.message, finish_reason=reason)])
            return reply

    async def on_tool(
        self, ctx: RequestContext, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[Message]]
    ) -> Message:
        """Make the `execute_tool` span."""
        name = call.name[:64]  # The model wrote it, and it may name no tool at all.
        known = {"tool.name": name, "tool.call.id": call.id, "tool.type": "function"}
        with self._span(ctx, "execute_tool", name, known) as span:
            if self._content:
                _note(span, "tool.call.arguments", call.arguments)
            result = await proceed(call)
            if self._content:
                _note(span, "tool.call.result", result.content)
            if result.is_error:
                _note_failure(span, "tool_error")
            return result

    @contextmanager
    def _span(
        self,
        ctx: RequestContext,
        operation: str,
        target: str,
        known: dict[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Iterator[Span]:
        attributes = {f"gen_ai.{key}": value for key, value in known.items() if value is not None}
        attributes |= {"gen_ai.operation.name": operation, "ringfence.request_id": request_id(ctx)}
        # An exception's message is content: it often quotes the prompt.
        with self._tracer.start_as_current_span(
            f"{operation} {target}",
            kind=kind,
            attributes=attributes,
            record_exception=self._content,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                _note_failure(span, type(error).__name__)
                raise


def _note_failure(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


def _note_tokens(span: Span, spent: Usage | ModelReply) -> None:
    span.set_attribute("gen_ai.usage.input_tokens", spent.input_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", spent.output_tokens)
    span.set_attribute("gen_ai.usage.cache_read.input_tokens", spent.cached_tokens)


def _note(span: Span, key: str, value: object) -> None:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    span.set_attribute(f"gen_ai.{key}", text)


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "content": text}


def _message(message: Message, **more: str) -> dict[str, Any]:
    parts = [_text(message.content)] if message.content else []
    if message.role == "tool":
        answer = {"id": message.tool_call_id, "response": message.content}
        parts = [{"type": "tool_call_response", **answer}]
    for call in message.tool_calls:
        parts += [
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        ]
    return {"role": message.role, "parts": parts, **more}
