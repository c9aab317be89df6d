"""Choosing the part of a history that fits the prompt. It touches no store and keeps no state."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b

from ringfence.agent.inner import as_text
from ringfence.models import File, Image, Message

MESSAGE_TOKENS = 4
IMAGE_TOKENS = 1000
# Providers are sent nothing for it, and a model that counts its turns still counts right.
_BLANK = Message("assistant")


@dataclass(frozen=True, slots=True)
class Mark:
    """A place in a history, with all that later turns need to know of what lies before it."""

    index: int = 0
    tokens: int = 0
    key: str = ""  # A digest of everything before.
    prompt: int | None = None  # The latest prompt's index,
    prompt_tokens: int = 0
    replies: int = 0  # and the model's turns since then.


@dataclass(frozen=True, slots=True)
class Bookmark:
    """How far one history has been archived. Losing it costs time, and nothing else."""

    mark: Mark
    anchor: Message  # Its place in the history shows that this is the same history.
    anchor_index: int
    results: frozenset[str]

    @property
    def weight(self) -> int:
        anchor = self.anchor  # Twice, for its wire form.
        media: tuple[Image | File, ...] = (*anchor.images, *anchor.files)
        return 1000 + 2 * (len(anchor.content) + sum(len(item.url) for item in media))


@dataclass(slots=True)
class Step:
    """Messages that leave together: a prompt and its first reply, or calls and their results."""

    messages: list[Message] = field(default_factory=list)
    tokens: int = 0
    results: dict[str, str] = field(default_factory=dict)  # The whole text of those that were cut.


@dataclass(frozen=True, slots=True)
class Window:
    mark: Mark
    messages: tuple[Message, ...]
    left: list[tuple[str, dict[str, str]]]  # For each step that left: its key, and all its entries.
    results: dict[str, str]  # The whole text of the results that are shown in part.
    tokens: int


@dataclass(frozen=True, slots=True)
class Cutter:
    hot: int
    count: Callable[[str], int]

    def window(self, history: Sequence[Message], mark: Mark, instructions: str) -> Window:
        """What fits. Only the messages after `mark` are read."""
        budget = max(self.hot - self.count(instructions), self.hot // 2)
        steps = [self._step(messages) for messages in _groups(history[mark.index :])]
        rest, stride = sum(step.tokens for step in steps), max(budget // 2, 1)
        left: list[tuple[str, dict[str, str]]] = []
        aligned = True
        for step in steps[:-1]:
            pinned = 0 if step.messages[0].is_prompt else mark.prompt_tokens
            if aligned and rest + pinned <= budget:
                break
            text = _transcript(step.messages)
            before, mark = mark, self._past(mark, step, text)
            left.append((mark.key, {**step.results, mark.key: text}))
            rest -= step.tokens
            # The cut moves in strides, so a provider's prompt cache holds between them. They are
            # measured from the history's start, so every worker cuts at the same places.
            aligned = mark.tokens // stride > before.tokens // stride
        kept = steps[len(left) :]
        messages = [message for step in kept for message in step.messages]
        if mark.prompt is not None and not messages[0].is_prompt:
            blanks = 0 if any(message.is_prompt for message in messages) else mark.replies
            messages[:0] = history[mark.prompt], *(_BLANK,) * blanks
        results = {key: text for step in kept for key, text in step.results.items()}
        return Window(mark, tuple(messages), left, results, rest)

    def fit(self, text: str, tokens: int) -> str:
        """The start of the text, up to so many tokens."""
        text = text[: max(tokens, 0) * 4]
        while text and (size := self.count(text)) > tokens:
            text = text[: len(text) * tokens // size]
        return text

    def _past(self, mark: Mark, step: Step, text: str) -> Mark:
        replies = sum(message.role == "assistant" for message in step.messages)
        if (first := step.messages[0]).is_prompt:
            mark = replace(mark, prompt=mark.index, prompt_tokens=self._size(first), replies=0)
        return replace(
            mark,
            index=mark.index + len(step.messages),
            tokens=mark.tokens + step.tokens,
            key=_key("turn", mark.key + text),
            replies=mark.replies + replies,
        )

    def _step(self, messages: list[Message]) -> Step:
        step, sizes = Step(), [self._size(message) for message in messages]
        results = [size for m, size in zip(messages, sizes, strict=True) if m.role == "tool"]
        share = self.hot // 2 // len(results) if sum(results) > self.hot // 2 else None
        for message, size in zip(messages, sizes, strict=True):
            if share is not None and message.role == "tool" and size > share:
                key, text = _key("result", message.content), message.content
                note = f'\n[Cut from {len(text):,} characters. For all: recall(key="{key}")]'
                room = min(share, self.hot // 8) - self.count(note) - MESSAGE_TOKENS
                stub = replace(message, content=self.fit(text, room) + note)
                if self._size(stub) < size:
                    step.results[key], message, size = text, stub, self._size(stub)
            step.messages.append(message)
            step.tokens += size
        return step

    def _size(self, message: Message) -> int:
        calls = (call.name + as_text(call.arguments) for call in message.tool_calls)
        text = "".join((message.content, message.reasoning, *calls))
        size = self.count(text) + MESSAGE_TOKENS + IMAGE_TOKENS * len(message.images)
        for file in message.files:
            text = _text_of(file)
            size += self.count(text) if text else IMAGE_TOKENS + len(file.url) // 133
        return size


def estimate_tokens(text: str) -> int:
    return (len(text if text.isascii() else text.encode(errors="surrogatepass")) + 3) // 4


def _groups(messages: Sequence[Message]) -> Iterator[list[Message]]:
    group: list[Message] = []
    for message in messages:
        answers = message.role == "assistant" and group and group[-1].role == "user"
        if group and message.role != "tool" and not answers:
            yield group
            group = []
        group.append(message)
    if group:
        yield group


def _transcript(messages: list[Message]) -> str:
    lines, recalls = [], set()
    for message in messages:
        # What recall gave is in memory already, and a copy would crowd out other matches.
        if message.content and message.tool_call_id not in recalls:
            lines.append(f"{message.role}: {message.content}")
        lines += [f"{message.role}: [an image, not kept]"] * len(message.images)
        for file in message.files:
            name, text = f"{message.role}: [the file {file.name!r}", _text_of(file)
            lines.append(f"{name}]\n{text}" if text else f"{name}, not kept]")
        for call in message.tool_calls:
            if call.name == "recall":
                recalls.add(call.id)
            else:
                lines.append(f"call: {call.name} {as_text(call.arguments)}")
    return "\n".join(lines)


def _text_of(file: File) -> str:
    """What a model reads of a text file. Any other file gives nothing."""
    if not file.media_type.startswith("text/"):
        return ""
    try:
        return b64decode(file.url.partition(",")[2]).decode(errors="replace")
    except ValueError:
        return ""


def _key(kind: str, text: str) -> str:
    return f"{kind}-{blake2b(text.encode(errors='surrogatepass'), digest_size=8).hexdigest()}"
