"""What every format needs in order to read a reply."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from ringfence._messages import Kind, Message, ToolCall
from ringfence.models.failures import Failure
from ringfence.models.formats import text_calls
from ringfence.models.formats.frames import EventParser, LineParser
from ringfence.models.formats.thought import InlineThought
from ringfence.models.formats.turn import Tokens, Turn, prompt_tokens, text_tokens, was_cut
from ringfence.models.formats.wire import mend


class Reader(ABC):
    """Builds one reply from one attempt's events.

    Attributes:
        name: With the host, the key in `extra` for what only that server understands.
        pieces: Text and reasoning that has not been shown yet.
        progress: How many pieces of the reply have come. A ping is not one.
        stop: The finish reason, once there is one. Without it the reply is not whole.
        done: The server has said that nothing follows.
        cut: A token limit ended the reply.
        cramped: That limit was a small context, which a request can enlarge.
        tokens: What the server has counted.
        id: What the server calls the reply.
    """

    name: ClassVar[str]
    framing: ClassVar[type[LineParser]] = EventParser

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.key = f"{self.name}:{turn.host}"
        self.pieces: list[tuple[Kind, str]] = []
        self.progress = 0
        self.stop: str | None = None
        self.done = self.cut = self.cramped = False
        self.tokens = Tokens()
        self.id: object = None
        recover = turn.recover and turn.settings.tool_choice != "none"
        self._tools = turn.request.tools if recover else ()
        self._holding = bool(self._tools)
        self._inline = InlineThought()
        self._opening = self._half = ""
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._unseen = 0

    @abstractmethod
    def feed(self, data: bytes) -> None:
        """Take one event."""

    @abstractmethod
    def _message(self) -> Message: ...

    def finish(self) -> Message:
        """The whole reply."""
        if not self._inline.over:
            self._say("", last=True)
        read = self.tokens.input
        if self.turn.vendor == "ollama" != self.name and was_cut(self.turn.request, read):
            fix = "Use ollama:NAME with no /v1 in OLLAMA_HOST, or raise OLLAMA_CONTEXT_LENGTH."
            raise Failure(f"cut the prompt to {read} tokens", fix, code="too_long")
        return self._message()

    def so_far(self) -> Message:
        """What there is of a reply that was cut off. Half a call is of no use."""
        return Message("assistant", mend("".join(self._text)), reasoning=self.thoughts())

    def guess(self) -> Tokens:
        """The count, with estimates for what the server did not live to say."""
        made = text_tokens("".join((*self._text, *self._thoughts))) + self._unseen // 4
        sent = self.tokens.input or prompt_tokens(self.turn.request)
        return replace(self.tokens, input=sent, output=max(self.tokens.output, made, self.progress))

    def say(self, text: str) -> None:
        """Take a piece of the answer."""
        if not isinstance(text, str):
            raise TypeError("its text is not a string")
        self.progress += 1
        if self._inline.over and not self._holding:
            self._text.append(text)
            self._show("text", text)
        else:
            self._say(text)

    def _say(self, text: str, *, last: bool = False) -> None:
        if not self._inline.over:
            thought, text = self._inline.feed(text, last=last)
            self._thoughts.append(thought)
            self._show("reasoning", thought)
        self._text.append(text)
        if self._holding:
            self._opening = (self._opening + "".join(text.split()))[:40]
            if text_calls.may_open(self._opening):
                return
            self._holding, text = False, "".join(self._text)
        self._show("text", text)

    def think(self, text: str) -> None:
        """Take a piece of the reasoning."""
        self._show("reasoning", text)
        self._thoughts.append(text)
        self.progress += bool(text)

    def unseen(self, text: str) -> str:
        """Count a piece that is not shown, such as one of a call's arguments."""
        self._unseen += len(text)
        self.progress += bool(text)
        return text

    def _show(self, kind: Kind, text: str) -> None:
        """Queue a piece for the watcher, holding back the first half of a surrogate pair."""
        if self._half or not text.isascii():
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            text = mend(text)
        if text:
            self.pieces.append((kind, text))

    def thoughts(self) -> str:
        return mend("".join(self._thoughts))

    def call(self, name: str, text: str, id: str, extra: dict[str, Any]) -> ToolCall:
        """A call as the loop wants it. One that was cut before its arguments must not parse."""
        text = text if text.strip() else "{" if self.cut else "{}"
        return ToolCall(mend(name), mend(text), mend(id), {self.key: extra} if extra else None)

    def message(self, calls: tuple[ToolCall, ...], own: dict[str, Any]) -> Message:
        """The text and reasoning so far, with these calls and the server's `own` fields."""
        text, thoughts = mend("".join(self._text)), self.thoughts()
        # Some templates write the opening tag themselves. JSON cannot hold this, so it is certain.
        typed = self.turn.request.output_schema is not None and not thoughts
        if typed and (end := re.search(r"^</think>\s*", text, re.MULTILINE)):
            thoughts, text = text[: end.start()], text[end.end() :]
        if self._tools and not (calls or self.cut):
            text, calls = text_calls.recover(text, self._tools)
        if self._holding:
            self._show("text", text)
        extra: dict[str, Any] = {self.key: own} if own else {}
        if calls and self._inline.found:  # Such a model wants it back until it has answered.
            extra["inline_thought"] = self.key
        return Message("assistant", text, calls, reasoning=thoughts, extra=extra or None)

    @staticmethod
    def refusal(said: object) -> Failure:
        """The failure for a reply that the provider withheld."""
        fix = "Change the request, or use another model."
        return Failure("refused to answer", fix, said=said, code="refused")
