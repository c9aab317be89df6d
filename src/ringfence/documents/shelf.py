"""How documents lie in a store: a small head, and one record for each version that is kept.

Listing reads only heads, and an update writes its text once.
"""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from os import urandom
from time import time_ns
from typing import Any

from ringfence.errors import ConflictError, NotFoundError, StoreError
from ringfence.store import Record, Store, Write

FORMAT = 1
HEAD, TEXT = "document", "document-text"


@dataclass(frozen=True, slots=True)
class Document:
    """One version of a document.

    Attributes:
        id: What `ctx.document` holds while this document is active.
        title: Its name. It need not be unique.
        content: The text.
        version: 1 when it is new. Each change adds 1.
    """

    id: str
    title: str
    content: str
    version: int


@dataclass(frozen=True, slots=True)
class DocumentInfo:
    """A document in a list, without its text.

    Attributes:
        id: The document's id.
        title: Its name.
        versions: Those that can still be read, oldest first. The last is the present one.
    """

    id: str
    title: str
    versions: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Shelf:
    """The documents of one store."""

    store: Store
    max_versions: int
    max_history_bytes: int

    def load(
        self, owner: str, id: str, version: int | None = None, have: Document | None = None
    ) -> Document:
        """`have` is what the caller read before. If it is the one wanted, no text is read."""
        head = self._head(owner, id)
        if have and version is None and (have.id, have.version) == (id, head.version):
            return have
        while True:
            wanted = head.version if version is None else version
            if text := self.store.get(owner, TEXT, f"{id}/{wanted}"):
                return Document(id, head.data["title"], text.data["content"], wanted)
            if version is not None:
                raise no_version(id, version)
            # A writer dropped this version between the two reads.
            head = self._head(owner, id)
            if head.version == wanted:
                raise StoreError(f"The text of {id} is missing. Restore the database.")

    def list(self, owner: str, after: str, limit: int) -> builtins.list[DocumentInfo]:
        return [
            DocumentInfo(head.id, readable(head)["title"], tuple(_kept(head)))
            for head in self.store.list(owner, HEAD, after=after, limit=limit)
        ]

    def save(self, owner: str, id: str, content: str | None, version: int, title: str = "") -> str:
        """Replace `version`, which is 0 for a new document, and return the title. None deletes."""
        title, writes = self.writes(owner, id, content, version, title)
        self.store.write(owner, *writes)
        return title

    def writes(
        self, owner: str, id: str, content: str | None, version: int, title: str
    ) -> tuple[str, builtins.list[Write]]:
        """What `save` writes, for a caller who has more to put in the same transaction."""
        sizes: list[int] = []
        before = range(0)
        if version:
            head = self._head(owner, id)
            if head.version != version:
                raise stale(id, head.version, version)
            title, sizes, before = head.data["title"], head.data["sizes"], _kept(head)
        if content is None:
            writes, dropped = [Write(HEAD, id, None, version)], before
        else:
            while len(sizes) > self.max_versions or sum(sizes) > self.max_history_bytes:
                del sizes[0]
            dropped = before[: len(before) - len(sizes)]
            sizes.append(len(content if content.isascii() else content.encode(errors="replace")))
            writes = [
                Write(HEAD, id, {"format": FORMAT, "title": title, "sizes": sizes}, version),
                Write(TEXT, f"{id}/{version + 1}", {"content": content}),
            ]
        return title, writes + [Write(TEXT, f"{id}/{old}", None) for old in dropped]

    def _head(self, owner: str, id: str) -> Record:
        head = self.store.get(owner, HEAD, id)
        if head is None:
            raise no_document(id)
        readable(head)
        return head


def _kept(head: Record) -> range:
    return range(head.version + 1 - len(head.data["sizes"]), head.version + 1)


def readable(record: Record) -> dict[str, Any]:
    """A record's data, if this release knows its format."""
    if record.data.get("format") != FORMAT:
        raise StoreError(f"{record.id} is in a format that is not known here. Upgrade ringfence.")
    return record.data


def new_id(prefix: str) -> str:
    """Short enough for a small model to copy. Ids sort by age, so lists do too."""
    return f"{prefix}-{time_ns() // 1000:013x}{urandom(3).hex()}"


def no_document(id: str) -> NotFoundError:
    return NotFoundError(f"There is no document {id!r:.80}. List the documents to find its id.")


def no_version(id: str, version: int) -> NotFoundError:
    return NotFoundError(f"{id} has no version {version!r:.40}. A list shows which are kept.")


def stale(id: str, present: int, expected: int) -> ConflictError:
    return ConflictError(
        f"{id} is at version {present}, not {expected}, so nothing was changed. Read it again."
    )
