"""JSON-RPC methods, dispatched inside the process."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from inspect import isawaitable, iscoroutinefunction
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from ringfence._runtime.loops import run_blocking
from ringfence.a2a import rpc
from ringfence.context import ContextExecutor, RequestContext
from ringfence.errors import A2aOperationNotFoundError, UsageError

Handler: TypeAlias = Callable[[RequestContext, dict[str, Any]], Any]
# Made on demand. So many that a `cancel` does not queue behind the calls that it would stop.
MAX_THREADS = 1024


class A2aLocalFacade:
    """Routes JSON-RPC 2.0 requests to the handlers of named services.

    Any threads may dispatch and register at once. The map from method to handler is built and
    dropped under one lock. Handlers run outside it, so they may dispatch and register too.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._services: dict[str, dict[str, Handler]] = {}
        self._handler_map: dict[str, Handler] | None = None
        self._threads = ContextExecutor(MAX_THREADS, "ringfence-a2a")

    def register_service(self, name: str, service: Mapping[str, Handler]) -> None:
        """Add a service, or replace the one of this name, in one step.

        Args:
            name: Identifies the service. It is no part of a method's name.
            service: Each method's full name, and its `handler(ctx, params)`, sync or async. If two
                services have one method, the one registered last answers.
        """
        handlers = dict(service) if isinstance(service, Mapping) else None
        if not isinstance(name, str) or handlers is None:
            raise UsageError(
                "Give a name and a mapping: register_service('plan', plan_service(p))."
            )
        for method, handler in handlers.items():
            if not (isinstance(method, str) and callable(handler)):
                raise UsageError(f"{method!r:.80} must be text, mapped to a handler(ctx, params).")
        with self._lock:
            self._services.pop(name, None)
            self._services[name] = handlers
            self._handler_map = None

    def dispatch(self, ctx: RequestContext, request: Mapping[str, Any]) -> dict[str, Any]:
        """Run one request's handler in `ctx`, and return the response, with a result or an error.

        Raises:
            ContextClosedError: `ctx` has ended. Nothing in the request makes it raise.
        """
        with ctx.bind():
            try:
                outcome = self._handler(request)(ctx, rpc.params_of(request))
                if isawaitable(outcome):
                    outcome = run_blocking(_awaited(outcome))
                return _success(request, outcome)
            except Exception as error:
                return rpc.failure(request, error)

    async def adispatch(self, ctx: RequestContext, request: Mapping[str, Any]) -> dict[str, Any]:
        """`dispatch` for async code. A sync handler runs on a thread."""
        with ctx.bind():
            try:
                handler, params = self._handler(request), rpc.params_of(request)
                if iscoroutinefunction(handler):
                    outcome = handler(ctx, params)
                else:
                    job = self._threads.submit(_call, handler, ctx, params)
                    outcome = await asyncio.wrap_future(job)
                return _success(request, await outcome if isawaitable(outcome) else outcome)
            except Exception as error:
                return rpc.failure(request, error)

    def _handler(self, request: object) -> Handler:
        method = rpc.method_of(request)
        with self._lock:
            if self._handler_map is None:
                self._handler_map = {m: h for s in self._services.values() for m, h in s.items()}
            handler = self._handler_map.get(method)
        if handler is None:
            raise A2aOperationNotFoundError(
                f"There is no method {method!r:.80}. Check its name, or register its service."
            )
        return handler


def _success(request: object, outcome: object) -> dict[str, Any]:
    return rpc.response(request, result=to_jsonable_python(outcome, inf_nan_mode="null"))


def _call(handler: Handler, ctx: RequestContext, params: dict[str, Any]) -> Any:
    try:
        return handler(ctx, params)
    except StopIteration as error:  # A future cannot carry it, so the caller would wait for ever.
        raise RuntimeError("The handler raised StopIteration.") from error


async def _awaited(outcome: Awaitable[Any]) -> Any:
    return await outcome
