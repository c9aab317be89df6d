"""A tool's value or failure, as the message that the model reads."""

from __future__ import annotations

from pydantic_core import to_json

from ringfence._messages import File, Image, Message, ToolCall, compose
from ringfence.tools.running import PLAIN

MAX_RESULT_CHARS = 100_000


def succeeded(call: ToolCall, value: object) -> Message:
    if type(value) in PLAIN or not _has_media(value):
        return Message("tool", _bounded(as_text(value)), (), call.id)
    parts, room = list[str | Image | File](), MAX_RESULT_CHARS
    for part in value if isinstance(value, list | tuple) else (value,):
        if isinstance(part, Image | File):
            parts.append(part)
        elif room > 0:
            parts.append(text := _bounded(as_text(part), room))
            room -= len(text)
    return compose("tool", parts, call.id)


def failed(call: ToolCall, text: str) -> Message:
    return Message("tool", _bounded(text), (), call.id, True)


def as_text(value: object) -> str:
    """A tool's value as the model reads it: text as it is, anything else as JSON."""
    if isinstance(value, str):
        return value
    try:
        return to_json(value, fallback=str).decode()
    except ValueError:
        return repr(value)  # The call has had its effect, so it must not look failed.


def _has_media(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else (value,)
    return any(isinstance(part, Image | File) for part in parts)


def _bounded(text: str, most: int = MAX_RESULT_CHARS) -> str:
    if len(text) <= most:
        return text
    note = f"\n[The result was cut: it had {len(text):,} characters.]"
    return text[: max(most - len(note), 0)] + note
