"""Jobs for any scheduler, whose threads and tasks still hold what the last job left."""

# A function that takes two contexts would fit two overloads.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import inspect
import logging
import sys
from collections.abc import Callable, Coroutine, Mapping
from functools import partial, wraps
from inspect import Parameter, Signature
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from ringfence._runtime.loops import run_blocking
from ringfence.context import Budget, PromptCache, RequestContext, detach
from ringfence.errors import UsageError
from ringfence.integrations.restoring import MakeContext, Restorer
from ringfence.integrations.time_limits import time_limits
from ringfence.tools.callables import RECEIVERS, is_async, name_of, signature_of

log = logging.getLogger("ringfence")
P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")
Work: TypeAlias = Callable[Concatenate[RequestContext, P], T]
Job: TypeAlias = Callable[Concatenate[Mapping[str, Any], P], T]
# The same with one argument in front: a method's `self`, or arq's dict.
LedWork: TypeAlias = Callable[Concatenate[S, RequestContext, P], T]
LedJob: TypeAlias = Callable[Concatenate[S, Mapping[str, Any], P], T]


class _Decorator(Protocol):
    @overload
    def __call__(self, fn: Work[P, T], /) -> Job[P, T]: ...
    @overload
    def __call__(self, fn: LedWork[S, P, T], /) -> LedJob[S, P, T]: ...


class _SyncDecorator(Protocol):
    @overload
    def __call__(self, fn: Work[P, Coroutine[Any, Any, T]], /) -> Job[P, T]: ...
    @overload
    def __call__(self, fn: LedWork[S, P, Coroutine[Any, Any, T]], /) -> LedJob[S, P, T]: ...
    @overload
    def __call__(self, fn: Work[P, T], /) -> Job[P, T]: ...


@overload
def job(fn: Work[P, T], /) -> Job[P, T]: ...
@overload
def job(fn: LedWork[S, P, T], /) -> LedJob[S, P, T]: ...
@overload
def job(
    *,
    budget: Budget | None = None,
    prompt_cache: PromptCache | None = None,
    sync: Literal[False] = False,
    context: MakeContext | None = None,
) -> _Decorator: ...
@overload
def job(
    *,
    budget: Budget | None = None,
    prompt_cache: PromptCache | None = None,
    sync: Literal[True],
    context: MakeContext | None = None,
) -> _SyncDecorator: ...
def job(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    budget: Budget | None = None,
    prompt_cache: PromptCache | None = None,
    sync: bool = False,
    context: MakeContext | None = None,
) -> Any:
    """Turn `fn(ctx, ...)`, sync or async, into a job that is called as `fn(snapshot, ...)`.

    Each call runs in an empty `Context`, and in a new request restored from the snapshot.

    Args:
        fn: A function or a method. A job store or a process pool must be able to import it.
        budget: Limits for each call. They replace what the snapshot has left, and its call counts.
        prompt_cache: A cache for all calls to share. By default each has its own.
        sync: Run an async `fn` to its end in the call, for a scheduler that does not await.
        context: Makes the request from the snapshot, with what cannot travel. It may be async.
    """
    make = partial(_job, restorer=Restorer(context, prompt_cache, budget), sync=sync)
    return make if fn is None else make(fn)


def _job(fn: Callable[..., Any], *, restorer: Restorer, sync: bool) -> Any:
    if not callable(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise UsageError(
            "@job takes a function that does its work before it returns. Use no yield. "
            "Write @classmethod above @job."
        )
    place, signature = _shape(fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        before, snapshot, after = _split(place, args, kwargs)
        with time_limits():
            ctx = restorer.restore(snapshot)
            work = partial(fn, *before, ctx, *after, **kwargs)
            if sync and is_async(fn):
                return run_blocking(_within(ctx, work))
            with ctx:
                outcome = work()
                return (
                    run_blocking(outcome)
                    if sync and inspect.iscoroutine(outcome)
                    else _done(outcome)
                )

    async def acall(watch: _Watch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch.name = None
        before, snapshot, after = _split(place, args, kwargs)
        ctx = await restorer.arestore(snapshot)
        return await _within(ctx, partial(fn, *before, ctx, *after, **kwargs))

    detached = detach(acall)

    def begin(*args: Any, **kwargs: Any) -> Any:
        return detached(_Watch(name_of(fn)), args, kwargs)

    awaited = is_async(fn) and not sync
    made: Any = wraps(fn)(_as_coroutine_function(begin) if awaited else detach(call))
    if signature is not None:
        made.__signature__ = signature  # Schedulers check a job's arguments against it.
    return made


def _shape(fn: Callable[..., Any]) -> tuple[int, Signature | None]:
    """The place of the context among the parameters, and the signature of the job."""
    try:
        signature = signature_of(fn)
    except (ValueError, TypeError):
        return 0, None
    given = list(signature.parameters.values())
    typed = (n for n, p in enumerate(given) if _is_context(p.annotation))
    place = next(typed, int(bool(given) and given[0].name in RECEIVERS))
    if place >= len(given) or given[place].kind > Parameter.VAR_POSITIONAL:
        raise UsageError(
            f"The job {name_of(fn)} needs `ctx: RequestContext` as its first parameter."
        )
    if given[place].kind is not Parameter.VAR_POSITIONAL and "snapshot" not in signature.parameters:
        given[place] = given[place].replace(name="snapshot", annotation=Mapping[str, Any])
    return place, signature.replace(parameters=given)


def _is_context(hint: object) -> bool:
    return hint is RequestContext or str(hint).strip("'").rpartition(".")[2] == "RequestContext"


def _split(
    place: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], object, tuple[Any, ...]]:
    """The arguments before the snapshot, the snapshot, and those after it."""
    before, rest = args[:place], args[place:]
    # arq puts a dict of its own first, which a function that has no place for it does not get.
    led = rest and isinstance(rest[0], dict) and not _is_snapshot(rest[0])
    if led and _is_snapshot(rest[1] if rest[1:] else kwargs.get("snapshot")):
        rest = rest[1:]
    return before, rest[0] if rest else kwargs.pop("snapshot", None), rest[1:]


def _is_snapshot(value: object) -> bool:
    return isinstance(value, Mapping) and {"version", "owner", "budget"} <= value.keys()


async def _within(ctx: RequestContext, work: Callable[[], Any]) -> Any:
    async with ctx:
        return _done(await work())


def _done(outcome: T) -> T:
    if inspect.iscoroutine(outcome):
        outcome.close()  # A scheduler would drop it unrun, and report a success.
        raise UsageError(
            "The job returned a coroutine, so its work was not done. Make it an `async def` "
            "that awaits it, or use @job(sync=True)."
        )
    return outcome


class _Watch:
    """Logs an async job that is dropped before it starts."""

    def __init__(self, name: str) -> None:
        self.name: str | None = name

    def __del__(self) -> None:
        if self.name is not None:
            log.error(
                "The async job %s was called but never awaited, so it did not run. On a scheduler "
                "that does not await, use @job(sync=True).",
                self.name,
            )


def _as_coroutine_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Schedulers ask whether to await a job, but an `async def` runs no code until they do."""
    if sys.version_info >= (3, 12):
        return inspect.markcoroutinefunction(fn)
    fn.__code__ = fn.__code__.replace(co_flags=fn.__code__.co_flags | inspect.CO_COROUTINE)
    return fn
