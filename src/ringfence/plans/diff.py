"""Unified diffs whose cost has a bound."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import accumulate

from ringfence.documents.hunks import hunks

MAX_STEPS = 10_000_000


class _Matcher(SequenceMatcher[str]):
    """difflib is quadratic. Past a budget this one calls the rest changed: longer, yet true."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new, self._left = old, new, MAX_STEPS
        places = self.b2j  # type: ignore[attr-defined]
        self._steps = [0, *accumulate(1 + len(places.get(line, ())) for line in old)]

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        ahi, bhi = ahi or 0, bhi or 0
        most, size = min(ahi - alo, bhi - blo), 0
        # Any match will do, and those at the two ends are free.
        while size < most and self._old[alo + size] == self._new[blo + size]:
            size += 1
        if size:
            return Match(alo, blo, size)
        while size < most and self._old[ahi - size - 1] == self._new[bhi - size - 1]:
            size += 1
        cost = self._steps[ahi] - self._steps[alo]
        if size or cost > self._left:
            return Match(ahi - size, bhi - size, size)
        self._left -= cost
        return super().find_longest_match(alo, ahi, blo, bhi)


def unified(id: str, title: str, old: str | None, new: str | None) -> Iterator[str]:
    """The lines of one document's diff. `None` is a document that does not exist."""
    name = f"{id}\t{json.dumps(title, ensure_ascii=False)}"
    yield f"--- {'/dev/null' if old is None else name}\n"
    yield f"+++ {'/dev/null' if new is None else name}\n"
    a, b = (io.StringIO(text, newline="\n").readlines() for text in (old, new))
    yield from hunks(a, b, _Matcher(a, b))
