"""What a model's name says of it. A newer version is taken to be like the newest that is known."""

from __future__ import annotations

import re
from typing import NamedTuple

_GPT = re.compile(r"(?:gpt-(?!oss)(?:(\d)(?:\.(\d+))?)?|(o\d)(?:-|$)|codex-|computer-use)")
_RESPONSES_ONLY = re.compile(
    r"-pro\b|codex|deep-research|computer-use|cyber|daybreak|rosalind|-law\b|-healthcare\b"
)
_CLAUDE = re.compile(r"claude-(?:([a-z]+)-(?:(\d)(?:[-.](\d))?(?!\d)|preview)|3)")


class Gpt(NamedTuple):
    """One of OpenAI's models.

    Attributes:
        efforts: The levels of reasoning that it takes, least first.
        thinks: Whether it reasons when nothing is said.
    """

    version: tuple[int, int]
    efforts: tuple[str, ...]
    thinks: bool
    responses_only: bool

    def effort(self, level: str | None) -> str | None:
        """The nearest level that it takes."""
        if level is None or not self.efforts:
            return None
        return level if level in self.efforts else self.efforts[0]

    def reasons(self, effort: object) -> bool:
        return self.thinks if effort is None else effort != "none"

    def needs_responses(self, *, tools: bool, effort: object) -> bool:
        """From 5.4 on, Chat Completions takes tools or reasoning, but not both."""
        both = tools and self.reasons(effort) and self.version >= (5, 4) and self.version != (5, 5)
        return self.responses_only or both


def gpt(name: str) -> Gpt | None:
    if not (found := _GPT.match(name)):
        return None
    version = (int(found[1] or 5), int(found[2] or 0))
    # On Azure a name is the user's own choice, such as `gpt-prod` or `gpt-4o-healthcare`.
    only = version >= (5, 0) and bool(_RESPONSES_ONLY.search(name))
    if found[0] == "gpt-" and not only:
        return None
    usual = ("low", "medium", "high")
    always = "astra" in name or ("-sol" in name and version > (6, 0))
    always = always or ("codex" in name and version < (5, 2))
    efforts: tuple[str, ...]
    if version < (5, 0) or "-chat" in name or "-search-" in name or "audio" in name:
        efforts = ()
    elif "-pro" in name and found[1]:
        efforts = usual[2:] if version == (5, 0) else usual[1:]
    elif always or not found[1]:
        efforts = usual
    else:
        efforts = ("minimal" if version == (5, 0) else "none", *usual)
    thinks = bool(efforts) and ("none" not in efforts or version >= (5, 5))
    return Gpt(version, efforts, thinks, only)


class Claude(NamedTuple):
    """One of Anthropic's models. The defaults are for any other model on the Messages API.

    Attributes:
        adaptive: It takes an effort, where older ones take a budget of tokens.
        off: The type of `thinking` that turns it off, if any does.
        sampling: It takes a temperature.
        forcing: It takes a forced `tool_choice`.
        schema: It can be held to a schema.
    """

    adaptive: bool = False
    off: str | None = "disabled"
    sampling: bool = True
    forcing: bool = True
    schema: bool = False


def claude(name: str) -> Claude | None:
    if not (found := _CLAUDE.search(name)):
        return None
    family = found[1]
    version = (int(found[2] or (5 if family else 3)), int(found[3] or 0))
    top = family in ("fable", "mythos")
    newest = version >= (5, 5) and family != "haiku"
    off = "between_tools" if family == "sonnet" else None
    return Claude(
        adaptive=version >= (4, 6),
        off=off if top or newest else "disabled",
        sampling=version < (4, 7),
        forcing=not (newest or (top and version >= (5, 1))),
        schema=version >= (4, 1) and "preview" not in name,
    )
