"""Our values under the conventions' names."""

from __future__ import annotations

import json
from typing import Any, TypeAlias

from ringfence._messages import Message, ModelReply, ModelRequest
from ringfence.context import Usage
from ringfence.models.client.transport import address

Attributes: TypeAlias = dict[str, Any]
_PROVIDERS = (("azure", "azure.ai.openai"), ("gemini", "gcp.gemini"), ("mistral", "mistral_ai"))
_SAMPLING = ("top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")


def of_model(model: object) -> Attributes:
    """Whom a call goes to. It takes a model, or a name such as `ollama:qwen3`."""
    if isinstance(model, str):
        provider, _, name = model.partition(":")
    else:
        kind = type(model).__name__
        provider, name = getattr(model, "provider", None) or kind, getattr(model, "name", kind)
    host, port = address(model)
    return {
        "gen_ai.provider.name": dict(_PROVIDERS).get(provider, provider),
        "gen_ai.request.model": str(name),
        "server.address": host,
        "server.port": port,
    }


def of_request(request: ModelRequest) -> Attributes:
    found: Attributes = {"gen_ai.output.type": "json" if request.output_schema else None}
    if settings := request.settings:
        body = settings.extra_body or {}
        given = {key: body[key] for key in _SAMPLING if isinstance(body.get(key), int | float)}
        given |= {"temperature": settings.temperature, "max_tokens": settings.max_tokens}
        found |= {f"gen_ai.request.{key}": value for key, value in given.items()}
    return found


def of_tokens(spent: Usage | ModelReply) -> Attributes:
    return {
        "gen_ai.usage.input_tokens": spent.input_tokens,
        "gen_ai.usage.output_tokens": spent.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": spent.cached_tokens,
    }


def as_json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def text_part(text: str) -> Attributes:
    return {"type": "text", "content": text}


def of_message(message: Message, **more: str) -> Attributes:
    parts = [text_part(message.content)] if message.content else []
    if message.role == "tool":
        answer = {"id": message.tool_call_id, "response": message.content}
        parts = [{"type": "tool_call_response", **answer}]
    for call in message.tool_calls:
        parts += [
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        ]
    return {"role": message.role, "parts": parts, **more}
