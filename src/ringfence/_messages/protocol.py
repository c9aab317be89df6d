"""What the loop asks of a model, and what it gets back."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

from ringfence._messages.values import Message, ToolCall
from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import opens_pickles, quick_init, reduced
from ringfence.errors import UsageError

Kind: TypeAlias = Literal["text", "reasoning"]
Emit: TypeAlias = Callable[[Kind, str], Awaitable[None]]


class ToolSpec(Protocol):
    """What a model is told about a tool. In a run it is the `Tool` itself."""

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str: ...
    @property
    def parameters(self) -> Mapping[str, Any]: ...


@opens_pickles("temperature", "max_tokens", "tool_choice", "extra_body", "extra_headers")
@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSettings:
    """How a model answers. Give it to a model or to an agent; a field that the agent sets wins.

    Attributes:
        temperature: The sampling temperature.
        max_tokens: The most tokens in one reply.
        tool_choice: `auto`, `none`, `required`, or a tool's name. The last two bind only the
            first turn after a prompt, or the model could never answer.
        reasoning: How hard the model thinks: `none`, `low`, `medium` or `high`.
        extra_body: More fields for the request body, such as `top_p` or `thinking`.
        extra_headers: More HTTP headers.
    """

    temperature: float | None = None
    max_tokens: int | None = None
    tool_choice: str | None = None
    reasoning: Literal["none", "low", "medium", "high"] | None = None
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)
    extra_headers: Mapping[str, str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_limit("max_tokens", self.max_tokens, least=1)
        check_limit("temperature", self.temperature, whole=False, unit="")
        if not isinstance(self.tool_choice, str | None):
            raise UsageError("tool_choice is text. Use auto, none, required, or a tool's name.")
        if self.reasoning not in (None, "none", "low", "medium", "high"):
            raise UsageError(
                f"reasoning is {self.reasoning!r:.40}. Use none, low, medium or high, or put a "
                "vendor's own level in extra_body."
            )
        for name in ("extra_body", "extra_headers"):
            if (given := getattr(self, name)) is not None:
                if not isinstance(given, Mapping):
                    raise UsageError(f"{name} is a {type(given).__name__}. Give a dict.")
                # A copy, or a dict that is reused for the next tenant would change this one's key.
                object.__setattr__(self, name, copy_nested(given))
        for name, value in (self.extra_headers or {}).items():
            plain = isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)
            if not (plain and isinstance(value, str) and value.isprintable()):
                raise UsageError(
                    "extra_headers holds a header that is not valid. Use a plain name, and one "
                    "line of text as its value."
                )


@opens_pickles("instructions", "messages", "tools", "settings", "deadline", "emit", "model")
@quick_init
@dataclass(frozen=True, slots=True)
class ModelRequest:
    """One turn's input.

    Attributes:
        instructions: The system prompt.
        messages: The history, oldest first.
        tools: What the model may call in this turn.
        settings: The agent's settings, if it has any.
        deadline: When the run ends, on the `time.monotonic()` clock.
        emit: Await it with each piece of text or reasoning as it arrives. It is `None` when
            nobody is watching. A model that ignores it has its whole text shown at the end.
        model: The model that is being asked.
        output_schema: The JSON schema of the final answer, for a model that can be held to one.
            The instructions ask for it too.
    """

    instructions: str = ""
    messages: tuple[Message, ...] = ()
    tools: tuple[ToolSpec, ...] = ()
    settings: ModelSettings | None = None
    deadline: float | None = None
    emit: Emit | None = field(default=None, repr=False)
    model: Model | None = None
    output_schema: Mapping[str, Any] | None = field(default=None, repr=False)


@opens_pickles("message", "input_tokens", "output_tokens", "cached_tokens", "truncated")
@quick_init
@dataclass(frozen=True, slots=True)
class ModelReply:
    """One turn's output.

    Attributes:
        message: The assistant's message.
        input_tokens: Every token of the prompt, cached ones included.
        output_tokens: Every token of the reply, reasoning included.
        cached_tokens: The part of the prompt that the provider read from its cache.
        truncated: The reply was cut off by a token limit.
        model: The model that answered, which under `FallbackModel` is one of its members.
        cost: What the turn cost in US dollars, if the price is known.
        id: The server's id for the reply, if it gave one.
    """

    message: Message
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    truncated: bool = False
    model: Model | None = field(default=None, compare=False)
    cost: float | None = field(default=None, compare=False)
    id: str = field(default="", compare=False)

    def __deepcopy__(self, memo: object) -> ModelReply:
        return replace(self, message=own_copy(self.message))

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, model=None)  # A model holds a key.


def keep_partial(error: BaseException, reply: ModelReply | None) -> None:
    """Send the reply so far along with what cut it off. The loop charges it, and keeps its text."""
    vars(error)["_partial"] = reply


def partial_reply(error: BaseException) -> ModelReply | None:
    return vars(error).get("_partial")


class Model(Protocol):
    """Anything that can take a turn. One instance serves many runs at once."""

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Answer the request, or raise `ModelError`."""
        ...


V = TypeVar("V", bound=Message | ToolCall | ModelSettings | None)


def own_copy(value: V) -> V:
    """A copy that a hook may change, all the way down. The same object if nothing in it can."""
    given: Any = value
    if isinstance(value, Message) and (value.tool_calls or value.extra is not None):
        calls = tuple(map(own_copy, value.tool_calls))
        given = replace(value, tool_calls=calls, extra=copy_nested(value.extra))
    elif isinstance(value, ToolCall):
        given = ToolCall(
            value.name, copy_nested(value.arguments), value.id, copy_nested(value.extra)
        )
    elif isinstance(value, ModelSettings):
        plain = value.extra_body is None and value.extra_headers is None
        given = value if plain else replace(value)  # Building one copies its mappings.
    return given  # type: ignore[no-any-return]


def copy_nested(value: Any) -> Any:
    """Copy every mapping and list in a value, at a tenth of the cost of `deepcopy`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {name: copy_nested(item) for name, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(copy_nested, value))
    return value
