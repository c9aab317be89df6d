"""What one run knows of one set of documents, so that it overwrites nothing unseen."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, replace

from ringfence.context import RequestContext
from ringfence.documents.shelf import Document
from ringfence.errors import ToolError
from ringfence.models import Message, ToolCall

MAX_SEEN = 1000


@dataclass(frozen=True, slots=True)
class _Seen:
    """The two ways to know a version. Each is some texts, and `None` stands for one not yet had."""

    version: int
    pages: tuple[str | None, ...] = (None,)
    written: frozenset[str | None] = frozenset([None])  # Its writes' results, and what they edited.


class View:
    def __init__(self) -> None:
        self.seen: dict[str, _Seen] = {}
        self.shown: tuple[str, Message] | None = None
        self.turns: tuple[object, asyncio.Lock] | None = None
        self.opened = ("", "")  # The id of the latest switch, and the result that told of it.
        # Of this turn. In a user's own loop there are no turns, and `sent` stays `None`.
        self.sent: tuple[Message, ...] | None = None  # What the model had before it.
        self.meant: dict[str, list[int]] = {}  # Tool: how many switches precede each call to it.
        self.switches = 0  # How many of them have worked.

    def expect(self, calls: tuple[ToolCall, ...]) -> None:
        """Start a turn. Only the reply shows a switch that is refused before its tool starts."""
        self.meant, self.switches = {}, 0
        before = 0
        for call in calls:
            self.meant.setdefault(call.name, []).append(before)
            before += call.name in ("open_document", "create_document")

    def target(self, ctx: RequestContext, tool: str) -> str:
        """The active document, if it is the one that the model meant for this call."""
        if (meant := self.meant.get(tool)) and meant.pop(0) != self.switches:
            raise ToolError(
                "Not done: a switch of document in this turn failed or came late, so this call "
                "might have reached the wrong one. Open the document, then call again."
            )
        if (active := ctx.document) is None:
            raise ToolError("No document is active. Call open_document or create_document first.")
        return active

    def switch(self, ctx: RequestContext, id: str, result: str) -> str:
        ctx.document, self.opened = id, (id, result)
        self.switches += 1
        return result

    def read(self, document: Document, page: int, pages: int, text: str) -> str:
        """Note the text of a page, and return it."""
        seen = self._at(document.id, document.version)
        texts = [*seen.pages, *[None] * (pages - len(seen.pages))]
        texts[page - 1] = "" if self.sent is None else text
        self._note(document.id, replace(seen, pages=tuple(texts)))
        return text

    def wrote(self, document: Document, result: str, *, whole: bool) -> str:
        """Note the result of a write, and return it. It leaves the prompt only with its call."""
        written: frozenset[str | None] = frozenset()
        if not whole:
            before = self._at(document.id, document.version - 1)
            written = before.written if None in before.pages else frozenset(before.pages)
        if self.sent is not None:
            self.sent += (Message("tool", result),)
            written |= {result}
        self._note(document.id, _Seen(document.version, written=written))
        return result

    def knows(self, document: Document) -> bool:
        """Whether the model had all of this version before it, whatever was cut or trimmed."""
        seen = self._at(document.id, document.version)
        return all(map(self._in_sight, seen.pages)) or all(map(self._in_sight, seen.written))

    def _in_sight(self, text: str | None) -> bool:
        return text is not None and (self.sent is None or any(text in m.content for m in self.sent))

    def _at(self, id: str, version: int) -> _Seen:
        seen = self.seen.get(id)
        return seen if seen and seen.version == version else _Seen(version)

    def _note(self, id: str, seen: _Seen) -> None:
        # Replaced, never changed: if two threads race, the worst is a page to read again.
        kept = self.seen if len(self.seen) < MAX_SEEN else dict([*self.seen.items()][1:])
        self.seen = {**kept, id: seen}
