"""The memory store's journals, with the same indexes as the SQL tables."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from math import inf
from typing import Any

from ringfence.store.heads import Key, Row


class Rows:
    """It has no lock: the store's guards it."""

    def __init__(self) -> None:
        self.heads: dict[Key, Row] = {}
        self.numbers = count(1)
        self._entries: dict[Key, list[str]] = {}
        self._index: dict[tuple[str, ...], list[Any]] = {}  # each sorted, with the key last

    def put(self, key: Key, row: Row | None, entries: Sequence[str]) -> None:
        before, after = _places(key, self.heads.get(key)), _places(key, row)
        for name, item in before - after:
            items = self._index[name]
            del items[bisect_left(items, item)]
            if not items:
                del self._index[name]
        for name, item in after - before:
            insort(self._index.setdefault(name, []), item)
        if row:
            self.heads[key] = row
            self._entries.setdefault(key, []).extend(entries)
        elif self.heads.pop(key, None):
            del self._entries[key]

    def entries(self, key: Key, after: int = 0) -> list[str]:
        return self._entries.get(key, [])[after:]

    def by_age(self, owner: str, kind: str, queue: str | None, oldest: bool) -> Iterator[Key]:
        items = self._index.get(("age", owner, kind, queue or ""), [])
        return (key for _, key in (items if oldest else reversed(items)))

    def due(self, kind: str, lane: str, now: float) -> Iterator[Key]:
        items = self._index.get(("due", kind, lane), [])
        return (key for _, key in takewhile(lambda item: item[0] <= now, items))

    def of(self, owner: str) -> list[tuple[Key, Row]]:
        found = [item for item in self.heads.items() if item[0].owner == owner]
        return sorted(found, key=lambda item: (item[0].kind, item[1].number))


def _places(key: Key, row: Row | None) -> set[tuple[tuple[str, ...], tuple[float, Key]]]:
    places: set[tuple[tuple[str, ...], tuple[float, Key]]] = set()
    if row:
        places |= {(("age", *key[:2], queue), (row.number, key)) for queue in ("", row.queue)}
        if row.due < inf:
            places.add((("due", key.kind, row.lane), (row.due, key)))
    return places
