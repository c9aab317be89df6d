"""A function that a model can call, within limits."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import reduce
from inspect import Parameter, Signature
from types import FunctionType, MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    Protocol,
    Self,
    TypedDict,
    Unpack,
    cast,
    overload,
)

from typing_extensions import ParamSpec, TypeVar

from ringfence._messages import ToolCall
from ringfence._runtime.checks import check_limit
from ringfence._runtime.pool import FairPool
from ringfence.context import CallRecord, RequestContext, inner
from ringfence.errors import UsageError
from ringfence.tools import callables
from ringfence.tools.arguments import Arguments, containers_in
from ringfence.tools.base import BaseTool
from ringfence.tools.call import Approve as Approve
from ringfence.tools.call import perform
from ringfence.tools.schema import read_function

MAX_THREADS = 256
# The function's whole type. With a ParamSpec in its place, mypy would take a list of two tools for
# a list of objects, which no agent accepts.
F = TypeVar("F", covariant=True, default=Any)
G = TypeVar("G", bound=Callable[..., Any])
P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class Tool(BaseTool, Generic[F]):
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

    __name__: str
    __qualname__: str
    __signature__: Signature
    _bound_signature: Signature

    def __init__(
        self: Tool[G],
        fn: G,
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
        takes_class = isinstance(fn, classmethod)
        if isinstance(fn, classmethod | staticmethod):
            fn = cast("G", fn.__func__)
        callables.check(fn)
        name = name or callables.name_of(fn)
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
        if per == "run" and max_calls is None and (serial or min_interval):
            raise UsageError('per="run" applies to max_calls alone. Give max_calls, or drop per.')
        is_async = callables.is_async(fn)
        vars(self).update(
            fn=fn,
            name=name,
            description=description,
            max_calls=max_calls,
            per=per,
            min_interval=min_interval or 0.0,
            timeout=timeout,
            serial=serial,
            needs_approval=needs_approval,
            idempotent=idempotent,
            _ok=CallRecord(name, "ok"),
            _check=None,
            _own_invoke=type(self).invoke is not Tool.invoke,
            _steps={},
            # A pool for each tool, so that a slow one cannot starve the others.
            _pool=None if is_async else FairPool(MAX_THREADS, f"ringfence-{name}"),
            _direct=not (serial or min_interval or timeout is not None),
            __wrapped__=fn,
            __name__=callables.name_of(fn),
            __qualname__=callables.attribute(fn, "__qualname__") or name,
            __module__=callables.attribute(fn, "__module__"),
            __doc__=fn.__doc__ if isinstance(fn, FunctionType) else callables.docstring_of(fn),
        )
        self._read(parameters, "cls" if takes_class else None)

    def _read(self, schema: Mapping[str, Any] | None, receiver: str | None) -> None:
        fn = self.fn
        try:
            signature = callables.signature_of(fn)
        except (ValueError, TypeError) as error:
            raise UsageError(
                f"Python cannot tell what {self.name} takes. Call it from a function with hints."
            ) from error
        first = next(iter(signature.parameters), None)
        if not receiver and first in callables.RECEIVERS and callables.may_be_method(fn, first):
            receiver = first
        taken = callables.without_first(signature) if receiver else signature
        if schema is None:
            text, schema, arguments = read_function(fn, self.name, [*taken.parameters.values()])
        else:
            text, schema = callables.docstring_of(fn), deepcopy(dict(schema))
            arguments = Arguments(containers=containers_in(schema))
        vars(self).update(
            description=self.description or text,
            _schema=schema,
            _arguments=arguments,
            _receiver=receiver,
            _bound_signature=taken,
            __signature__=signature,
        )

    def __set_name__(self, owner: type, name: str) -> None:
        # Only now is it known to be a method, whose first parameter may have any name.
        if self._receiver or self.__qualname__ != f"{owner.__qualname__}.{name}":
            return
        untyped = [p.annotation is Parameter.empty for p in self.__signature__.parameters.values()]
        if untyped[:1] == [True] and not any(untyped[1:]) and self._arguments.adapter:
            self._read(None, "self")

    def __repr__(self) -> str:
        return f"Tool({self.name!r})"

    def __call__(self: Tool[Callable[P, T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the bare function, with no validation and no limits."""
        result: T = self.fn(*args, **kwargs)
        return result

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: Tool[Callable[Concatenate[S, P], T]], instance: S, owner: type | None = None
    ) -> Tool[Callable[P, T]]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self._receiver == "cls":
            instance = owner or type(instance)
        if instance is None or self._receiver is None:
            return self
        fn = MethodType(self.fn, instance)
        return self._with(
            fn=fn, __wrapped__=fn, __signature__=self._bound_signature, _receiver=None
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        source: Any = self.fn
        with suppress(KeyError, AttributeError):
            # Under `@tool`, the function's name leads to the tool, so pickle cannot find it alone.
            found = reduce(getattr, self.__qualname__.split("."), sys.modules[self.__module__])
            if found is self:  # type: ignore[comparison-overlap]
                return self.__qualname__
            source = found if getattr(found, "fn", None) is source else source
        options = {key: getattr(self, key) for key in ToolOptions.__annotations__}
        return _rebuilt, (
            source,
            options | ({"parameters": None} if self._arguments.adapter else {}),
        )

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
        this = self._with(_own_invoke=False) if self._own_invoke else self
        with nullcontext() if ctx is inner.get_current() else ctx.bind():
            return await perform(this, ctx, call, approve=approve, executor=executor, **self._steps)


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


class _Decorator(Protocol):
    def __call__(self, fn: G, /) -> Tool[G]: ...


def _rebuilt(source: Any, options: dict[str, Any]) -> Tool:
    return Tool(source.fn if isinstance(source, Tool) else source, **options)


@overload
def tool(fn: G, /, **options: Unpack[ToolOptions]) -> Tool[G]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(fn: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a function or a method into a `Tool`: write `@tool`, or `@tool(max_calls=1)`."""
    return (lambda fn: Tool(fn, **options)) if fn is None else Tool(fn, **options)
