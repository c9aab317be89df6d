"""What one `TieredMemory` keeps in its process, for all owners together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import TypeAlias
from weakref import WeakValueDictionary

from cachetools import LRUCache

from ringfence.context import RequestContext
from ringfence.memory.shelf import Shelf
from ringfence.memory.window import Bookmark

Name: TypeAlias = tuple[object, ...]  # Its first item is the owner.


class Shelves:
    """Owners' shelves and histories' bookmarks. The least recently used makes room."""

    def __init__(self, max_chars: int, make: Callable[[str], Shelf]) -> None:
        self._make = make
        self._lock = Lock()  # No other lock is taken while it is held.
        self._recent: LRUCache[Name, Shelf | Bookmark] = LRUCache(max_chars, lambda v: v.weight)
        # A shelf that is in use stays findable, so that no owner ever has two.
        self._shelves: WeakValueDictionary[str, Shelf] = WeakValueDictionary()

    @contextmanager
    def of(self, ctx: RequestContext) -> Iterator[Shelf]:
        owner = ctx.require_owner()
        with self._lock:
            if (shelf := self._shelves.get(owner)) is None:
                shelf = self._shelves[owner] = self._make(owner)
        try:
            yield shelf
        finally:
            self.keep((owner,), shelf)  # Only now is its weight known.

    def find(self, name: Name) -> Shelf | Bookmark | None:
        with self._lock:
            return self._recent.get(name)

    def keep(self, name: Name, value: Shelf | Bookmark) -> None:
        with self._lock:
            try:
                self._recent[name] = value
            except ValueError:  # It alone is over max_chars.
                self._recent.pop(name, None)

    def forget(self, owner: str | None = None) -> None:
        """Drop all that is kept for one owner or, with none, for everyone."""
        with self._lock:
            shelves = [shelf for who, shelf in self._shelves.items() if owner in (None, who)]
            for name in [name for name in self._recent if owner in (None, name[0])]:
                del self._recent[name]
        for shelf in shelves:
            shelf.flush()
