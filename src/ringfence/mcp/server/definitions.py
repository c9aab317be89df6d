"""What a client is told of each served tool."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from mcp import types
from pydantic import PydanticUserError, TypeAdapter

from ringfence.errors import UsageError
from ringfence.mcp.server.convert import Content
from ringfence.tools import Tool
from ringfence.tools.inner import return_type


class Definitions:
    def __init__(self, annotations: Mapping[str, Mapping[str, Any]] | None) -> None:
        try:
            self._hints = {pattern: _checked(each) for pattern, each in (annotations or {}).items()}
        except (AttributeError, TypeError, ValueError):
            raise UsageError(
                'annotations maps patterns to hints: {"read_*": {"readOnlyHint": True}}. The '
                "others are destructiveHint, idempotentHint, openWorldHint and title."
            ) from None
        self._schema: Callable[[Any], dict[str, Any] | None] = lru_cache(1024)(_object_schema)

    def of(self, tool: Tool) -> types.Tool:
        # A tool of another MCP server brings its own.
        hints = {"idempotentHint": tool.idempotent, **getattr(tool, "annotations", {})}
        if tool.needs_approval:
            hints |= {"readOnlyHint": False, "destructiveHint": True}
        for pattern, given in self._hints.items():
            if fnmatchcase(tool.name, pattern):
                hints |= given
        return types.Tool(
            name=tool.name,
            description=tool.description,
            input_schema={"type": "object", **tool.parameters},
            output_schema=self.output_schema(tool),
            annotations=types.ToolAnnotations.model_validate(hints),
        )

    def output_schema(self, tool: Tool) -> dict[str, Any] | None:
        """The schema of its value, if that is a JSON object: older clients accept no other."""
        try:
            return self._schema(return_type(tool))
        except TypeError:  # The hint cannot be hashed.
            return _object_schema(return_type(tool))


def _checked(hints: Mapping[str, Any]) -> dict[str, Any]:
    known = types.ToolAnnotations.model_validate(dict(hints), strict=True)
    wire = known.model_dump(by_alias=True, exclude_none=True)
    if len(wire) != len(hints):
        raise ValueError(hints)
    return wire


def _object_schema(kind: Any) -> dict[str, Any] | None:
    if isinstance(kind, type) and issubclass(kind, Content | types.CallToolResult):
        return None
    try:
        schema = TypeAdapter(kind).json_schema(mode="serialization")
    except PydanticUserError:
        return None
    # A type that holds itself is only a reference at the top.
    top = schema.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], {})
    schema = {**top, **{key: value for key, value in schema.items() if key != "$ref"}}
    return schema if schema.get("type") == "object" else None
