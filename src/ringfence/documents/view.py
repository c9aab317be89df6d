"""What one run knows of its documents, so that it overwrites nothing unseen.

The notes are JSON, in a portable variable, so a durable run has them after a restart. They hold
digests, and no text. Each turn checks them against the messages that the model was really sent.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

from ringfence.context import RequestContext, RequestVar
from ringfence.documents.shelf import Document
from ringfence.errors import ToolError
from ringfence.models import Message, ToolCall

FORMAT = 1
MAX_SEEN = 1000
_PAGE = re.compile(r'<(document(?:-[0-9a-f]{20})?) id="')
_WRITE = re.compile(r"(?:Edited|Updated|Created) [\w-]+\. It is now [\w ]+\.")


def _blank() -> dict[str, Any]:
    # Each value is replaced, never changed, since another thread may be taking a snapshot.
    return {
        "format": FORMAT,
        # By id, a version and the two ways to know it: each of its "pages", or all that was
        # "written". Both are digests, and `None` stands for what the model has not had.
        "seen": {},
        "shown": None,  # The id and version whose first page precedes the prompt.
        "opened": None,  # The id of the latest switch, and a digest of the result that told of it.
        # Of this turn. In a user's own loop there are no turns, and "known" stays `None`.
        "known": None,  # By id, the version that was wholly in the model's sight.
        "meant": {},  # By tool, how many switches precede each call to it.
        "switches": 0,  # How many of them have worked.
    }


_notes = RequestVar("ringfence.documents", factory=_blank, portable=True)


class View:
    def __init__(self, ctx: RequestContext) -> None:
        self.notes = _notes.get(ctx=ctx)
        if self.notes.get("format") != FORMAT:  # From a newer release: the model must read again.
            self.notes.update(_blank())
        self.shown: Message | None = None
        self.turns: tuple[object, asyncio.Lock] | None = None

    def expect(self, calls: tuple[ToolCall, ...], sent: Iterable[Message]) -> None:
        """Start a turn. Only the reply shows a switch that is refused before its tool starts."""
        meant: dict[str, list[int]] = {}
        before = 0
        for call in calls:
            if call.name in ("edit_document", "read_document", "update_document"):
                meant.setdefault(call.name, []).append(before)
            before += call.name in ("open_document", "create_document")
        known = {}
        if "update_document" in meant:
            sight = {mark for message in sent for mark in _marks(message.content)}
            for id, seen in self.notes["seen"].items():
                if sight.issuperset(seen["pages"]) or sight.issuperset(seen["written"]):
                    known[id] = seen["version"]
        self.notes.update(known=known, meant=meant, switches=0)

    def target(self, ctx: RequestContext, tool: str) -> str:
        """The active document, if it is the one that the model meant for this call."""
        notes = self.notes
        if meant := notes["meant"].get(tool):
            notes["meant"] = {**notes["meant"], tool: meant[1:]}
            if meant[0] != notes["switches"]:
                raise ToolError(
                    "Not done: a switch of document in this turn failed or came late, so this call "
                    "might have reached the wrong one. Open the document, then call again."
                )
        if (active := ctx.document) is None:
            raise ToolError("No document is active. Call open_document or create_document first.")
        return active

    def switch(self, ctx: RequestContext, id: str, result: str) -> str:
        ctx.document = id
        self.notes.update(opened=[id, digest(result)], switches=self.notes["switches"] + 1)
        return result

    def told_of(self, id: str, history: tuple[Message, ...]) -> bool:
        """Whether the history still holds the result of the switch to this document."""
        opened, mark = self.notes["opened"] or ("", "")
        results = (m.content for m in reversed(history) if id in m.content[:200])
        return opened == id and mark in map(digest, results)

    def read(self, document: Document, page: int, pages: int, text: str) -> str:
        """Note the text of a page, and return it."""
        seen = self._at(document.id, document.version)
        marks = [*seen["pages"], *[None] * (pages - len(seen["pages"]))]
        marks[page - 1] = next(_marks(text))
        self._note(document.id, {**seen, "pages": marks})
        return text

    def wrote(self, document: Document, result: str, *, whole: bool) -> str:
        """Note the result of a write, and return it. It leaves the prompt only with its call."""
        id, version, known = document.id, document.version, self.notes["known"]
        written = []
        if not whole:
            before = self._at(id, version - 1)
            written = before["written"] if None in before["pages"] else before["pages"]
        if known is not None and (whole or known.get(id) == version - 1):
            self.notes["known"] = {**known, id: version}
        marks = [None] if None in written else [*written, digest(result)]
        self._note(id, {"version": version, "pages": [None], "written": marks})
        return result

    def knows(self, document: Document) -> bool:
        """Whether the model had all of this version before it, whatever was cut or trimmed."""
        if (known := self.notes["known"]) is not None:
            return bool(known.get(document.id) == document.version)
        seen = self._at(document.id, document.version)
        return None not in seen["pages"] or None not in seen["written"]

    def _at(self, id: str, version: int) -> dict[str, Any]:
        seen: dict[str, Any] = self.notes["seen"].get(id, {})
        blank = {"version": version, "pages": [None], "written": [None]}
        return seen if seen.get("version") == version else blank

    def _note(self, id: str, seen: dict[str, Any]) -> None:
        # If two threads race, the worst is a page to read again.
        kept = [*self.notes["seen"].items()]
        self.notes["seen"] = dict([*kept[len(kept) >= MAX_SEEN :], (id, seen)])


def digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()


def _marks(text: str) -> Iterator[str]:
    """A digest of each whole page in a message, and then of each write's result after them."""
    at = 0
    while found := _PAGE.search(text, at):
        if (at := text.find(f"</{found[1]}>", found.end())) < 0:
            return
        yield digest(text[found.start() : at])
    yield from map(digest, _WRITE.findall(text, at))
