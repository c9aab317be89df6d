"""A function that a model can call, within limits."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from copy import deepcopy
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from types import MethodType
from typing import Any, Literal, Protocol, Self, TypedDict, Unpack, overload

from ringfence._messages import ToolCall
from ringfence._runtime.checks import check_limit
from ringfence.context import RequestContext
from ringfence.context.current import get_current
from ringfence.errors import UsageError
from ringfence.tools.arguments import Arguments
from ringfence.tools.base import BaseTool
from ringfence.tools.call import Approve as Approve
from ringfence.tools.call import perform
from ringfence.tools.schema import read_docstring, read_signature, unwrapped


class Tool(BaseTool):
    """A function that a model can call. Make one with `@tool`.

    Each argument can be read back as an attribute.

    Args:
        fn: Sync or async. A parameter of type `RequestContext` gets the run's context.
        name: By default, the function's. Limits count by name.
        description: By default, from the docstring.
        parameters: A JSON schema to use in place of the type hints. `fn` is then called as
            `fn(ctx, arguments)`, and must check the arguments itself.
        max_calls: The most calls in one request. Further calls are skipped.
        min_interval: Seconds to wait between the starts of two calls in one request.
        timeout: Seconds that one call may run.
        serial: One call at a time in a request, in the order of arrival.
        needs_approval: Run only if the `approve` callback agrees.
        idempotent: A durable run may repeat a call that a crash cut off.
        per: With `"run"`, each run has `max_calls` of its own.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        max_calls: int | None = None,
        min_interval: float = 0.0,
        timeout: float | None = None,
        serial: bool = False,
        needs_approval: bool = False,
        idempotent: bool = False,
        per: Literal["request", "run"] = "request",
    ) -> None:
        if isinstance(fn, Tool):
            raise UsageError(f"{fn.name} is a tool already. To change its options, wrap its .fn.")
        if not callable(fn) or isgeneratorfunction(fn) or isasyncgenfunction(fn):
            raise UsageError(
                f"{fn!r:.60} cannot be a tool. Use a function that returns its result, or an "
                "object with `async def get_tools(ctx)`."
            )
        name = name or getattr(unwrapped(fn), "__name__", type(fn).__name__)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise UsageError(
                f"Providers refuse the tool name {name!r:.80}. Pass name= with 1 to 64 letters, "
                "digits, '_' or '-'."
            )
        check_limit("max_calls", max_calls)
        check_limit("min_interval", min_interval, whole=False)
        check_limit("timeout", timeout, whole=False)
        if per not in ("request", "run"):
            raise UsageError(f'per is {per!r:.40}. Use "request" or "run".')
        read = read_signature(fn, name) if parameters is None else None
        is_async = iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)
        vars(self).update(
            fn=fn,
            name=name,
            description=description or (read.description if read else read_docstring(fn)[0]),
            _schema=read.parameters if read else deepcopy(dict(parameters or {})),
            max_calls=max_calls,
            min_interval=min_interval or 0.0,
            timeout=timeout,
            serial=serial,
            needs_approval=needs_approval,
            idempotent=idempotent,
            per=per,
            _arguments=read.arguments if read else Arguments(),
            _check=None,
            # A pool for each tool, so that a slow one cannot starve the others.
            _pools=None if is_async else {},
            _direct=is_async and not (serial or min_interval or timeout is not None),
        )

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the bare function, with no validation and no limits."""
        return self.fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        code = getattr(unwrapped(self.fn), "__code__", None)
        if instance is None or isinstance(self.fn, MethodType) or not code:
            return self
        if code.co_varnames[: code.co_argcount][:1] != ("self",):
            return self
        return self._with(fn=MethodType(self.fn, instance))

    async def invoke(
        self,
        ctx: RequestContext,
        arguments: Mapping[str, Any] | str | ToolCall = "",
        *,
        approve: Approve | None = None,
        executor: Executor | None = None,
    ) -> Any:
        """Validate the arguments, take a slot, run the tool in `ctx`, and return its value.

        Args:
            ctx: The context whose limits it spends.
            arguments: A dict, JSON text, or a whole call.
            approve: Decides for a tool that needs approval. Without it, that tool is denied.
            executor: Where a sync tool runs, in place of its own threads.

        Raises:
            ToolError: The arguments are bad, or the call was skipped, denied or timed out. What
                the function raises is passed on unchanged.
        """
        call = arguments if isinstance(arguments, ToolCall) else ToolCall(self.name, arguments)
        if ctx is get_current():
            return await perform(self, ctx, call, approve=approve, executor=executor)
        with ctx.bind():
            return await perform(self, ctx, call, approve=approve, executor=executor)


class Toolset(Protocol):
    """A source of tools that may change. An agent asks it before each turn."""

    async def get_tools(self, ctx: RequestContext) -> Iterable[Tool | Callable[..., Any]]:
        """The tools for this turn. Return `Tool` objects that you keep: making one is slow."""
        ...


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    parameters: Mapping[str, Any] | None
    max_calls: int | None
    min_interval: float
    timeout: float | None
    serial: bool
    needs_approval: bool
    idempotent: bool
    per: Literal["request", "run"]


@overload
def tool(fn: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a function or a method into a `Tool`: write `@tool`, or `@tool(max_calls=1)`."""
    return (lambda fn: Tool(fn, **options)) if fn is None else Tool(fn, **options)
