"""OpenAI's Responses format: writing a request. The server is asked to store nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ringfence._messages import File, Image, Message
from ringfence.models.formats import chat
from ringfence.models.formats.families import gpt
from ringfence.models.formats.turn import Turn
from ringfence.models.formats.wire import arguments, dump, file_name, nested, own, parts, token

Json = dict[str, Any]
_LEAST_TOKENS = 16


def write(turn: Turn) -> Json:
    request, settings, extra = turn.request, turn.settings, dict(turn.extra)
    choice: Any = settings.tool_choice
    tools = () if choice == "none" and not turn.on_openai else request.tools
    if choice not in (None, "auto", "none", "required"):
        choice = {"type": "function", "name": choice}
    # These were written for Chat Completions, which the model may have been moved from.
    extra.pop("reasoning_effort", None)
    extra.pop("stream_options", None)
    most = extra.pop("max_completion_tokens", None), extra.pop("max_tokens", None)
    limit = most[0] or most[1] or settings.max_tokens
    text = {"verbosity": extra.pop("verbosity", None), "format": extra.pop("response_format", None)}
    if isinstance(form := text["format"], Mapping) and "json_schema" in form:
        text["format"] = {"type": "json_schema", **form["json_schema"]}
    elif form is None and (schema := chat.output_schema(turn)):
        text["format"] = {"type": "json_schema", "name": "answer", "strict": True, "schema": schema}
    family, level = gpt(turn.model), chat.effort(turn)
    summary = {} if level == "none" or "no_summary" in turn.quirks else {"summary": "auto"}
    sealed = "no_past_thought" not in turn.quirks and (family is None or family.efforts)
    fields = {
        "model": turn.model,
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"] if sealed else None,
        "temperature": chat.temperature(turn),
        "max_output_tokens": max(limit, _LEAST_TOKENS) if isinstance(limit, int) else limit,
        "tool_choice": choice if tools else None,
        "reasoning": {"effort": level, **summary} if level else None,
        "text": {name: value for name, value in text.items() if value} or None,
        "instructions": request.instructions or None,
        "input": [item for message in request.messages for item in _items(turn, message)],
        # Strict is the default here, and would make every optional parameter required.
        "tools": [{"type": "function", **chat.function(turn, t), "strict": False} for t in tools]
        or None,
    }
    return nested(fields, extra, "reasoning", "text")


def _items(turn: Turn, message: Message) -> list[Json]:
    if message.role == "assistant":
        return _reply(turn, message)
    content: str | list[Json] = message.content
    if message.images or message.files:
        found = parts(message, turn.request, lambda part: _reads(turn, part))
        content = [*map(_part, found)]
    if message.role == "user":
        return [{"role": "user", "content": content}]
    ref = token(message.tool_call_id, 64)
    return [{"type": "function_call_output", "call_id": ref, "output": content}]


def _reads(turn: Turn, part: Image | File) -> bool:
    if isinstance(part, Image):
        return turn.sees
    return turn.vendor != "ollama" and part.media_type != "application/octet-stream"


def _part(part: str | Image | File) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.url, "detail": "auto"}
    if part.url.startswith("data:"):
        return {"type": "input_file", "filename": file_name(part), "file_data": part.url}
    return {"type": "input_file", "file_url": part.url}


def _reply(turn: Turn, message: Message) -> list[Json]:
    """Reasoning goes back unchanged, in its place, and with the item that it led to."""
    text = message.content
    calls = [
        {
            "type": "function_call",
            "call_id": token(call.id, 64),
            "name": token(call.name, 64),
            "arguments": dump(arguments(call)).decode(),
        }
        for call in message.tool_calls
    ]
    layout = own(message, f"responses:{turn.host}").get("layout", ())
    if "no_past_thought" in turn.quirks:
        layout = ()
    last = next((slot for slot in reversed(layout) if slot["type"] == "message"), None)
    items: list[Json] = []
    thoughts: list[Json] = []
    for slot in layout:
        item = None
        if slot["type"] == "reasoning":
            thoughts.append(slot)
            continue
        if slot["type"] == "function_call":
            item = {**slot, **calls.pop(0)} if calls else None
        elif slot["type"] != "message":
            item = slot
        elif said := text if slot is last else text[: slot["content"]]:
            text = text[len(said) :].removeprefix("\n\n")
            content = [{"type": "output_text", "text": said, "annotations": []}]
            item = {**slot, "role": "assistant", "status": "completed", "content": content}
        items += [*thoughts, item] if item else []
        thoughts = []
    return [*items, *([{"role": "assistant", "content": text}] if text else []), *calls]
