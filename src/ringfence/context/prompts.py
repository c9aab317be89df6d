"""`@cached_prompt`: a function's text, kept in the current request's cache."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import wraps
from inspect import iscoroutinefunction, signature
from typing import Any, TypeVar, cast

from ringfence.context.cache import PromptCache
from ringfence.context.current import building, get_current, no_context
from ringfence.errors import UsageError

F = TypeVar("F", bound=Callable[..., str | Awaitable[str]])


class _Builder:
    """Calls a function with its arguments in one fixed order, so that equal calls share a key."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._signature = signature(fn)
        parameters = self._signature.parameters.values()
        if any(p.kind is p.VAR_KEYWORD for p in parameters):
            raise UsageError("A cached prompt cannot take **kwargs. Name each argument.")
        self._named = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        self.count = -1 if self._named else len(parameters)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return (*bound.args, *bound.kwargs.values())

    def __call__(self, *args: Any) -> Any:
        split = len(args) - len(self._named)
        return self._fn(*args[:split], **dict(zip(self._named, args[split:], strict=True)))


def cached_prompt(fn: F) -> F:
    """Cache a function's text in the current request's prompt cache, keyed by its arguments.

    It may be sync or async, and may call other cached prompts. Forget one text with
    `cache.invalidate(fn, *args)`.
    """
    builder = _Builder(fn)

    def outer_cache() -> PromptCache:
        """With no request, that of the cached prompt which is calling this one."""
        if (build := building.get()) is None or build.cache is None:
            raise no_context(f"The cached prompt {fn.__name__} was called")
        return cast("PromptCache", build.cache)

    def call(*args: Any, **kwargs: Any) -> str:
        if kwargs or len(args) != builder.count:
            args = builder.arguments(args, kwargs)
        cache: PromptCache = outer_cache() if (ctx := get_current()) is None else ctx.prompt_cache
        return cache._known(builder, args) or cache._build(builder, args)

    async def acall(*args: Any, **kwargs: Any) -> str:
        cache: PromptCache = outer_cache() if (ctx := get_current()) is None else ctx.prompt_cache
        return await cache.aget_or_build(builder, *builder.arguments(args, kwargs))

    wrapper: Any = wraps(fn)(acall if iscoroutinefunction(fn) else call)
    wrapper._cached_builder = builder
    return cast("F", wrapper)
