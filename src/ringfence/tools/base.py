"""What a call needs to know of its tool."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, Literal, Self

from pydantic import ValidationError

from ringfence._runtime.frozen import Frozen
from ringfence._runtime.pool import FairPool
from ringfence.errors import ToolError, UsageError
from ringfence.tools.arguments import Arguments, explain


class BaseTool(Frozen):
    """A tool's fields. `Tool` fills them in, and the steps of a call read them."""

    fn: Callable[..., Any]
    name: str
    description: str
    max_calls: int | None
    per: Literal["request", "run"]
    min_interval: float
    timeout: float | None
    serial: bool
    needs_approval: bool
    idempotent: bool
    _schema: Mapping[str, Any]
    _arguments: Arguments
    _check: Callable[[Mapping[str, Any]], None] | None
    _steps: Mapping[str, Any]  # What a run adds to a call that goes through such an `invoke`.
    _pool: FairPool | None
    _direct: bool  # It needs no turn and no timer.
    _own_invoke: bool  # A subclass overrides `invoke`, which a run must not go around.
    _receiver: str | None  # A method's `self` or `cls`, until it is bound.

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON schema of the arguments."""
        state = vars(self)
        if "_own_schema" not in state:
            state.setdefault("_own_schema", deepcopy(self._schema))
        schema: Mapping[str, Any] = state["_own_schema"]
        return schema

    def _with(self, **changes: object) -> Self:
        """A copy. It copies the schema when that is first read, so it is cheap to make."""
        other = object.__new__(type(self))
        state = vars(other)
        state.update(vars(self), **changes)
        state["_schema"] = state.pop("_own_schema", self._schema)
        return other

    def _require_bound(self) -> None:
        if self._receiver is not None:
            raise UsageError(
                f"The tool {self.name} takes `{self._receiver}`, and is not bound to an object. "
                "Take it from an instance of its class."
            )

    def _parse(self, arguments: Mapping[str, Any] | str) -> dict[str, Any]:
        try:
            values = self._arguments.read(arguments)
        except ValueError as error:
            why = explain(error) if isinstance(error, ValidationError) else error
            raise ToolError(f"Bad arguments for {self.name}: {why}. Correct the call.") from None
        if self._check is not None:
            self._check(values)
        return values
