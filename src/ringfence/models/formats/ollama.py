"""Ollama's own format, the only one in which it can be told not to cut a prompt."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from ringfence._messages import Image, Message
from ringfence.models.failures import Failure
from ringfence.models.formats import chat
from ringfence.models.formats.frames import LineParser
from ringfence.models.formats.reader import Reader
from ringfence.models.formats.turn import Tokens, Turn
from ringfence.models.formats.wire import arguments, count, load, nested, own, parts, payload

Json = dict[str, Any]
_SMALL_CONTEXTS = (4096, 8192, 16384)
_OPTIONS = ("temperature", "top_p", "seed", "stop", "frequency_penalty", "presence_penalty")


def write(turn: Turn, context: int | None) -> Json:
    settings, extra = turn.settings, dict(turn.extra)
    tools = () if settings.tool_choice == "none" else turn.request.tools
    options: Json = {"temperature": settings.temperature, "num_ctx": context}
    # Fields that Ollama takes on Chat Completions mean the same here.
    options["num_predict"] = extra.pop("max_tokens", settings.max_tokens)
    options |= {name: extra.pop(name) for name in _OPTIONS if name in extra}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    think: Any = chat.effort(turn)
    match extra.pop("reasoning", None):
        case {"effort": level}:
            think = level
    think = {"minimal": "low", "xhigh": "max", "ultra": "max"}.get(str(think), think or None)
    if think and (think == "none" or "think_flag" in turn.quirks):
        think = think != "none"
    form: Any = chat.output_schema(turn)
    match extra.pop("response_format", None):
        case {"json_schema": {"schema": schema}}:
            form = schema
        case {"type": "json_object"}:
            form = "json"
    extra |= {"reasoning_effort": None, "stream_options": None}
    fields = {
        "model": turn.model,
        "stream": True,
        "truncate": False,
        "shift": False,
        "options": {name: value for name, value in options.items() if value is not None},
        "think": think,
        "format": form,
        "messages": _messages(turn),
        "tools": [{"type": "function", "function": chat.function(turn, t)} for t in tools] or None,
    }
    return nested(fields, extra, "options")


def _messages(turn: Turn) -> list[Json]:
    request, names = turn.request, dict[str, str]()
    sent: list[Json] = []
    if request.instructions:
        sent.append({"role": "system", "content": request.instructions})
    for message in request.messages:
        if message.role == "user":
            for part in _parts(turn, message):
                # A message's pictures are not placed in its text, so later text starts another.
                last = sent[-1] if sent else {}
                if last.get("role") != "user" or (isinstance(part, str) and "images" in last):
                    sent.append({"role": "user", "content": ""})
                _add(sent[-1], part)
        elif message.role == "tool":
            ref = message.tool_call_id
            sent.append({"role": "tool", "content": "", "tool_call_id": ref})
            sent[-1]["tool_name"] = names.get(ref or "", "")
            for part in _parts(turn, message):
                _add(sent[-1], part)
        elif message.content or message.tool_calls:
            names = {call.id: call.name for call in message.tool_calls}
            sent.append(_reply(turn, message))
    return sent


def _parts(turn: Turn, message: Message) -> list[Any]:
    if not (message.images or message.files):
        return [message.content]
    return parts(
        message, turn.request, lambda p: turn.sees and isinstance(p, Image) and p.url[:5] == "data:"
    )


def _add(message: Json, part: str | Image) -> None:
    if isinstance(part, str):
        message["content"] += f"\n\n{part}" if message["content"] else part
    else:
        message.setdefault("images", []).append(payload(part))


def _reply(turn: Turn, message: Message) -> Json:
    fields: Json = {"role": "assistant", "content": message.content}
    if own(message, f"ollama:{turn.host}"):
        fields["thinking"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": arguments(call)}}
            for call in message.tool_calls
        ]
    return fields


class OllamaReader(Reader):
    """Reads lines of JSON. A call comes whole."""

    name = "ollama"
    framing = LineParser

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._calls: list[tuple[str, str, str]] = []

    def feed(self, data: bytes) -> None:
        event = load(data)
        if error := event.get("error"):
            raise Failure.of_event({"message": error, "code": event.get("status")})
        message = event.get("message") or {}
        if thought := message.get("thinking"):
            self.think(thought)
        if text := message.get("content"):
            self.say(text)
        for call in message.get("tool_calls") or ():
            given = call["function"].get("arguments") or {}
            text = json.dumps(given, ensure_ascii=False) if isinstance(given, Mapping) else given
            self._calls.append((call["function"]["name"], self.unseen(text), call.get("id") or ""))
        if event.get("done"):
            self.stop, self.done = event.get("done_reason") or "stop", True
            self.cut = self.stop == "length"
            self.tokens = Tokens(
                count(event.get("prompt_eval_count")), count(event.get("eval_count"))
            )
            used = self.tokens.input + self.tokens.output
            self.cramped = self.cut and any(abs(used - size) <= 4 for size in _SMALL_CONTEXTS)

    def _message(self) -> Message:
        calls = tuple(self.call(name, text, ref, {}) for name, text, ref in self._calls)
        return self.message(calls, {"thought": True} if calls and self.thoughts() else {})
