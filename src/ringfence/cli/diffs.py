"""What differs between two texts, quickly even when they are long and repeat themselves."""

import re
from collections.abc import Sequence
from difflib import Match, SequenceMatcher

_MAX_DISTANCE = 1000


class Matcher(SequenceMatcher[str]):
    """Finds a shortest edit by Myers's method, where difflib's own search can take minutes.

    The time grows with the square of the edit's size, so a very large edit is left to difflib.
    """

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        self.a, self.b, self.opcodes = old, new, None

    def get_matching_blocks(self) -> list[Match]:
        old, new = self.a, self.b
        # For each diagonal (x - y): how far a path gets, and its equal runs as a linked list.
        reach: dict[int, tuple[int, _Runs]] = {1: (0, None)}
        for distance in range(_MAX_DISTANCE):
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
                    blocks = [Match(len(old), len(new), 0)]
                    while runs:
                        blocks.append(runs[0])
                        runs = runs[1]
                    return blocks[::-1]
                reach[k] = (x, runs)
        return SequenceMatcher(None, old, new).get_matching_blocks()


_Runs = tuple[Match, "_Runs"] | None


def lines(text: str) -> list[str]:
    """Lines with their ends. `str.splitlines` would also break at form feeds and the like."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def words(text: str) -> list[str]:
    """Words, line ends and single other characters, which join up to the text again."""
    return re.findall(r"\r\n|\w+|.", text, re.DOTALL)


def unified(name: str, old: str, new: str) -> str:
    """The change as a unified diff, with three lines of context."""
    before, after = lines(old), lines(new)
    out = []
    for group in Matcher(before, after).get_grouped_opcodes():
        first, last = group[0], group[-1]
        out.append(f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@\n")
        for tag, i, j, k, m in group:
            if tag == "equal":
                out += [f" {line}" for line in before[i:j]]
            else:
                out += [f"-{line}" for line in before[i:j]] + [f"+{line}" for line in after[k:m]]
    unended = "\n\\ No newline at end of file\n"
    body = "".join(line if line.endswith("\n") else line + unended for line in out)
    name = name.replace("\n", "\\n")
    return body and f"--- {name}\n+++ {name}\n{body}"


def _span(start: int, stop: int) -> str:
    return f"{start + (stop > start)},{stop - start}"
