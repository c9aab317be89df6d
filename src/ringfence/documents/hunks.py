"""The body of a unified diff."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher


def hunks(old: Sequence[str], new: Sequence[str], matcher: SequenceMatcher[str]) -> Iterator[str]:
    """The changes that `matcher` finds between these lines, with three lines of context."""
    for hunk in matcher.get_grouped_opcodes():
        yield f"@@ -{_span(hunk[0][1], hunk[-1][2])} +{_span(hunk[0][3], hunk[-1][4])} @@\n"
        for kind, i, j, k, m in hunk:
            sides = [(" ", old[i:j])] if kind == "equal" else [("-", old[i:j]), ("+", new[k:m])]
            for sign, lines in sides:
                for line in lines:
                    end = "" if line.endswith("\n") else "\n\\ No newline at end of file\n"
                    yield sign + line + end


def _span(start: int, stop: int) -> str:
    return f"{start + (stop > start)},{stop - start}"
