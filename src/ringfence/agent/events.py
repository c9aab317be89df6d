"""A run's entries as the events that a reader sees."""

from __future__ import annotations

import json
from collections import deque
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias

from pydantic_core import to_jsonable_python

from ringfence._messages import Kind, ToolCall
from ringfence._runtime.frozen import opens_pickles, quick_init
from ringfence.agent.results import RunResult, T_co
from ringfence.agent.state import CallEnded, Entry, Replied

EventType: TypeAlias = Literal[
    "text", "reasoning", "tool_call", "tool_result", "data", "approval", "reset", "done"
]


@opens_pickles("seq", "type", "text", "call", "is_error", "result")
@quick_init
@dataclass(frozen=True, slots=True)
class Event(Generic[T_co]):
    """One step of a streamed run.

    Attributes:
        seq: Its number in the run, from 1.
        type: What happened.
        text: A piece of text or reasoning, a tool's result, the final text, or the text that a
            `reset` withdraws.
        call: The call, for `tool_call`, `tool_result` and `approval`; otherwise `None`.
        is_error: Whether a `tool_result` reports a failure.
        result: The run's result, for `done`; otherwise `None`.
        data: What your own loop yielded, for `data`.
    """

    seq: int
    type: EventType
    text: str = ""
    call: ToolCall | None = None
    is_error: bool = False
    result: RunResult[T_co] | None = None
    data: Any = None

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON values, fit to send to a client. It holds no history and no key."""
        data: dict[str, Any] = {"seq": self.seq, "type": self.type, "text": self.text}
        if (call := self.call) is not None:
            data["call"] = {"id": call.id, "name": call.name, "arguments": plain(call.arguments)}
        if self.type == "tool_result":
            data["is_error"] = self.is_error
        elif self.type == "data":
            data["data"] = plain(self.data)
        if (result := self.result) is not None:
            data["result"] = {
                "stop_reason": result.stop_reason,
                "output": plain(result._output),
                "usage": asdict(result.usage) | {"cost": result.usage.cost},
                "document": result.document,
                "problem": result.problem and asdict(result.problem),
            }
        return data


if TYPE_CHECKING:
    # What readers are said to get, so that a test of `type` tells a checker what an event holds.
    @dataclass(frozen=True, kw_only=True)
    class _OfCall(Event[T_co]):
        type: Literal["tool_call", "tool_result", "approval"]
        call: ToolCall = field()

    @dataclass(frozen=True, kw_only=True)
    class _Done(Event[T_co]):
        type: Literal["done"]
        result: RunResult[T_co] = field()

    @dataclass(frozen=True, kw_only=True)
    class _Other(Event[T_co]):
        type: Literal["text", "reasoning", "data", "reset"]

    SomeEvent: TypeAlias = _OfCall[T_co] | _Done[T_co] | _Other[T_co]
else:
    SomeEvent = Event


def plain(value: object, *, strict: bool = False) -> Any:
    """A copy made of JSON values. What has no JSON form becomes text or, if `strict`, raises."""
    if isinstance(value, str):
        return value
    convert = partial(to_jsonable_python, fallback=None if strict else str)
    try:
        # Python's encoder goes first, since pydantic's refuses a lone surrogate.
        text = json.dumps(value, default=convert)
    except TypeError:  # A key that is not text.
        if strict:
            raise
        text = json.dumps(convert(value))
    return json.loads(text, parse_constant=lambda _: None)  # A browser cannot parse NaN.


class Narrator:
    """Numbers one run's events. The same entries and pieces always give the same events.

    Attributes:
        events: Those that have not been taken yet.
        shown: The pieces of the reply under way, by kind.
    """

    __slots__ = ("_calls", "events", "seq", "shown")

    def __init__(self) -> None:
        self.events: deque[SomeEvent[Any]] = deque()
        self.shown: dict[Kind, list[str]] = {"text": [], "reasoning": []}
        self.seq = 0
        self._calls: tuple[ToolCall, ...] = ()

    def send(self, kind: EventType, *fields: Any) -> None:
        """Add an event with these fields, from `text` on."""
        self.seq += 1
        self.events.append(Event(self.seq, kind, *fields))  # type: ignore[arg-type]

    def show(self, kind: Kind, text: str) -> None:
        self.shown[kind].append(text)
        self.send(kind, text)

    def take_shown(self) -> str:
        """End the reply under way, and give the text that was shown of it."""
        text = "".join(self.shown["text"])
        self.shown = {"text": [], "reasoning": []}
        return text

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Replied):
            message = entry.message
            # What the model did not stream is shown whole.
            if message.reasoning and not self.shown["reasoning"]:
                self.send("reasoning", message.reasoning)
            if not self.take_shown() and message.content:
                self.send("text", message.content)
            self._calls = message.tool_calls
            for call in message.tool_calls:
                self.send("tool_call", "", call)
        elif isinstance(entry, CallEnded):
            result = entry.result
            self.send("tool_result", result.content, self._calls[entry.index], result.is_error)
