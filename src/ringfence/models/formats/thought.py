"""Reasoning that a model writes at the start of its answer, between `<think>` tags."""

from __future__ import annotations

OPEN, CLOSE = "<think>", "</think>"
_MOST_BLANKS = 64


class InlineThought:
    """Splits pieces of text, which may be cut anywhere, into thought and answer."""

    __slots__ = ("_held", "found", "inside", "over")

    def __init__(self) -> None:
        self._held = ""
        self.found = self.inside = self.over = False

    def feed(self, piece: str, *, last: bool = False) -> tuple[str, str]:
        """The thought and the answer that are certain so far. Once `over`, all is answer."""
        text, self._held, thought = self._held + piece, "", ""
        if not self.found:
            start = text.lstrip()
            if start.startswith(OPEN):
                self.found = self.inside = True
                text = start.removeprefix(OPEN)
            elif OPEN.startswith(start) and len(text) < _MOST_BLANKS and not last:
                self._held = text
                return "", ""
        if self.inside:
            thought, closed, text = text.partition(CLOSE)
            self.inside = not closed
            tag = thought.rfind("<", -len(CLOSE))
            if self.inside and tag >= 0 and CLOSE.startswith(thought[tag:]) and not last:
                thought, self._held = thought[:tag], thought[tag:]
        if self.found:
            text = text.lstrip()
        self.over = bool(text)
        return thought, text
