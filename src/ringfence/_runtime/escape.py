"""Other people's text, made safe to show on a terminal."""

import re

# C0 and C1 controls other than tab and newline, line and paragraph separators, the marks that
# reorder text, and lone surrogates, which no encoding can write.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Spell out, as Python would, each character that a terminal would obey instead of show."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)
