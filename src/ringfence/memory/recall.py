"""What the `recall` tool shows of the entries that it finds."""

from __future__ import annotations

from ringfence.memory.search import best_place
from ringfence.memory.window import Cutter

HITS = 5


def entry(cutter: Cutter, key: str, text: str, offset: int) -> str:
    return _excerpt(cutter, key, text, min(max(offset, 0), len(text)), _room(cutter))


def matches(cutter: Cutter, hits: list[tuple[str, str]], words: list[str]) -> str:
    excerpts = []
    for key, text in hits:
        share = _room(cutter) // len(hits)
        whole = cutter.fit(text, share) == text
        start = 0 if whole else max(best_place(text, words) - share // 2, 0)
        excerpts.append(_excerpt(cutter, key, text, start, share))
    return "\n\n".join(excerpts) or "Nothing matches. Try other words."


def _room(cutter: Cutter) -> int:
    return max(cutter.hot // 4, 8 * HITS)


def _excerpt(cutter: Cutter, key: str, text: str, start: int, tokens: int) -> str:
    part = cutter.fit(text[start:], tokens)
    end = start + len(part)
    more = f'\n[More: recall(key="{key}", offset={end})]' if end < len(text) else ""
    return f"[{key}{f', from offset {start}' if start else ''}]\n{part}{more}"
