"""Moving a docstring's notes on parameters into the schema. All the rest stays as written."""

from __future__ import annotations

import re
from collections.abc import Container
from textwrap import dedent

_HEADING = re.compile(
    r"(?:(?:keyword|other) )?(?:args|arguments|params|parameters|attributes):?", re.IGNORECASE
)
_UNDERLINE = re.compile(r"-{3,}")
_GOOGLE = re.compile(
    r"(?:[-*] )?[`*]*(?P<name>\w+)[`*]* ?(?:\((?P<type>.*?)\) ?)?(?::|-+ )(?P<text>.*)"
)
_NUMPY = re.compile(r"(?P<name>\w+(?:, ?\w+)*)(?: ?:(?P<type>.*))?(?P<text>)")
_FIELD = re.compile(
    r"[:@](?:(?P<only_type>type)|param|parameter|arg|argument|key|keyword) "
    r"(?:(?P<type>[^:]*) )?(?P<name>\w+) ?:(?P<text>.*)"
)


def split(docstring: str, names: Container[str]) -> tuple[str, dict[str, str]]:
    """The description, and the note on each of these parameters.

    A docstring parser gives back only the sections that it knows, so this one takes out what it
    recognises, in Google, NumPy or Sphinx style, and leaves every other line.
    """
    lines = docstring.splitlines()
    kept: list[str] = []
    notes: dict[str, str] = {}
    heading: list[str] = []  # Held back until something stays under it.
    style, margin, at = _FIELD, 0, 0
    while at < len(lines):
        line, text = lines[at], lines[at].strip()
        underlined = at + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[at + 1].strip()))
        entry = _FIELD.fullmatch(text) or style.fullmatch(text)
        named = re.split(", ?", entry["name"]) if entry else []
        if entry and not underlined and all(name in names for name in named):
            end = _block_end(lines, at)
            for name in named:
                notes[name] = f"{notes.get(name, '')} {_note(entry, lines[at + 1 : end])}".strip()
            at = end
        elif _HEADING.fullmatch(text) and (underlined or text.endswith(":")):
            style, margin = _NUMPY if underlined else _GOOGLE, _indent(line)
            heading = lines[at : at + 1 + underlined]
            at += len(heading)
        elif not text:
            kept += [""] if kept and kept[-1] else []
            at += 1
        else:
            if _indent(line) <= margin and (underlined or style is not _NUMPY):
                style, heading = _FIELD, []  # The section has ended.
            end = at + 1 if style is _FIELD else _block_end(lines, at)
            kept += [*heading, *lines[at:end]] if entry else lines[at:end]
            heading, at = [] if entry else heading, end
    return "\n".join(kept).strip(), notes


def _note(entry: re.Match[str], below: list[str]) -> str:
    text = f"{entry['text'].strip()}\n{dedent(chr(10).join(below))}".strip()
    kind = (entry["type"] or "").strip()
    if entry.groupdict().get("only_type"):
        text, kind = "", text
    # A plain type repeats the schema. Choices, bounds and defaults may be written nowhere else.
    return f"{text} ({kind})".strip() if re.search(r"""[{'"\d]|default""", kind) else text


def _block_end(lines: list[str], start: int) -> int:
    """Where the lines that are indented under this one end."""
    end, depth = start + 1, _indent(lines[start])
    for at in range(end, len(lines)):
        if lines[at].strip():
            if _indent(lines[at]) <= depth:
                break
            end = at + 1
    return end


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
