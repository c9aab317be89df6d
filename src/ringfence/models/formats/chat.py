"""The Chat Completions format: writing a request."""

from __future__ import annotations

import hashlib
import re
from typing import Any

from ringfence._messages import File, Image, Message, ToolCall, ToolSpec
from ringfence.models.formats import schemas
from ringfence.models.formats.families import gpt
from ringfence.models.formats.turn import Turn
from ringfence.models.formats.wire import (
    arguments,
    dump,
    file_name,
    is_pdf,
    overlay,
    own,
    parts,
    token,
)

Json = dict[str, Any]


def write(turn: Turn) -> Json:
    settings, quirks, tools = turn.settings, turn.quirks, turn.request.tools
    choice: Any = settings.tool_choice
    if choice == "none" and not turn.on_openai:  # Ollama ignores it.
        tools, choice = (), None
    elif choice not in (None, "auto", "none", "required"):
        choice = {"type": "function", "function": {"name": choice}}
    # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
    newer = (turn.on_openai and "older_tokens" not in quirks) or "completion_tokens" in quirks
    fields = {
        "model": turn.model,
        "stream": True,
        "stream_options": None if "no_stream_options" in quirks else {"include_usage": True},
        "temperature": temperature(turn),
        "max_completion_tokens" if newer else "max_tokens": settings.max_tokens,
        "tool_choice": choice,
        **_reasoning(turn),
        "response_format": _output(turn),
        "messages": _messages(turn),
        "tools": [{"type": "function", "function": function(turn, t)} for t in tools] or None,
    }
    return overlay(fields, turn.extra)


def effort(turn: Turn) -> str | None:
    """The level of reasoning, as near as this model takes it."""
    level, name = turn.settings.reasoning, turn.model
    if "reasoning_effort" in turn.extra:
        return turn.extra["reasoning_effort"]  # type: ignore[no-any-return]
    if level is None or "no_reasoning" in turn.quirks:
        return None
    if family := gpt(name):
        return family.effort(level)
    if turn.vendor == "mistral":
        if name.startswith("mistral-large"):  # These two always reason.
            return "low" if level == "none" else level
        if "glm-" in name:
            return "low" if level in ("none", "low") else "high"
        return "none" if level == "none" else "high"
    return "low" if level == "none" and re.match(r"gemini-(?!2\.5-flash)", name) else level


def temperature(turn: Turn) -> float | None:
    """OpenAI's models refuse one while they reason."""
    if turn.settings.temperature is None or "no_temperature" in turn.quirks:
        return None
    family = gpt(turn.model) if turn.on_openai else None
    return None if family and family.reasons(effort(turn)) else turn.settings.temperature


def function(turn: Turn, tool: ToolSpec) -> Json:
    parameters = schemas.for_tool(tool.parameters, inline=not turn.on_openai)
    if turn.vendor == "ollama":
        parameters = schemas.for_ollama(parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def output_schema(turn: Turn) -> Json | None:
    """The schema to hold the answer to, where that is known to work."""
    if turn.request.output_schema is None or "no_schema" in turn.quirks:
        return None
    # On other servers, a schema for the answer keeps the model from calling tools.
    alone = turn.vendor in ("gemini", "mistral", "ollama") and not turn.request.tools
    able = alone or turn.on_openai or gpt(turn.model.removeprefix("openai/"))
    return schemas.for_output(turn.request.output_schema) if able else None


def _output(turn: Turn) -> Json | None:
    if (schema := output_schema(turn)) is None:
        return None
    form = {"name": "answer", "strict": True, "schema": schema}
    return {"type": "json_schema", "json_schema": form}


def _reasoning(turn: Turn) -> Json:
    level = effort(turn)
    forced = turn.settings.tool_choice not in (None, "auto", "none")
    if (level == "none" and turn.vendor == "deepseek") or (
        forced and "forcing_stops_thought" in turn.quirks
    ):
        return {"thinking": {"type": "disabled"}}
    if level and turn.vendor == "openrouter" and "reasoning_effort" not in turn.extra:
        return {"reasoning": {"effort": level}}
    return {"reasoning_effort": level}


def reads(turn: Turn, part: Image | File) -> bool:
    """Whether this format can carry the part to this server."""
    if isinstance(part, Image):
        return turn.sees
    if turn.vendor in ("ollama", "deepseek", "azure") or not is_pdf(part):
        return False
    return part.url.startswith("data:") or turn.vendor in ("mistral", "openrouter")


def _messages(turn: Turn) -> list[Json]:
    request, key = turn.request, f"openai:{turn.host}"
    sent: list[Json] = []
    if request.instructions:
        sent.append({"role": "system", "content": request.instructions})
    # A tool's result can only be text, so its pictures and files follow the last result.
    attached: list[Json] = []
    for message in request.messages:
        if attached and message.role != "tool":
            _add_user(turn, sent, attached)
            attached = []
        if message.role == "assistant":
            if message.content or message.tool_calls:
                sent.append(_reply(turn, message, key))
            continue
        content = _content(turn, message)
        if message.role == "user":
            _add_user(turn, sent, content)
            continue
        ref = _id(turn, message.tool_call_id)
        if isinstance(content, list):
            attached += [_text(f"The result of the call {ref}:"), *content]
            content = "The result is in the next user message."
        sent.append({"role": "tool", "tool_call_id": ref, "content": content})
    if attached:
        _add_user(turn, sent, attached)
    return sent


def _add_user(turn: Turn, sent: list[Json], content: str | list[Json]) -> None:
    last = sent[-1] if sent else {}
    if last.get("role") == "tool" and "reply_after_tools" in turn.quirks:
        sent.append({"role": "assistant", "content": "OK"})
    if last.get("role") != "user":
        sent.append({"role": "user", "content": content})
    # Some chat templates refuse two user messages in a row.
    elif isinstance(content, str) and isinstance(last["content"], str):
        last["content"] += f"\n\n{content}"
    else:
        both = ([_text(c)] if isinstance(c, str) else c for c in (last["content"], content) if c)
        last["content"] = [part for each in both for part in each]


def _content(turn: Turn, message: Message) -> str | list[Json]:
    if not (message.images or message.files):
        return message.content
    found = parts(message, turn.request, lambda part: reads(turn, part))
    if all(isinstance(part, str) for part in found):
        return "\n\n".join(map(str, found))
    return [_part(turn, part) for part in found]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _part(turn: Turn, part: str | Image | File) -> Json:
    if isinstance(part, str):
        return _text(part)
    if isinstance(part, Image) or turn.vendor == "gemini":
        return {"type": "image_url", "image_url": {"url": part.url}}
    if turn.vendor == "mistral":
        return {"type": "document_url", "document_url": part.url, "document_name": file_name(part)}
    return {"type": "file", "file": {"filename": file_name(part), "file_data": part.url}}


def _reply(turn: Turn, message: Message, key: str) -> Json:
    text, theirs = message.content, own(message, key)
    if message.extra and message.extra.get("inline_thought") == key:
        text = f"<think>{message.reasoning}</think>\n\n{text}"
    fields = {**theirs, "role": "assistant", "content": text or None}
    if isinstance(thought := theirs.get("content"), list):
        fields["content"] = [*thought, _text(text)] if text else thought
    if message.tool_calls:
        calls = fields["tool_calls"] = [_call(turn, call, key) for call in message.tool_calls]
        # These two refuse a call that they did not make, unless it has a stand-in for their mark.
        if "reasoning_field" in turn.quirks:
            fields.setdefault("reasoning_content", "")
        if "signature" in turn.quirks:
            unsigned = {"google": {"thought_signature": "skip_thought_signature_validator"}}
            calls[0].setdefault("extra_content", unsigned)
    return fields


def _call(turn: Turn, call: ToolCall, key: str) -> Json:
    extra = own(call, key)
    called = {"name": token(call.name, 64), "arguments": dump(arguments(call)).decode()}
    called = {**extra.get("function", {}), **called}
    return {**extra, "id": _id(turn, call.id), "type": "function", "function": called}


def _id(turn: Turn, text: str | None) -> str:
    if "short_ids" in turn.quirks and not re.fullmatch(r"[A-Za-z0-9]{9}", text or ""):
        return hashlib.sha256((text or "").encode(errors="surrogatepass")).hexdigest()[:9]
    # Elsewhere only the length is limited, and some models read their own punctuation in an id.
    return text if text and len(text) <= 40 else token(text, 40)
