"""What a call needs to know of its tool."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Literal, Self, cast

from pydantic import ValidationError

from ringfence._messages import copy_nested
from ringfence._runtime.frozen import Frozen
from ringfence._runtime.pool import FairPool
from ringfence.context import CallRecord, inner
from ringfence.errors import ToolError, UsageError
from ringfence.tools.arguments import Arguments, explain

# While a run lends its tools to a hook or a filter: each schema that was read, by tool and owner.
drafts: ContextVar[dict[object, Any] | None] = ContextVar("ringfence.drafts", default=None)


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
    _ok: CallRecord  # One for all its calls that end well, which is most of what requests keep.
    _direct: bool  # It needs no turn and no timer.
    _own_invoke: bool  # A subclass overrides `invoke`, which a run must not go around.
    _lent = False  # A hook or a filter may have kept it, so it hands out only copies.
    _receiver: str | None  # A method's `self` or `cls`, until it is bound.

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The JSON schema of the arguments."""
        if (read := drafts.get()) is None:
            return (
                cast("Mapping[str, Any]", copy_nested(self._schema)) if self._lent else self._schema
            )
        ctx = inner.get_current()
        if (key := (id(self), ctx and ctx.owner)) not in read:
            read[key] = copy_nested(self._schema), self  # Held, so that its id is not reused.
        return cast("Mapping[str, Any]", read[key][0])

    def _with(self, **changes: object) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), **changes)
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
