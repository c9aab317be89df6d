"""A server's tools as ours: their names, their options and what they say of themselves."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial
from hashlib import sha256
from types import MappingProxyType
from typing import Any

from mcp import types

from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.mcp.schemas import check_arguments
from ringfence.tools import Tool
from ringfence.tools.inner import with_check

CALL_SECONDS = 300.0
MAX_INSTRUCTIONS = 10_000
_OPTIONS = ("max_calls", "per", "min_interval", "timeout", "serial", "needs_approval", "idempotent")


class RemoteTool(Tool):
    """A tool of an MCP server.

    Attributes:
        annotations: The server's hints, such as `readOnlyHint`, with the protocol's defaults.
        instructions: What the server tells the model. It goes wherever one of its tools goes.
    """

    annotations: Mapping[str, Any]
    instructions: str


def tool_name(server: str, name: str) -> str:
    """`mcp__server__tool`, with a digest added if that is ambiguous or a provider would refuse it.

    It depends on no other tool, so a name never moves from one tool to another.
    """
    plain = f"mcp__{server}__{name}"
    ambiguous = "__" in f"{server}_" or re.search(r"-[0-9a-f]{10}$", plain)
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", plain) and not ambiguous:
        return plain
    digest = sha256(ascii((server, name)).encode()).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', f'mcp__{server[:20]}__{name}')[:53]}-{digest}"


def matches(pattern: str, server: str, name: str) -> bool:
    # Both forms, so that a tool whose name had to be changed does not slip past its limits.
    forms = (f"mcp__{server}__{name}", tool_name(server, name))
    return any(fnmatchcase(form, pattern) for form in forms)


class Limits:
    """Options of `@tool`, by pattern. A value may be a function of the tool's annotations."""

    def __init__(self, limits: Mapping[str, Mapping[str, Any]] | None) -> None:
        if not isinstance(limits, Mapping | None):
            raise UsageError('limits maps patterns to options: {"mcp__*": {"max_calls": 1}}.')
        self.patterns: dict[str, Mapping[str, Any]] = {}
        for pattern, options in (limits or {}).items():
            if not (isinstance(options, Mapping) and all(key in _OPTIONS for key in options)):
                known = ", ".join(_OPTIONS)
                raise UsageError(f"limits[{pattern!r}] must be a dict of these: {known}.")
            # A bad value fails now, not when a server connects.
            Tool(matches, parameters={}, **_resolved(options, _hints(None)))
            self.patterns[pattern] = dict(options)

    def tool(
        self,
        server: str,
        remote: types.Tool,
        call: Callable[[RequestContext, dict[str, Any]], Awaitable[Any]],
        instructions: str = "",
    ) -> Tool:
        name, hints = tool_name(server, remote.name), _hints(remote.annotations)
        options: dict[str, Any] = {"timeout": CALL_SECONDS}
        for pattern, limits in self.patterns.items():
            if matches(pattern, server, remote.name):
                options.update(_resolved(limits, hints))
        given = {key: value for key, value in remote.input_schema.items() if value is not None}
        # Some providers refuse an object that has no `properties`.
        schema = {"type": "object", "properties": {}, **given}
        description = remote.description or remote.title or hints.get("title")
        tool = RemoteTool(call, name=name, description=description, parameters=schema, **options)
        if text := instructions.strip():
            cut = " [cut]" if len(text) > MAX_INSTRUCTIONS else ""
            text = f"The MCP server {server} says of its tools:\n{text[:MAX_INSTRUCTIONS]}{cut}"
        vars(tool).update(annotations=hints, instructions=text)
        return with_check(tool, partial(check_arguments, name, schema))


def _hints(annotations: types.ToolAnnotations | None) -> Mapping[str, Any]:
    given = annotations.model_dump(by_alias=True, exclude_none=True) if annotations else {}
    hints = {"destructiveHint": True, "idempotentHint": False, "openWorldHint": True, **given}
    if hints.setdefault("readOnlyHint", False):  # The two mean nothing for a tool that only reads.
        hints |= {"destructiveHint": False, "idempotentHint": True}
    return MappingProxyType(hints)


def _resolved(options: Mapping[str, Any], hints: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value(hints) if callable(value) else value for key, value in options.items()}
