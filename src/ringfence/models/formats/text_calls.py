"""Tool calls that a local model wrote as text, because its server did not parse them."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

from ringfence._messages import ToolCall, ToolSpec

# Recovery runs on the event loop, so a reply past any of these stays text.
MAX_CHARS = 1 << 20
MAX_CALLS = 128
MAX_PARAMETERS = 1024
_MARKS = ("[TOOL_CALLS]", "<|python_tag|>")
_OPENINGS = (
    "<tool_call>",
    *_MARKS,
    *(fence + start for fence in ("", "```", "```json") for start in ('{"name"', '[{"name"')),
)
_BEGUN = frozenset(opening[:end] for opening in _OPENINGS for end in range(len(opening)))


def may_open(start: str) -> bool:
    """Whether a reply that starts so (white space aside) may be a call, and should not be shown."""
    return start.startswith(_OPENINGS) or start in _BEGUN


def recover(text: str, tools: tuple[ToolSpec, ...]) -> tuple[str, tuple[ToolCall, ...]]:
    """Split a reply into its prose and its calls.

    A call counts only if it is the whole reply, or in tags at its end, and if every call names a
    real tool. One that the model quotes stays text.
    """
    if len(text) > MAX_CHARS or text.count("<parameter=") > MAX_PARAMETERS:
        return text, ()
    prose, *tagged = text.split("<tool_call>")
    if tagged:
        if prose.count("`") % 2:
            return text, ()
        bodies = [body.strip().removesuffix("</tool_call>") for body in tagged]
    else:
        body = prose.strip().removeprefix(_MARKS[0]).removeprefix(_MARKS[1]).strip()
        if body.startswith("```"):
            body = body.strip("`").removeprefix("json")
        prose, bodies = "", [body]
    calls: list[ToolCall] = []
    for body in bodies:
        found = _parse(body.strip(), tools)
        calls += found
        if not found or len(calls) > MAX_CALLS:
            return text, ()
    return prose.strip(), tuple(calls)


def _parse(body: str, tools: tuple[ToolSpec, ...]) -> list[ToolCall]:
    if not body.startswith(("{", "[", "<function=")):
        return []
    named = {tool.name: tool for tool in tools}
    try:
        found = _from_xml(body, named) if body[0] == "<" else json.loads(body, strict=False)
        return _calls(found if isinstance(found, list) else [found], named)
    except (ValueError, RecursionError):
        return []


def _calls(items: list[Any], named: dict[str, ToolSpec]) -> list[ToolCall]:
    calls = []
    for item in items[: MAX_CALLS + 1]:
        match item:
            case {"name": str(name), "arguments": dict() | str() as given, **rest} | {
                "name": str(name),
                "parameters": dict() as given,
                **rest,
            } if name in named and rest.keys() <= {"id", "type"}:
                calls.append(ToolCall(name, given if isinstance(given, str) else json.dumps(given)))
            case _:
                return []
    return calls


def _from_xml(body: str, named: dict[str, ToolSpec]) -> dict[str, Any] | None:
    """Qwen's form: `<function=NAME><parameter=KEY>value</parameter></function>`."""
    name, _, inner = body.removeprefix("<function=").partition(">")
    if name not in named or not inner.endswith("</function>"):
        return None
    given: dict[str, Any] = {}
    for part in inner.split("<parameter=")[1:]:
        key, _, value = part.rpartition("</parameter>")[0].partition(">")
        given[key] = value.removeprefix("\n").removesuffix("\n")
        wanted = json.dumps(named[name].parameters.get("properties", {}).get(key))
        # The form has no quotes, so only the schema can tell the text "7" from the number.
        if '"string"' not in wanted or '"array"' in wanted or '"object"' in wanted:
            with suppress(ValueError):
                given[key] = json.loads(value)
    return {"name": name, "arguments": given}
