"""All that a format is told, and what it counts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ringfence._messages import ModelRequest, ModelSettings
from ringfence.models.formats.wire import dump

_PICTURE_TOKENS = 1000
_LEAST_CONTEXT = 2048


class Turn(NamedTuple):
    """One request to one model.

    Attributes:
        model: The model's name.
        host: The server. What it alone understands is kept under its name.
        vendor: Whose server it is, such as `openai` or `gemini`, or empty if that is not known.
        request: What the loop asks.
        settings: The agent's settings over the model's.
        quirks: How this server departs from its format. `quirks.py` names them.
        recover: Whether to run tool calls that were written as text.
    """

    model: str
    host: str
    vendor: str
    request: ModelRequest
    settings: ModelSettings
    quirks: frozenset[str] = frozenset()
    recover: bool = False

    @property
    def extra(self) -> Mapping[str, Any]:
        return self.settings.extra_body or {}

    @property
    def on_openai(self) -> bool:
        return self.vendor in ("openai", "azure")

    @property
    def sees(self) -> bool:
        """Whether the model takes pictures, for all that is known."""
        return "no_pictures" not in self.quirks


@dataclass(slots=True)
class Tokens:
    """What a reply used. `input` and `output` are totals, and the other counts are parts of them.

    Attributes:
        written: Put in the prompt cache, of which `written_long` for an hour.
        cost: In US dollars, if the server says.
        service: What picks among a vendor's price lists, such as `service_tier`.
    """

    input: int = 0
    output: int = 0
    cached: int = 0
    written: int = 0
    written_long: int = 0
    reasoning: int = 0
    cost: float | None = None
    service: dict[str, str] = field(default_factory=dict)


def text_tokens(text: str) -> int:
    """A guess: four bytes to a token."""
    return (len(text if text.isascii() else text.encode(errors="replace")) + 3) // 4


def was_cut(request: ModelRequest, read: int) -> bool:
    """Whether Ollama, whose other APIs never say so, has `read` only part of this prompt."""
    if read >= _LEAST_CONTEXT and read.bit_count() == 1:  # Older versions cut to the context.
        return prompt_tokens(request) > read * 1.1
    # It also drops the oldest messages, or the middle of the last. But it never reads fewer than
    # `kept`, so a smaller number is no count of the prompt.
    first, *rest = map(_fewest, (request.instructions, *(m.content for m in request.messages)))
    kept = min(first + sum(rest[-1:]) + 15 * len(request.tools), _LEAST_CONTEXT // 2)
    return 0 < kept <= read < first + sum(rest) and prompt_tokens(request) > _LEAST_CONTEXT


def _fewest(text: str) -> int:
    """The fewest tokens that text can take: about one for a word, where it has spaces."""
    size = len(text.encode(errors="replace"))
    return min(max(len(text.split()) * 9 // 10, (size - len(text)) // 8), size // 5)


def prompt_tokens(request: ModelRequest) -> int:
    """A guess at the size of a prompt, for when the server has not said."""
    total = text_tokens(request.instructions)
    for tool in request.tools:
        total += len(dump((tool.name, tool.description, tool.parameters))) // 4
    for message in request.messages:
        total += 4 + text_tokens(message.content) + _PICTURE_TOKENS * len(message.images)
        total += sum(len(dump((c.name, c.arguments))) // 4 for c in message.tool_calls)
        for file in message.files:
            size, is_text = len(file.url) * 3 // 4, file.media_type.startswith("text/")
            total += size // 4 if is_text else _PICTURE_TOKENS + size // 100
    return total
