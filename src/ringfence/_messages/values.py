"""The conversation's vocabulary, the same for every provider."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ringfence._runtime.frozen import quick_init
from ringfence.errors import UsageError

MAX_IMAGE_BYTES = 20 << 20
_SIGNATURES = ((b"\x89PNG", "png"), (b"\xff\xd8\xff", "jpeg"), (b"GIF8", "gif"), (b"RIFF", "webp"))


@dataclass(frozen=True, slots=True)
class Image:
    """A picture in a prompt.

    Attributes:
        url: An `http(s):` address, which the provider fetches, or a base64 `data:` URL.
    """

    url: str

    def __post_init__(self) -> None:
        if not str(self.url).startswith(("https://", "http://", "data:image/")):
            raise UsageError(
                "An Image takes an http(s) or data: URL. For bytes or a file, use Image.load()."
            )

    def __repr__(self) -> str:
        return f"Image({self.url[:60]!r})"

    @classmethod
    def load(cls, source: bytes | str | Path) -> Image:
        """Embed a PNG, JPEG, GIF or WebP image of up to 20 MiB, from bytes or a file's path."""
        if not isinstance(source, bytes):
            try:
                with Path(source).open("rb") as file:
                    source = file.read(MAX_IMAGE_BYTES + 1)
            except (OSError, TypeError, ValueError) as error:
                message = f"Cannot read the image: {error}. Give its path, or its bytes."
                raise UsageError(message) from error
        if len(source) > MAX_IMAGE_BYTES:
            raise UsageError("The image is over the limit of 20 MiB. Scale it down.")
        for signature, kind in _SIGNATURES:
            if source.startswith(signature) and (kind != "webp" or source[8:12] == b"WEBP"):
                return cls(f"data:image/{kind};base64,{base64.b64encode(source).decode()}")
        raise UsageError("The image is not a PNG, JPEG, GIF or WebP. Convert it to one of these.")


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
        images: The pictures in a user message.
        reasoning: The model's thinking, as far as the provider shows it.
        extra: Fields that only one provider understands, under that provider's key.
    """

    role: Literal["user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    images: tuple[Image, ...] = ()
    reasoning: str = ""
    extra: Mapping[str, Any] | None = field(default=None, repr=False)
    # The latest wire form and its key, so that a long history is encoded once, not on every turn.
    _wire: tuple[object, bytes] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def is_prompt(self) -> bool:
        """Whether the user wrote this, as opposed to the model, a tool or the loop."""
        return self.role == "user" and not self.is_error
