"""What the layers above may do to a tool that a user may not. It is not public."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from ringfence.tools.base import BaseTool, drafts

T = TypeVar("T", bound=BaseTool)


class Lending:
    """Inside it, a change to a tool's `parameters` stays in a copy, which ends with the block.

    The tools themselves are not copied, since a hook or a filter may ask `tool is delete`.
    """

    __slots__ = ("_token",)

    def __init__(self, tools: Iterable[Any]) -> None:
        for tool in tools:
            vars(tool)["_lent"] = True

    def __enter__(self) -> None:
        self._token = drafts.set({})

    def __exit__(self, *exc_info: object) -> None:
        with suppress(ValueError):  # Collected in another context.
            drafts.reset(self._token)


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
