"""Getting a sign-in page to the application, once for each request however many calls meet it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from inspect import isawaitable
from time import monotonic
from typing import TypeAlias

from ringfence.context import RequestContext, RequestVar

SignIn: TypeAlias = Callable[[RequestContext, str, str], object]
# A long request is told again after this many seconds, since a page expires.
REMIND_SECONDS = 600.0
MAX_PAGES = 100


class Pages:
    """Calls the application's `sign_in`."""

    def __init__(self, sign_in: SignIn) -> None:
        self._sign_in = sign_in
        self._shown: RequestVar[dict[object, tuple[float, Future[bool]]]] = RequestVar(
            "mcp_pages", shared=True, factory=dict
        )

    async def show(
        self, ctx: RequestContext, server: str, topic: object, url: Callable[[], Awaitable[str]]
    ) -> bool:
        """Whether the owner has been there. Calls with the same `topic` share one showing."""
        shown, key, now = self._shown.get(ctx=ctx), (server, topic), monotonic()
        for old, (at, _) in list(shown.items()):
            if at < now - REMIND_SECONDS or len(shown) > MAX_PAGES:
                shown.pop(old, None)
        mine: Future[bool] = Future()
        mine.set_running_or_notify_cancel()  # A waiter that is cancelled must not cancel it.
        _, first = shown.setdefault(key, (now, mine))
        if first is not mine:
            return await asyncio.wrap_future(first)
        done, again = False, True
        try:
            with ctx.bind():
                answer = self._sign_in(ctx, server, await url())
                done = again = (await answer if isawaitable(answer) else answer) is True
        finally:
            if again:
                shown.pop(key, None)
            mine.set_result(done)  # Never the error, which belongs to this call.
        return done
