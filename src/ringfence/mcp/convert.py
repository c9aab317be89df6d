"""Between MCP's tools and ours: names, arguments and results."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from mcp import types
from referencing import Registry

from ringfence.agent.calls import as_text
from ringfence.errors import ToolError
from ringfence.models import Image
from ringfence.tools import Tool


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


def check_arguments(tool: Tool, arguments: Mapping[str, Any]) -> None:
    """Hold arguments to the tool's JSON schema."""
    try:
        kind = validator_for(tool.parameters, Draft202012Validator)
        # The empty registry keeps a `$ref` from being fetched.
        error = best_match(kind(tool.parameters, registry=Registry()).iter_errors(arguments))
    except Exception:  # A schema that Python cannot apply leaves the judgement to the tool.
        return
    if error is not None:
        why = f"{'.'.join(map(str, error.path))[:100]}: {error.message[-300:]}".removeprefix(": ")
        raise ToolError(f"Bad arguments for {tool.name}: {why}. Correct the call.")


class RemoteTool(Tool):
    """Checks its arguments where a local tool does: before approval, and before it takes a slot."""

    def _parse(self, arguments: Mapping[str, Any] | str) -> dict[str, Any]:
        parsed = super()._parse(arguments)
        check_arguments(self, parsed)
        return parsed


def result_text(result: types.CallToolResult) -> str:
    """A remote tool's result as the model reads it."""
    parts = [_block_text(block) for block in result.content]
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(as_text(result.structured_content))
    if result.is_error:
        raise ToolError("\n".join(parts) or "The tool failed, and gave no reason.")
    return "\n".join(parts)


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource(resource=resource):
            return f"[binary resource {resource.uri}, not shown]"
        case types.ResourceLink():
            return f"[resource {block.name}: {block.uri}]"
        case _:
            return f"[{block.mime_type} {block.type}, not shown]"


def tool_result(value: object, *, failed: bool = False) -> types.CallToolResult:
    """A served tool's value as its client gets it."""
    if isinstance(value, types.CallToolResult):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Image | types.ContentBlock) for item in items):
        return types.CallToolResult(content=[_block(item) for item in items])
    text, structured = _text(value), None
    if not isinstance(value, str):
        with suppress(ValueError):
            # NaN is not JSON, and would make a strict client drop the whole answer.
            structured = json.loads(text.text, parse_constant=lambda _: None)
    result = types.CallToolResult(content=[text], is_error=failed)
    if isinstance(structured, dict):
        result.structured_content = structured
    return result


def _block(item: object) -> types.ContentBlock:
    if not isinstance(item, Image):
        return item if isinstance(item, types.ContentBlock) else _text(item)
    kind, embedded, data = item.url.removeprefix("data:").partition(";base64,")
    if embedded:
        return types.ImageContent(data=data, mime_type=kind)
    return types.ResourceLink(name="image", uri=item.url)


def _text(value: object) -> types.TextContent:
    # A lone surrogate, as from a file's name, cannot be sent.
    return types.TextContent(text=as_text(value).encode(errors="replace").decode())
