"""What differs between two texts, at a bounded cost even when they are long and repeat themselves.

difflib's search can take minutes on a table, and misses matches among repeated lines.
"""

import io
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import Match, SequenceMatcher
from itertools import pairwise, takewhile

MAX_STEPS = 2_000_000
_Runs = tuple[Match, "_Runs"] | None  # A linked list, last first.


class Matcher(SequenceMatcher[str]):
    """difflib's reports on another search. Past `MAX_STEPS` an edit is longer, yet still true."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        self.a, self.b, self.opcodes = old, new, None

    def get_matching_blocks(self) -> list[Match]:
        old, new = self.a, self.b
        blocks: list[Match] = []
        for x, y, size in _shortest(old, new, MAX_STEPS // 4) or _in_parts(old, new):
            if blocks and x - blocks[-1].a == y - blocks[-1].b == blocks[-1].size:
                x, y, before = blocks.pop()  # They touch.
                size += before
            if size:
                blocks.append(Match(x, y, size))
        return [*blocks, Match(len(old), len(new), 0)]


def _shortest(old: Sequence[str], new: Sequence[str], steps: int) -> list[Match]:
    """Myers's method, whose time is the square of the edit's size. Out of steps, it finds none."""
    if not (old and new):
        return [Match(0, 0, 0)]
    steps += len(old) + len(new) + 1
    # For each diagonal (x - y): how far a path gets, and its equal runs.
    reach: dict[int, tuple[int, _Runs]] = {1: (0, (Match(0, 0, 0), None))}
    distance = 0
    while True:
        for k in range(-distance, distance + 1, 2):
            if k == -distance or (k != distance and reach[k - 1][0] < reach[k + 1][0]):
                start, runs = reach[k + 1]
            else:
                start, runs = reach[k - 1][0] + 1, reach[k - 1][1]
            x, end = start, min(len(old), len(new) + k)
            while x < end and old[x] == new[x - k]:
                x += 1
            if x > start:
                runs = (Match(start, start - k, x - start), runs)
            if x >= len(old) and x - k >= len(new):
                return _listed(runs)
            reach[k] = (x, runs)
            steps -= 1 + x - start
            if steps <= 0:
                return []
        distance += 1


def _in_parts(old: Sequence[str], new: Sequence[str]) -> Iterator[Match]:
    """Cut both at the longest series of items that each has once, as a patience diff does."""
    ours, theirs = Counter(old), Counter(new)
    places = {item: y for y, item in enumerate(new) if ours[item] == theirs[item] == 1}
    # For each length: the series that ends earliest in `new`, and where.
    series: list[_Runs] = [(Match(0, 0, 0), None)]
    ends: list[int] = []
    for x, item in enumerate(old):
        if (y := places.get(item)) is not None:
            at = bisect(ends, y)
            ends[at : at + 1], series[at + 1 : at + 2] = [y], [(Match(x, y, 1), series[at])]
    for (x, y, _), (i, k, _) in pairwise([*_listed(series[-1]), Match(len(old), len(new), 0)]):
        parts = old[x:i], new[y:k]
        share = MAX_STEPS * (i - x + k - y) // (len(old) + len(new))
        for run in _shortest(*parts, share) or _margins(*parts):
            yield Match(x + run.a, y + run.b, run.size)


def _margins(old: Sequence[str], new: Sequence[str]) -> list[Match]:
    """The common start and end."""
    head = sum(takewhile(bool, map(str.__eq__, old, new)))
    tail = sum(takewhile(bool, map(str.__eq__, reversed(old[head:]), reversed(new[head:]))))
    return [Match(0, 0, head), Match(len(old) - tail, len(new) - tail, tail)]


def _listed(runs: _Runs) -> list[Match]:
    found = []
    while runs:
        run, runs = runs
        found.append(run)
    return found[::-1]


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
