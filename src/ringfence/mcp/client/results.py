"""A remote result as the model gets it: everything that it holds, and each thing once."""

from __future__ import annotations

import json
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import unquote

from mcp import types

from ringfence._messages import File, Image
from ringfence.errors import ToolError

Part: TypeAlias = str | Image | File
Resource: TypeAlias = types.TextResourceContents | types.BlobResourceContents


def result_value(result: types.CallToolResult, reader: str = "") -> str | list[Part]:
    """Text, or a list if there are pictures or files. `reader` is the tool that follows links."""
    parts = [_part(block, reader) for block in result.content]
    if (structured := result.structured_content) is not None:
        shown = [_payload(block) for block in result.content]
        if not _repeats(structured, shown):
            rest = _without(structured, {text for text in shown if len(text) > 200})
            parts.append(json.dumps(rest, ensure_ascii=False, separators=(",", ":")))
    if result.is_error:
        words = (part if isinstance(part, str) else "[an attachment, not shown]" for part in parts)
        raise ToolError("\n".join(words) or "The tool failed, and gave no reason.")
    return joined(parts)


def mend(result: dict[str, Any]) -> None:
    """The SDK refuses a whole result for one odd block, or for data that comes without any."""
    if result.get("content") is None and "structuredContent" in result:
        result["content"] = []
    blocks = result.get("content")
    for at, block in enumerate(blocks if isinstance(blocks, list) else ()):
        try:
            types.CallToolResult.model_validate({"content": [block]}, by_name=False)
        except ValueError:
            result["content"][at] = {"type": "text", "text": "[unknown content, not shown]"}


def joined(parts: list[Part]) -> str | list[Part]:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def resource_part(resource: Resource) -> Part:
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    name = unquote(resource.uri.rstrip("/").rpartition("/")[2])[:100]
    note = f"[binary resource {resource.uri}, not shown]"
    return _binary(resource.blob, name) or note


def _part(block: types.ContentBlock, reader: str) -> Part:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=resource):
            return resource_part(resource)
        case types.ResourceLink():
            about = (block.title, block.description, block.mime_type)
            words = [*filter(None, about), *([f"read it with {reader}"] if reader else [])]
            return f"[resource {block.name}: {block.uri}] {'; '.join(words)}".rstrip()
        case _:
            found = _binary(block.data, "image") if block.type == "image" else None
            return found or f"[{block.mime_type} {block.type}, not shown]"


def _binary(encoded: str, name: str) -> Part | None:
    """What a model can take, judged by the bytes: one wrong label would fail the whole request."""
    with suppress(ValueError):
        file = File.load(b64decode(encoded), name)
        if file.media_type == "text/plain":
            return b64decode(file.url.partition(",")[2]).decode()
        if file.media_type == "application/pdf":
            return file
        return Image.load(b64decode(encoded))
    return None


def _payload(block: types.ContentBlock) -> str:
    inner = block.resource if isinstance(block, types.EmbeddedResource) else block
    keys = ("text", "blob", "data", "uri")
    return next(str(getattr(inner, key)) for key in keys if hasattr(inner, key))


def _repeats(structured: Any, shown: Sequence[str]) -> bool:
    """Servers send most values twice, and wrap one that is not an object in a single key."""
    values = [_parsed(text) for text in shown]
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()
    said = [*shown, *values, list(shown), values, "\n".join(shown)] if shown else []
    return any(form in said for form in forms)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _without(value: Any, shown: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _without(item, shown) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, shown) for item in value]
    return "[as above]" if isinstance(value, str) and value in shown else value
