"""A private layer over the documents, which takes every write of a plan's run."""

from __future__ import annotations

import builtins
from threading import Lock
from typing import NamedTuple

from ringfence.context import RequestVar
from ringfence.documents.shelf import Document, DocumentInfo, Shelf, no_document, no_version, stale
from ringfence.errors import LimitError

MAX_DOCUMENTS = 1000
MAX_CHARS = 128 << 20


class Change(NamedTuple):
    before: Document | None
    after: Document | None


class Draft:
    """It has the methods of a `Shelf`, but changes nothing in the store."""

    def __init__(self, shelf: Shelf) -> None:
        self.store = shelf.store
        self._shelf = shelf
        self._lock = Lock()
        # Replaced, never changed, so readers need no lock.
        self.changes: dict[str, Change] = {}

    def pin(self, owner: str, id: str) -> int:
        """Before the run starts: work from the present version, and return its number."""
        document = self._shelf.load(owner, id)
        self.changes = {id: Change(document, document)}
        return document.version

    def load(
        self, owner: str, id: str, version: int | None = None, have: Document | None = None
    ) -> Document:
        change = self.changes.get(id)
        if change is None:
            return self._shelf.load(owner, id, version, have)
        if change.after is None:
            raise no_document(id)
        if version is None or version == change.after.version:
            return change.after
        if change.before and version <= change.before.version:
            return self._shelf.load(owner, id, version)
        raise no_version(id, version)

    def list(self, owner: str, after: str, limit: int) -> builtins.list[DocumentInfo]:
        changes = self.changes
        stored = self._shelf.list(owner, after, limit)
        if len(stored) == limit:  # The draft may hide some of them, so look further.
            stored = self._shelf.list(owner, after, limit + len(changes))
        found = [info for info in stored if info.id not in changes]
        for _, document in changes.values():
            if document and document.id > after:
                found.append(DocumentInfo(document.id, document.title, (document.version,)))
        return sorted(found, key=lambda info: info.id)[:limit]

    def save(self, owner: str, id: str, content: str | None, version: int, title: str = "") -> str:
        with self._lock:
            before = None
            if version:
                present = self.load(owner, id)
                if present.version != version:
                    raise stale(id, present.version, version)
                title = present.title
                before = self.changes[id].before if id in self.changes else present
            after = None if content is None else Document(id, title, content, version + 1)
            changes = {**self.changes, id: Change(before, after)}
            size = sum(len(side.content) for change in changes.values() for side in change if side)
            if len(changes) > MAX_DOCUMENTS or size > MAX_CHARS:
                raise LimitError(
                    f"A plan can change {MAX_DOCUMENTS:,} documents, with {MAX_CHARS:,} characters "
                    "of old and new text. Split the goal into several plans."
                )
            self.changes = changes
        return title


active_draft: RequestVar[Draft | None] = RequestVar("ringfence.draft", default=None, shared=True)
# A draft cannot follow a fork or a snapshot. This mark does, so that their writes can be refused.
in_plan = RequestVar("ringfence.in_plan", default=False, shared=True, portable=True)
