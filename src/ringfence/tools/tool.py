"""A function that a model can call, within limits."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Executor
from copy import copy
from inspect import isasyncgenfunction, isawaitable, iscoroutinefunction, isgeneratorfunction
from types import MethodType
from typing import Any, Protocol, Self, TypeAlias, TypedDict, Unpack, overload

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from ringfence._messages import ToolCall
from ringfence._runtime.checks import check_limit
from ringfence._runtime.frozen import Frozen
from ringfence.context import RequestContext
from ringfence.context.budget import CallStatus
from ringfence.context.current import get_current
from ringfence.errors import ToolError, UsageError
from ringfence.tools.running import run_guarded
from ringfence.tools.schema import explain, read_docstring, read_signature, unwrapped

Approve: TypeAlias = Callable[[RequestContext, ToolCall], bool | Awaitable[bool]]


class Tool(Frozen):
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
    """

    fn: Callable[..., Any]
    name: str
    description: str
    parameters: Mapping[str, Any]
    max_calls: int | None
    min_interval: float
    timeout: float | None
    serial: bool
    needs_approval: bool
    _validate: Callable[[bytes | str], dict[str, Any]]
    _context_names: tuple[str, ...] | None
    _pools: dict[int, Executor] | None
    _direct: bool
    _wire: tuple[object, bytes] | None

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
        read = read_signature(fn, name) if parameters is None else None
        is_async = iscoroutinefunction(fn) or iscoroutinefunction(type(fn).__call__)
        vars(self).update(
            fn=fn,
            name=name,
            description=description or (read.description if read else read_docstring(fn)[0]),
            parameters=read.parameters if read else parameters,
            max_calls=max_calls,
            min_interval=min_interval or 0.0,
            timeout=timeout,
            serial=serial,
            needs_approval=needs_approval,
            _validate=read.validate if read else _any_object,
            _context_names=read.context_names if read else None,
            # A pool for each tool, so that a slow one cannot starve the others.
            _pools=None if is_async else {},
            _direct=is_async and not (serial or min_interval or timeout is not None),
            _wire=None,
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
        bound = copy(self)
        vars(bound)["fn"] = MethodType(self.fn, instance)
        return bound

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
        if ctx is not get_current():
            with ctx.bind():
                return await self.invoke(ctx, arguments, approve=approve, executor=executor)
        ctx.require_open()
        meter = ctx._meter
        status: CallStatus = "error"
        try:
            sent = arguments.arguments if isinstance(arguments, ToolCall) else arguments
            kwargs = self._parse(sent)
            # Nobody is asked to approve a call that a limit would refuse.
            if self.needs_approval and not meter.refusal(self.name, self.max_calls):
                call_id = arguments.id if isinstance(arguments, ToolCall) else ""
                call = ToolCall(self.name, _any_object(_as_json(sent)), call_id)
                agreed = approve is not None and approve(ctx, call)
                if (await agreed if isawaitable(agreed) else agreed) is not True:
                    status = "denied"
                    raise ToolError(f"{self.name} was denied: the call was not approved.")
                ctx.require_open()
            if why := meter.take_call(self.name, self.max_calls):
                status = "skipped"
                raise ToolError(f"{self.name} was skipped: {why}. Do not call it again.")
            args: tuple[object, ...] = ()
            if self._context_names is None:
                args, kwargs = (ctx, kwargs), {}
            else:
                for name in self._context_names:
                    kwargs[name] = ctx
            if self._direct:
                value = await self.fn(*args, **kwargs)
            else:
                value = await run_guarded(self, ctx, args, kwargs, executor)
            status = "ok"
            return value
        except asyncio.CancelledError:
            status = "cancelled"
            raise
        finally:
            meter.record(self.name, status)

    def _parse(self, arguments: Mapping[str, Any] | str) -> dict[str, Any]:
        try:
            # Always through JSON: one set of rules, and the tool gets objects of its own.
            return self._validate(_as_json(arguments))
        except ValueError as error:
            why = explain(error) if isinstance(error, ValidationError) else error
            raise ToolError(f"Bad arguments for {self.name}: {why}. Correct the call.") from None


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


@overload
def tool(fn: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(
    fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]
) -> Tool | Callable[[Callable[..., Any]], Tool]:
    """Make a function or a method into a `Tool`: write `@tool`, or `@tool(max_calls=1)`."""
    return (lambda fn: Tool(fn, **options)) if fn is None else Tool(fn, **options)


def _as_json(arguments: Mapping[str, Any] | str) -> bytes | str:
    if isinstance(arguments, str):
        return arguments.strip() or "{}"
    return to_json(arguments, fallback=_plain_dict)


def _plain_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"a {type(value).__name__} is not a JSON value")
    return dict(value)


def _any_object(text: bytes | str) -> dict[str, Any]:
    arguments = from_json(text.encode() if isinstance(text, str) else text)
    if not isinstance(arguments, dict):
        raise ValueError("they must be a JSON object")
    return arguments
