"""What differs between two texts, in linear time even when they are long and repeat themselves.

difflib's search can take minutes on a table, and misses matches among repeated lines.
"""

import io
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher

from rapidfuzz.distance import Indel, Postfix, Prefix

# The search takes the product of the two lengths in time, so it sees this many items at once.
WINDOW = 20_000


class Matcher(SequenceMatcher[str]):
    """difflib's reports on RapidFuzz's search. Past `WINDOW` an edit may be longer, yet is true."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        self.a, self.b, self.opcodes = old, new, None

    def get_matching_blocks(self) -> list[Match]:
        numbers: dict[str, int] = {}  # RapidFuzz would take texts with one hash for equal.
        old, new = ([numbers.setdefault(x, len(numbers)) for x in s] for s in (self.a, self.b))
        blocks: list[Match] = []
        for x, y, size in _runs(old, new):
            if blocks and x - blocks[-1].a == y - blocks[-1].b == blocks[-1].size:
                x, y, before = blocks.pop()  # They touch.
                size += before
            if size:
                blocks.append(Match(x, y, size))
        return [*blocks, Match(len(old), len(new), 0)]


def _runs(old: list[int], new: list[int]) -> Iterator[Match]:
    x = y = Prefix.similarity(old, new)
    yield Match(0, 0, x)
    tail = Postfix.similarity(old[x:], new[y:])
    old, new = old[: len(old) - tail], new[: len(new) - tail]
    while x < len(old) and y < len(new):
        for run in Indel.editops(old[x : x + WINDOW], new[y : y + WINDOW]).as_matching_blocks():
            yield Match(x + run.a, y + run.b, run.size)
            if 2 * (max(run.a, run.b) + run.size) > WINDOW:  # The rest is bent by the window's end.
                break
        x, y = x + run.a + run.size, y + run.b + run.size
    yield Match(len(old), len(new), tail)


def hunks(old: str, new: str) -> Iterator[str]:
    """The lines of a unified diff that follow its two names, with three lines of context."""
    # `str.splitlines` would also break at form feeds and the like.
    before, after = (io.StringIO(text, newline="\n").readlines() for text in (old, new))
    for hunk in Matcher(before, after).get_grouped_opcodes():
        yield f"@@ -{_span(hunk[0][1], hunk[-1][2])} +{_span(hunk[0][3], hunk[-1][4])} @@\n"
        for kind, i, j, k, m in hunk:
            same = kind == "equal"
            for sign, lines in (
                (" " if same else "-", before[i:j]),
                ("+", [] if same else after[k:m]),
            ):
                for line in lines:
                    end = "" if line.endswith("\n") else "\n\\ No newline at end of file\n"
                    yield sign + line + end


def _span(start: int, stop: int) -> str:
    return f"{start + (stop > start)},{stop - start}"
