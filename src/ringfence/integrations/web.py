"""One request context for each HTTP request or WebSocket."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack
from contextvars import Context, copy_context
from inspect import isawaitable
from typing import TYPE_CHECKING, Any, TypeAlias

from ringfence.context import RequestContext, carry
from ringfence.errors import UsageError

if TYPE_CHECKING:
    from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

Scope: TypeAlias = MutableMapping[str, Any]
Channel: TypeAlias = Callable[..., Awaitable[Any]]


class ASGIMiddleware:
    """Runs each HTTP request and each WebSocket in a request context of its own.

    The context closes when the application returns: after the streamed body and background tasks.

    Args:
        app: The ASGI application.
        context: Makes a new `RequestContext` from the ASGI scope. It may be async.
    """

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        *,
        context: Callable[[Scope], RequestContext | Awaitable[RequestContext]],
    ) -> None:
        self._app = app
        self._context = context

    async def __call__(self, scope: Scope, receive: Channel, send: Channel) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self._app(scope, receive, send)
        # A server may start the connection's next request from inside these two calls, and
        # asyncio would hand it whatever context they were made in.
        receive, send = carry(receive), carry(send)
        made = self._context(scope)
        async with _checked(await made if isawaitable(made) else made):
            return await self._app(scope, receive, send)


class WSGIMiddleware:
    """Runs each request in a request context of its own, and leaves the server's thread clean.

    The context closes when the server closes the response: after the streamed body.

    Args:
        app: The WSGI application.
        context: Makes a new `RequestContext` from the WSGI environ.
    """

    def __init__(
        self, app: WSGIApplication, *, context: Callable[[WSGIEnvironment], RequestContext]
    ) -> None:
        self._app = app
        self._context = context

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        context = copy_context()

        def start() -> _Body:
            with ExitStack() as stack:
                stack.enter_context(_checked(self._context(environ)))
                body = self._app(environ, start_response)
                if hasattr(body, "close"):
                    stack.callback(body.close)
                return _Body(context, iter(body), stack.pop_all())

        return context.run(start)


class _Body:
    """Not a generator: one that is closed before its first chunk never runs its `finally`."""

    def __init__(self, context: Context, chunks: Iterator[bytes], cleanup: ExitStack) -> None:
        self._context = context
        self._chunks = chunks
        self._cleanup = cleanup

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        return self._context.run(next, self._chunks)

    def close(self) -> None:
        self._context.run(self._cleanup.close)


def _checked(made: object) -> RequestContext:
    if not isinstance(made, RequestContext):
        raise UsageError(
            f"The middleware's context function returned {type(made).__name__}. Return a new "
            "RequestContext; for a visitor who is not signed in, one with no owner."
        )
    return made
