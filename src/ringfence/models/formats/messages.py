"""Anthropic's Messages format: writing a request."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ringfence._messages import File, Image, Message, ToolSpec, order_of
from ringfence.errors import UsageError
from ringfence.models.formats import schemas
from ringfence.models.formats.families import Claude, claude
from ringfence.models.formats.turn import Turn
from ringfence.models.formats.wire import (
    arguments,
    count,
    is_pdf,
    nested,
    own,
    parts,
    payload,
    token,
)

Json = dict[str, Any]
BINDING_BETA = "thinking-binding-controls-2026-08-01"
_MAX_TOKENS, _LEAST_BUDGET = 8192, 1024
_BUDGETS = (("low", 2048), ("medium", 8192), ("high", 16384))
_THOUGHTS = ("thinking", "redacted_thinking")


def write(turn: Turn) -> Json:
    request, settings, extra = turn.request, turn.settings, dict(turn.extra)
    known = claude(turn.model)
    family = known or Claude()
    forced = settings.tool_choice not in (None, "auto", "none")
    if forced and not family.forcing:
        raise UsageError(
            f"{turn.model} refuses a forced tool_choice. Leave it out, and ask for the tool in the "
            "prompt."
        )
    tools = [_tool(turn, tool) for tool in request.tools]
    system, messages = _text(request.instructions), _messages(turn)
    if "cache_control" not in extra:
        # The end of the last turn too: it is where the next turn's prefix ends.
        last = [m["content"] for m in messages[-1:] if m["role"] == "user"]
        for blocks in filter(None, (tools, system, *last)):
            blocks[-1]["cache_control"] = {"type": "ephemeral"}
    thinking, level, room = _thinking(turn, family)
    thinking = extra.pop("thinking", thinking)
    kind = thinking.get("type") if isinstance(thinking, Mapping) else None
    if kind == "enabled":
        room = count(thinking.get("budget_tokens"))
        if forced or (known and _began_without_thought(messages)):
            thinking = kind = None
    if "drop_block" in turn.quirks and kind in (None, "adaptive"):
        binding = {"prefix_mismatch_behavior": "drop_block"}
        thinking = {"type": "adaptive", "block_binding": binding, **(thinking or {})}
    config: Json = {"effort": level} if level else {}
    held = family.schema and "no_schema" not in turn.quirks
    if held and (schema := schemas.for_output(request.output_schema)):
        config["format"] = {"type": "json_schema", "schema": schema}
    thinks = known and kind in ("enabled", "adaptive")
    sampling = family.sampling and not thinks and "no_temperature" not in turn.quirks
    fields = {
        "model": turn.model,
        "stream": True,
        "max_tokens": settings.max_tokens or _MAX_TOKENS + room,
        "temperature": settings.temperature if sampling else None,
        "tool_choice": _choice(settings.tool_choice),
        "thinking": thinking,
        "output_config": config or None,
        "tools": tools or None,
        "system": system or None,
        "messages": messages,
    }
    return nested(fields, extra, "output_config")


def _thinking(turn: Turn, family: Claude) -> tuple[Any, str | None, int]:
    """The `thinking` field, the effort, and the tokens to allow for them."""
    level, most = turn.settings.reasoning, turn.settings.max_tokens
    if level is None or "no_reasoning" in turn.quirks:
        return None, None, 0
    if level == "none":
        return ({"type": family.off}, None, 0) if family.off else (None, "low", 0)
    budget = dict(_BUDGETS)[level]
    if family.adaptive:
        return {"type": "adaptive", "display": "summarized"}, level, budget
    if most is not None and most <= _LEAST_BUDGET:
        raise UsageError(f"{turn.model} cannot reason in {most} tokens. Raise max_tokens to 2048.")
    budget = budget if most is None else max(_LEAST_BUDGET, min(budget, most // 2))
    return {"type": "enabled", "budget_tokens": budget}, None, budget


def _began_without_thought(sent: list[Json]) -> bool:
    """A budget for thinking cannot be switched on between a prompt and its answer."""
    first = None
    for message in reversed(sent):
        if message["role"] == "assistant":
            first = message["content"][0]
        elif message["content"][0]["type"] != "tool_result":
            break
    return first is not None and first["type"] not in _THOUGHTS


def _messages(turn: Turn) -> list[Json]:
    sent: list[Json] = []
    for message in turn.request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = _blocks(turn, message)
        if sent and sent[-1]["role"] == role:
            sent[-1]["content"] += blocks
        elif blocks:
            sent.append({"role": role, "content": blocks})
    return sent


def _blocks(turn: Turn, message: Message) -> list[Json]:
    if message.role == "assistant":
        return _reply(turn, message)
    mixed = message.images or message.files
    if mixed:
        found = parts(
            message, turn.request, lambda p: turn.sees if isinstance(p, Image) else is_pdf(p)
        )
        if not order_of(message):  # Anthropic advises pictures first, where the user has not said.
            found.sort(key=lambda part: isinstance(part, str))
        blocks = [block for part in found for block in _part(part)]
    else:
        blocks = _text(message.content) or _text("(empty)")
    if message.role == "user":
        return blocks
    ref, content = token(message.tool_call_id, 64), blocks if mixed else blocks[0]["text"]
    result = {"type": "tool_result", "tool_use_id": ref, "content": content}
    return [{**result, "is_error": message.is_error}]


def _reply(turn: Turn, message: Message) -> list[Json]:
    text, key = message.content, f"anthropic:{turn.host}"
    calls = [
        {
            **own(call, key),
            "type": "tool_use",
            "id": token(call.id, 64),
            "name": token(call.name, 64),
            "input": arguments(call),
        }
        for call in message.tool_calls
    ]
    if not (calls or text.strip()):
        return []
    # Thinking must go back unchanged, and in its place among the text and the calls.
    blocks = []
    for slot in own(message, key).get("layout", ()):
        if isinstance(slot, int):
            blocks += _text(text[:slot])
            text = text[slot:]
        elif slot == "call":
            blocks += calls[:1]
            del calls[:1]
        elif not ("no_past_thought" in turn.quirks and slot["type"] in _THOUGHTS):
            blocks.append(slot)
    return [*blocks, *_text(text), *calls]


def _text(text: str) -> list[Json]:
    # The API refuses a text block that is blank.
    return [{"type": "text", "text": text}] if text.strip() else []


def _part(part: str | Image | File) -> list[Json]:
    if isinstance(part, str):
        return _text(part)
    source = {"type": "url", "url": part.url}
    if part.url.startswith("data:"):
        kind = part.url[5:256].partition(";")[0]
        source = {"type": "base64", "media_type": kind, "data": payload(part)}
    if isinstance(part, Image):
        return [{"type": "image", "source": source}]
    return [{"type": "document", "source": source, **({"title": part.name} if part.name else {})}]


def _tool(turn: Turn, tool: ToolSpec) -> Json:
    parameters = schemas.for_tool(tool.parameters, inline="claude" not in turn.model)
    # The API refuses these at the top of a schema. The tool still checks its arguments.
    for keyword in ("oneOf", "anyOf", "allOf"):
        for branch in parameters.pop(keyword, ()):
            parameters["properties"] = {**branch.get("properties", {}), **parameters["properties"]}
    return {"name": tool.name, "description": tool.description, "input_schema": parameters}


def _choice(choice: str | None) -> dict[str, str] | None:
    if choice in ("auto", "none", "required"):
        return {"type": "any" if choice == "required" else choice}
    return {"type": "tool", "name": choice} if choice else None
