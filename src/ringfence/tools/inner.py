"""What the layers above may do to a tool that a user may not. It is not public."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ringfence.tools.base import BaseTool

T = TypeVar("T", bound=BaseTool)


def own_copy(tool: T) -> T:
    """The tool as a hook or a filter gets it: a change to its `parameters` stays in the copy."""
    return tool._with()


def with_check(tool: T, check: Callable[[Mapping[str, Any]], None]) -> T:
    """A copy that validates with `check(arguments)` too, which refuses by raising `ToolError`."""
    return tool._with(_check=check)


def require_bound(tool: BaseTool) -> None:
    """Refuse a method that was taken from its class, since each call of it would fail."""
    tool._require_bound()


def has_own_schema(tool: BaseTool) -> bool:
    """Whether it was given `parameters=`, so that nothing holds its arguments to the schema."""
    return tool._arguments.adapter is None


def return_type(tool: BaseTool) -> Any:
    """The type hint of the tool's value, or `Any` if it has none that can be read."""
    return tool._arguments.returns
