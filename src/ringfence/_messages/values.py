"""The conversation's vocabulary, the same for every provider."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ringfence._messages.media import File, Image
from ringfence._runtime.frozen import opens_pickles, quick_init

_BREAK = "\n\n"


@quick_init
@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run one tool.

    Attributes:
        name: The tool's name.
        arguments: A dict, or JSON text. In a run's history it is text only if it did not parse.
        id: Pairs the call with its result. The loop fills in a missing or repeated one.
        extra: Fields that only one provider understands, under that provider's key.
    """

    name: str
    arguments: Mapping[str, Any] | str = field(default_factory=dict)
    id: str = ""
    extra: Mapping[str, Any] | None = field(default=None, repr=False)


@opens_pickles(
    *("role", "content", "tool_calls", "tool_call_id", "is_error", "images", "reasoning", "extra"),
    "_wire",
)
@quick_init
@dataclass(frozen=True, slots=True)
class Message:
    """One entry of a history.

    Attributes:
        role: Who speaks.
        content: The text.
        tool_calls: What an assistant message asks to run.
        tool_call_id: The call that a tool message answers.
        is_error: A tool message that reports a failure, or a user message in which the loop asks
            the model to correct its output.
        images: The pictures in a user message or a tool's result.
        reasoning: The model's thinking, as far as the provider shows it.
        extra: Fields that only one provider understands, under that provider's key.
        files: The files in a user message or a tool's result.
    """

    role: Literal["user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    images: tuple[Image, ...] = ()
    reasoning: str = ""
    extra: Mapping[str, Any] | None = field(default=None, repr=False)
    files: tuple[File, ...] = ()
    _order: tuple[int | str, ...] = field(default=(), repr=False, compare=False)

    @property
    def is_prompt(self) -> bool:
        """Whether the user wrote this, as opposed to the model, a tool or the loop."""
        return self.role == "user" and not self.is_error

    @property
    def parts(self) -> tuple[str | Image | File, ...]:
        """The text, images and files, in the order in which they were given.

        They are read from `content`, `images` and `files`, so they follow a change to those.
        """
        left: dict[object, list[Any]] = {"image": list(self.images), "file": list(self.files)}
        text = self.content.split(_BREAK)
        last = max((n for n, slot in enumerate(self._order) if isinstance(slot, int)), default=-1)
        parts: list[str | Image | File] = [self.content] if last < 0 else []
        for place, slot in enumerate(self._order):
            if isinstance(slot, int):
                parts.append(_BREAK.join(text if place == last else text[:slot]))
                del text[:slot]
            elif left.get(slot):
                parts.append(left[slot].pop(0))
        return tuple(part for part in (*parts, *left["image"], *left["file"]) if part)


def order_of(message: Message) -> tuple[int | str, ...]:
    """How its `parts` follow each other: "image", "file", or a number of paragraphs.

    It is empty if nobody gave an order.
    """
    return message._order  # noqa: SLF001


def compose(
    role: Literal["user", "tool"],
    parts: Sequence[str | Image | File],
    tool_call_id: str | None = None,
) -> Message:
    """A message whose `parts` are these. Its `content` is the text, with blank lines between."""
    images = tuple(part for part in parts if isinstance(part, Image))
    files = tuple(part for part in parts if isinstance(part, File))
    content = _BREAK.join(part for part in parts if isinstance(part, str))
    order: list[int | str] = []
    said: list[str] = []
    taken = 0
    for part in parts if images or files else ():
        if isinstance(part, str):
            said.append(part)
            # Paragraphs, and not characters, so that the order outlasts a hook's redaction.
            count = _BREAK.join(said).count(_BREAK) + 1 - taken
            taken += count
            order.append(count + int(order.pop()) if order and type(order[-1]) is int else count)
        else:
            order.append("image" if isinstance(part, Image) else "file")
    return Message(role, content, (), tool_call_id, False, images, "", None, files, tuple(order))
