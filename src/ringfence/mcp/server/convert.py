"""A served tool's value as its client gets it."""

from __future__ import annotations

import json
from base64 import b64decode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from mcp import types

from ringfence._messages import File, Image
from ringfence.agent.tool_results import as_text
from ringfence.mcp.schemas import misfit

Content = Image | File | types.ContentBlock


def tool_result(
    value: object, *, failed: bool = False, schema: Mapping[str, Any] | None = None
) -> types.CallToolResult:
    if isinstance(value, types.CallToolResult):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Content) for item in items):
        return types.CallToolResult(content=[_block(item) for item in items])
    text, structured = _text(value), None
    if not isinstance(value, str):
        with suppress(ValueError):
            # NaN is not JSON, and would make a strict client drop the whole answer.
            structured = json.loads(text.text, parse_constant=lambda _: None)
    result = types.CallToolResult(content=[text], is_error=failed)
    if schema and not isinstance(structured, dict):
        # A tool that is hinted `dict` may well answer "not found", and a client needs an object.
        structured = {"result": text.text if isinstance(value, str) else structured}
    if schema and (why := misfit(schema, structured)):
        # A client would throw the whole answer away. As an error, it still gets the text.
        result.content.append(_text(f"The tool ran, but its value breaks its type hint: {why}."))
        result.is_error = True
    elif isinstance(structured, dict):
        result.structured_content = structured
    return result


def _block(item: object) -> types.ContentBlock:
    if not isinstance(item, Image | File):
        return item if isinstance(item, types.ContentBlock) else _text(item)
    name = "image" if isinstance(item, Image) else _text(item.name or "file").text
    kind, embedded, data = item.url.removeprefix("data:").partition(";base64,")
    if not (embedded and item.url.startswith("data:")):
        return types.ResourceLink(name=name, uri=item.url)
    kind, uri = kind.partition(";")[0], f"attachment:///{quote(name, safe='')}"
    if kind.startswith("image/"):
        return types.ImageContent(data=data, mime_type=kind)
    if kind.startswith("audio/"):
        return types.AudioContent(data=data, mime_type=kind)
    if kind.startswith("text/"):
        with suppress(ValueError):
            text = types.TextResourceContents(
                uri=uri, mime_type=kind, text=b64decode(data).decode()
            )
            return types.EmbeddedResource(resource=text)
    blob = types.BlobResourceContents(uri=uri, mime_type=kind, blob=data)
    return types.EmbeddedResource(resource=blob)


def _text(value: object) -> types.TextContent:
    # A lone surrogate, as from a file's name, cannot be sent.
    return types.TextContent(text=as_text(value).encode(errors="replace").decode())
