"""What a run hands back: its events while it works, and its result."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from types import MappingProxyType
from typing import Any, Generic, Literal, TypeAlias

from pydantic_core import to_json
from typing_extensions import TypeVar

from ringfence._runtime.frozen import quick_init
from ringfence.context import Usage
from ringfence.errors import IncompleteRunError
from ringfence.models import Message, Model, ToolCall

T_co = TypeVar("T_co", default=str, covariant=True)
StopReason: TypeAlias = Literal[
    "done", "budget", "max_turns", "timeout", "length", "cancelled", "error"
]
EventType: TypeAlias = Literal["text", "reasoning", "tool_call", "tool_result", "done"]
_FIXES = MappingProxyType(
    {
        "budget": "Raise the request's Budget",
        "max_turns": "Raise Agent(max_turns=)",
        "timeout": "Raise Budget(timeout=)",
        "length": "Raise ModelSettings(max_tokens=)",
        "cancelled": "Keep its context open until it ends",
        "error": "See what failed in .messages",
    }
)


@quick_init
@dataclass(frozen=True, slots=True)
class RunResult(Generic[T_co]):
    """How a run ended.

    Attributes:
        stop_reason: `done`, or what stopped it short.
        text: The model's latest text.
        messages: The whole history, a conversation's earlier messages included.
        usage: What this run and its sub-agents spent.
        document: The active document at the end.
        model: The active model at the end, or else the agent's.
    """

    stop_reason: StopReason
    text: str
    messages: tuple[Message, ...] = field(repr=False)
    usage: Usage
    document: str | None
    model: Model | str | None
    _output: Any = field(default=None, repr=False)

    @property
    def output(self) -> T_co:
        """The final answer: text, or the agent's `output` type.

        Raises:
            IncompleteRunError: The run stopped short, so there is no answer to trust.
        """
        if self.stop_reason != "done":
            raise IncompleteRunError(
                f"The run stopped short ({self.stop_reason}), so it has no output. "
                f"{_FIXES[self.stop_reason]}, or check .stop_reason first and read .text."
            )
        return self._output  # type: ignore[no-any-return]


@quick_init
@dataclass(frozen=True, slots=True)
class Event(Generic[T_co]):
    """One step of a streamed run.

    Attributes:
        seq: Its number in the run, from 1.
        type: What happened.
        text: A piece of text or reasoning, a tool's result, or the final text.
        call: The call, for `tool_call` and `tool_result`.
        is_error: Whether a `tool_result` reports a failure.
        result: The run's result, for `done`.
    """

    seq: int
    type: EventType
    text: str = ""
    call: ToolCall | None = None
    is_error: bool = False
    result: RunResult[T_co] | None = None

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON values, fit to send to a client. It holds no history and no key."""
        data: dict[str, Any] = {"seq": self.seq, "type": self.type, "text": self.text}
        if (call := self.call) is not None:
            data["call"] = {"id": call.id, "name": call.name, "arguments": _plain(call.arguments)}
        if self.type == "tool_result":
            data["is_error"] = self.is_error
        if (result := self.result) is not None:
            data["result"] = {
                "stop_reason": result.stop_reason,
                "output": _plain(result._output),
                "usage": asdict(result.usage),
                "document": result.document,
            }
        return data


def _plain(value: object) -> Any:
    if isinstance(value, str):
        return value
    # Through JSON text, since only that turns every NaN into null, which a browser can parse.
    return json.loads(to_json(value, fallback=str), parse_constant=lambda _: None)
