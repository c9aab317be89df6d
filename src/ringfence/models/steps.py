"""What a step of a script can be, and what it plays as."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any, ClassVar, Protocol, TypeAlias

from pydantic import BaseModel
from pydantic_core import to_json

from ringfence._messages import Message, ModelReply, ModelRequest, ToolCall, own_copy
from ringfence.errors import UsageError


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


Output: TypeAlias = BaseModel | _Dataclass | Mapping[str, Any]
Step: TypeAlias = (
    "str | ToolCall | Sequence[ToolCall] | Message | ModelReply | Output | Sequence[Output]"
    " | BaseException | Callable[..., BaseException]"
    " | Callable[[ModelRequest], Step | Awaitable[Step]]"
)
Played: TypeAlias = Message | ModelReply | BaseException


def is_function(step: object) -> bool:
    return callable(step) and not _is_error_class(step)


def played(step: Any) -> Played:
    if isinstance(step, str):
        return Message("assistant", step)
    if isinstance(step, Message | ModelReply | BaseException):
        return step
    items = step if isinstance(step, list | tuple) else (step,)
    if all(isinstance(item, ToolCall) for item in items):
        return Message("assistant", "", tuple(items))
    try:
        if _is_error_class(step):
            return played(step())
        if all(map(_is_output, items)):
            return Message("assistant", to_json(step, by_alias=True).decode())
    except (TypeError, ValueError) as error:
        raise UsageError(f"A script step cannot be {step!r:.80}: {error}.") from error
    raise UsageError(
        f"A script step cannot be {step!r:.80}. Use text, a ToolCall, a list of them, a Message, "
        "a ModelReply, an exception, a typed answer (a pydantic model, a dataclass or a dict), or "
        "a function that returns one of these."
    )


def sealed(step: object) -> Played:
    """Hold a fixed step's arguments as text, so that no two runs share one dict."""
    message = played(step)
    if not isinstance(message, Message):
        return message
    try:
        calls = tuple(
            call
            if isinstance(call.arguments, str)
            else replace(call, arguments=json.dumps(call.arguments))
            for call in message.tool_calls
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"A scripted call's arguments must be JSON values: {error}.") from error
    return own_copy(replace(message, tool_calls=calls))


def described(step: object) -> str:
    if isinstance(step, Message):
        step = [call.name for call in step.tool_calls] or step.content
    return f"a call to {', '.join(step)}" if isinstance(step, list) else f"{step!r:.80}"


def _is_error_class(step: object) -> bool:
    return isinstance(step, type) and issubclass(step, BaseException)


def _is_output(item: object) -> bool:
    ours = isinstance(item, ToolCall | Message | ModelReply)
    return not ours and (isinstance(item, BaseModel | Mapping) or is_dataclass(item))
