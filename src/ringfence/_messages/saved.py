"""Messages as JSON values, and the rule that makes a history valid."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ringfence._messages.media import File, Image
from ringfence._messages.values import Message, ToolCall, order_of
from ringfence.errors import UsageError

_ROLES = ("user", "assistant", "tool")


def dump_message(message: Message) -> dict[str, Any]:
    calls = [
        _sparse(name=c.name, id=c.id, extra=c.extra)
        | {"arguments": c.arguments if isinstance(c.arguments, str) else dict(c.arguments)}
        for c in message.tool_calls
    ]
    return _sparse(
        role=message.role,
        content=message.content,
        tool_calls=calls,
        tool_call_id=message.tool_call_id,
        is_error=message.is_error,
        images=[image.url for image in message.images],
        reasoning=message.reasoning,
        extra=message.extra,
        files=[_sparse(url=file.url, name=file.name) for file in message.files],
        order=list(order_of(message)),
    )


def saved_format(message: Message) -> int:
    """The oldest format that holds this message. A reader of format 1 would drop the rest."""
    return 2 if message.files or (message.images and message.role == "tool") else 1


def load_message(data: object) -> Message:
    role: Any = field(data, "role", str)
    order = field(data, "order", list, [])
    if not all(slot in ("image", "file") or (type(slot) is int and slot >= 0) for slot in order):
        raise damaged("order")
    files = field(data, "files", list, [])
    calls = (
        ToolCall(
            field(call, "name", str, ""),
            field(call, "arguments", str | dict),
            field(call, "id", str),
            field(call, "extra", dict | None),
        )
        for call in field(data, "tool_calls", list, [])
    )
    return Message(
        # Format 1 can hold any role, such as "system". It must still open, and be sent.
        role if role in _ROLES else "user",
        field(data, "content", str, ""),
        tuple(calls),
        field(data, "tool_call_id", str | None),
        field(data, "is_error", bool, False),
        tuple(map(Image, field(data, "images", list, []))),
        field(data, "reasoning", str, ""),
        field(data, "extra", dict | None),
        tuple(File(field(file, "url", str), field(file, "name", str, "")) for file in files),
        tuple(order),
    )


def check_history(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Refuse what a provider would: a call without its result, or a result without its call."""
    history = tuple(messages)
    waiting: list[str | None] = []
    for number, message in enumerate((*history, Message("user")), 1):
        if not isinstance(message, Message):
            raise UsageError(f"Message {number} is a {type(message).__name__}. Use Message.")
        if message.role not in _ROLES:
            raise UsageError(
                f"Message {number} has the role {message.role!r:.40}. Use user, assistant or tool. "
                "A system prompt goes in Agent(instructions=)."
            )
        if message.role == "tool" and message.tool_call_id in waiting:
            waiting.remove(message.tool_call_id)
        elif message.role == "tool" or waiting:
            raise UsageError(
                f"The history is not valid at message {number}. Each tool call needs one result, "
                "with its id, straight after it."
            )
        else:
            waiting = [call.id for call in message.tool_calls]
    return history


def field(data: object, name: str, kind: Any, default: object = None) -> Any:
    if not isinstance(data, dict) or not isinstance(value := data.get(name, default), kind):
        raise damaged(name)
    return value


def damaged(name: str) -> UsageError:
    return UsageError(
        f"This is not a saved conversation: `{name}` is missing or not valid. "
        "Use the text that Conversation.to_json() returned."
    )


def _sparse(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
