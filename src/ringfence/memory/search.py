"""Finding entries by their words. A rare word counts for more than a common one."""

from __future__ import annotations

import re
from collections.abc import Iterable
from heapq import heappush, heappushpop, nlargest
from math import log

from ringfence.memory.shelf import Shelf

MAX_WORDS = 12
MAX_QUERY_CHARS = 1000


def words_of(query: str) -> list[str]:
    return [*dict.fromkeys(re.findall(r"\w+", query[:MAX_QUERY_CHARS].lower()))][:MAX_WORDS]


def search(shelf: Shelf, words: list[str], limit: int) -> list[str]:
    """The keys of the best entries. Stored ones are read only if the upper tiers fall short."""
    whole = [key for key, text in shelf.resident() if all(_matches(words, text))]
    if len(whole) >= limit:
        return whole[:limit]
    with shelf.scanning:
        return _ranked(shelf.cold(), words, limit)


def best_place(text: str, words: list[str]) -> int:
    """Where the rarest of the words first stands."""
    lower = text.lower()
    return lower.find(min((w for w in words if w in lower), key=lower.count, default=""))


def _matches(words: list[str], text: str) -> tuple[bool, ...]:
    return tuple(map(text.lower().__contains__, words))


def _ranked(entries: Iterable[tuple[str, str, float]], words: list[str], limit: int) -> list[str]:
    # Entries with the same words score the same, so only the newest few of each kind are kept.
    newest: dict[tuple[bool, ...], list[tuple[float, str]]] = {}
    counts, total = [0] * len(words), 0
    for key, text, at in entries:
        total += 1
        if any(found := _matches(words, text)):
            counts = [count + hit for count, hit in zip(counts, found, strict=True)]
            kept = newest.setdefault(found, [])
            (heappush if len(kept) < limit else heappushpop)(kept, (at, key))
    scored = (
        (sum(log((total + 1) / n) for n, hit in zip(counts, found, strict=True) if hit), at, key)
        for found, kept in newest.items()
        for at, key in kept
    )
    return [key for *_, key in nlargest(limit, scored)]
