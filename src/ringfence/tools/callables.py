"""Looking through decorators, partials and bindings, to how a callable is really called."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from inspect import Parameter, Signature
from types import MethodType, SimpleNamespace
from typing import Any, get_type_hints

from ringfence.context import RequestContext
from ringfence.errors import UsageError
from ringfence.tools.arguments import CallKey
from ringfence.tools.base import BaseTool

MAX_LAYERS = 100
RECEIVERS = ("self", "cls")
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def layers(fn: Any) -> Iterator[Any]:
    """The callable, and each one that it wraps, outermost first."""
    for _ in range(MAX_LAYERS):
        yield fn
        if isinstance(fn, partial):
            fn = fn.func
        elif isinstance(fn, MethodType):
            fn = fn.__func__
        elif not inspect.isclass(fn) and hasattr(fn, "__wrapped__"):
            fn = fn.__wrapped__
        else:
            return
    raise UsageError(f"A tool is wrapped over {MAX_LAYERS} deep. Look for a loop of __wrapped__.")


def check(fn: Any) -> None:
    """Refuse a callable that could never give the model a result."""
    for layer in (chain := list(layers(fn))):
        if isinstance(layer, BaseTool):
            raise UsageError(
                f"{layer.name} is a tool already. To change its options, wrap its .fn. "
                "Among decorators, @tool goes on top."
            )
    if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise UsageError(
            f"{fn!r:.60} cannot be a tool. Use a function that returns its result, or an "
            "object with `async def get_tools(ctx)`."
        )
    outer = next(layer for layer in chain if not isinstance(layer, partial | MethodType))
    code = getattr(outer, "__code__", None)
    made_by = code.co_qualname.partition(".")[0] if code else ""
    if type(outer).__name__ == "_singledispatchmethod_get":  # From 3.14 on it is no function.
        made_by = "singledispatchmethod"
    if made_by in ("contextmanager", "asynccontextmanager") or made_by.startswith("singledispatch"):
        raise UsageError(f"A function under @{made_by} cannot be a tool. Call it from a plain one.")
    if hasattr(outer, "cache_parameters") and inspect.iscoroutinefunction(outer.__wrapped__):
        raise UsageError(
            f"{name_of(fn)} is async, and its cache would hand out a coroutine that is spent. "
            "Take the cache off."
        )


def is_async(fn: Any) -> bool:
    """Whether calling it only makes a coroutine, so that it needs no thread."""
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def attribute(fn: Any, name: str) -> Any:
    """`__name__` or the like, from the outermost layer that has one."""
    return next(filter(None, (getattr(layer, name, None) for layer in layers(fn))), None)


def name_of(fn: Any) -> str:
    return attribute(fn, "__name__") or type([*layers(fn)][-1]).__name__


def docstring_of(fn: Any) -> str:
    for layer in layers(fn):
        if inspect.isroutine(layer):
            texts = [inspect.getdoc(layer)] if layer.__doc__ != partial.__doc__ else []
        elif hasattr(layer, "__wrapped__") or isinstance(layer, partial):
            texts = [getattr(layer, "__dict__", {}).get("__doc__")]  # Not the wrapper class's.
        else:
            method = layer.__init__ if inspect.isclass(layer) else type(layer).__call__
            texts = [layer.__doc__, method.__doc__ if inspect.isfunction(method) else None]
        if text := "\n\n".join(inspect.cleandoc(t) for t in texts if t and isinstance(t, str)):
            return text
    return ""


def signature_of(fn: Any) -> Signature:
    """What is left for a caller to pass. What a partial has bound is the application's choice."""
    if isinstance(fn, partial):
        left = without_first(signature_of(fn.func), len(fn.args))
        kept = [p for p in left.parameters.values() if p.name not in fn.keywords]
        return left.replace(parameters=kept)
    if isinstance(fn, MethodType):
        return without_first(signature_of(fn.__func__))
    if inspect.isclass(fn) or getattr(fn, "__signature__", None):
        return _written(fn)
    if not hasattr(fn, "__wrapped__"):
        plain = inspect.isroutine(fn) or not hasattr(type(fn).__call__, "__code__")
        return _written(fn) if plain else signature_of(fn.__call__)
    inner = signature_of(fn.__wrapped__)
    if not inspect.isfunction(fn):
        return inner
    # A decorator may supply, add or rename parameters, whatever `wraps` says.
    outer, names = _written(fn), list(inner.parameters)
    receiver = [names.pop(0)] if names and names[0] in RECEIVERS else []
    try:
        outer.bind(*receiver, **dict.fromkeys(names))
    except TypeError:
        return outer
    return inner


def may_be_method(fn: Any, first: str) -> bool:
    """Whether a first parameter named `self` or `cls` is one, and not an argument of that name."""
    if any(isinstance(layer, MethodType) for layer in layers(fn)):
        return False
    scope = (attribute(fn, "__qualname__") or "").rpartition(".")[0]
    in_class = bool(scope) and not scope.endswith("<locals>")
    return first == "self" or (
        in_class and signature_of(fn).parameters[first].annotation is Parameter.empty
    )


def without_first(signature: Signature, count: int = 1) -> Signature:
    parameters = list(signature.parameters.values())
    rest = [p for p in parameters[:count] if p.kind in _VARIADIC] + parameters[count:]
    return signature.replace(parameters=rest)


def hint_of(fn: Any, written: Any) -> Any:
    """One annotation as a type, with names looked up where the function was written."""
    source = [*layers(fn)][-1]
    if not inspect.isroutine(source) and not inspect.isclass(source):
        source = inspect.unwrap(type(source).__call__)
    module = sys.modules.get(getattr(source, "__module__", ""))
    scope = getattr(source, "__globals__", None) or getattr(module, "__dict__", {})
    known = {"RequestContext": RequestContext, "CallKey": CallKey, **scope}
    holder = SimpleNamespace(__annotations__={"it": Any if written is Parameter.empty else written})
    return get_type_hints(holder, known, include_extras=True)["it"]


def _written(fn: Callable[..., Any]) -> Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # An annotation may name what is imported only for type checkers.
        return inspect.signature(fn, follow_wrapped=False, annotation_format=Format.FORWARDREF)
    return inspect.signature(fn, follow_wrapped=False)


def bound_names(fn: Any) -> set[str]:
    """The parameters that a partial or a binding has taken out of the model's reach."""
    with suppress(ValueError, TypeError):
        return {*_written([*layers(fn)][-1]).parameters} - {*signature_of(fn).parameters}
    return set()
