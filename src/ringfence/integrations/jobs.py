"""Jobs for any scheduler, whose threads and tasks still hold what the last job left."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, wraps
from inspect import isasyncgenfunction, iscoroutine, iscoroutinefunction, isgeneratorfunction
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from ringfence.context import Budget, PromptCache, RequestContext, detach
from ringfence.errors import UsageError

P = ParamSpec("P")
T = TypeVar("T")
Work: TypeAlias = Callable[Concatenate[RequestContext, P], T]
Job: TypeAlias = Callable[Concatenate[Mapping[str, Any], P], T]


class _Decorator(Protocol):
    def __call__(self, fn: Work[P, T], /) -> Job[P, T]: ...


@overload
def job(fn: Work[P, T], /) -> Job[P, T]: ...
@overload
def job(*, budget: Budget | None = None, prompt_cache: PromptCache | None = None) -> _Decorator: ...
def job(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    budget: Budget | None = None,
    prompt_cache: PromptCache | None = None,
) -> Any:
    """Turn `fn(ctx, ...)`, sync or async, into a job that is called as `fn(snapshot, ...)`.

    Each call runs in an empty `Context`, and in a new request restored from the snapshot.

    Args:
        fn: Define it at the top of a module, so that a job store or a process pool can find it.
        budget: Limits for each call. They replace what the snapshot has left, and its call counts.
        prompt_cache: A cache for all calls to share. By default each has its own.
    """
    RequestContext(budget=budget)  # A wrong budget fails now, and not when the job first fires.
    if fn is None:
        return partial(job, budget=budget, prompt_cache=prompt_cache)
    if not callable(fn) or isgeneratorfunction(fn) or isasyncgenfunction(fn):
        raise UsageError(
            "@job takes a function that does its work before it returns. Use no yield."
        )

    def restore(snapshot: Mapping[str, Any]) -> RequestContext:
        if budget is not None and isinstance(snapshot, Mapping):
            snapshot = {**snapshot, "calls": {}}
        return RequestContext.restore(snapshot, budget=budget, prompt_cache=prompt_cache)

    def call(snapshot: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        with restore(snapshot) as ctx:
            outcome = fn(ctx, *args, **kwargs)
        if iscoroutine(outcome):
            # A scheduler would drop it unrun, and report a success.
            outcome.close()
            raise UsageError(
                "The job returned a coroutine, so its work was not done. Make it an `async def` "
                "that awaits it, or use agent.run_sync()."
            )
        return outcome

    async def acall(snapshot: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        async with restore(snapshot) as ctx:
            return await fn(ctx, *args, **kwargs)

    return detach(wraps(fn)(acall if iscoroutinefunction(fn) else call))
