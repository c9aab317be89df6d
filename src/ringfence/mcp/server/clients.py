"""The server's clients, each with a context of its own. One event loop uses all of this."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mcp import MCPError, types

from ringfence._runtime.pool import FairPool
from ringfence.context import RequestContext, inner

T = TypeVar("T")
log = logging.getLogger("ringfence")
MAX_THREADS = 256


class Key(NamedTuple):
    owner: str
    session: str | None = None


class _Threads(Executor):
    """Lends one call the pool, and remembers its threads: cancelling a call does not stop them."""

    def __init__(self, pool: FairPool, owner: str) -> None:
        self._pool, self._owner = pool, owner
        self.jobs: list[Future[Any]] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        self.jobs.append(self._pool.submit(self._owner, partial(fn, *args, **kwargs)))
        return self.jobs[-1]


class Client:
    def __init__(self, pool: FairPool, owner: str, patience: float | None) -> None:
        self.ctx: RequestContext | None = None
        self.users = 0
        self.expiry: asyncio.TimerHandle | None = None
        self._pool, self._owner = pool, owner
        self._patience = patience
        self._lingering: set[asyncio.Future[Any]] = set()

    async def run(self, call: Callable[[Executor], Coroutine[Any, Any, T]]) -> T:
        """Run a call, once those that were cancelled or timed out before it have really ended."""
        await self.settle()
        threads = _Threads(self._pool, self._owner)
        # In its own task it is cancelled once. The SDK's scope would cut short its clean-up too.
        task = asyncio.create_task(call(threads))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            running = [asyncio.wrap_future(job) for job in threads.jobs if not job.done()]
            if running or not task.done():
                end = asyncio.gather(task, *running, return_exceptions=True)
                self._lingering.add(end)
                end.add_done_callback(self._lingering.discard)
        if task.cancelled():
            raise MCPError(types.INTERNAL_ERROR, "The tool was cancelled; outcome unknown.")
        return task.result()

    async def settle(self) -> None:
        if earlier := set(self._lingering):
            await asyncio.wait(earlier, timeout=self._patience)
            self._lingering -= earlier


class Clients:
    """A bounded table. When it is full it refuses a newcomer: evicting would reset a limit.

    Args:
        new_context: Makes a client's context from its owner.
        limit: The most contexts at once.
        ttl: Seconds for which an idle client is kept.
        patience: Seconds that a call waits for its client's abandoned calls. `None` is for ever.
    """

    def __init__(
        self,
        new_context: Callable[[str], RequestContext],
        limit: int,
        ttl: float | None,
        patience: float | None,
    ) -> None:
        self._new_context = new_context
        self._limit = limit
        self._ttl = ttl
        self._patience = patience
        self._pool = FairPool(MAX_THREADS, "ringfence-served")
        self._table: dict[Key, Client] = {}
        self._contexts = 0

    @contextmanager
    def hold(self, key: Key) -> Iterator[Client]:
        """Keep a client from expiring."""
        client = self._table.setdefault(key, Client(self._pool, key.owner, self._patience))
        client.users += 1
        if client.expiry is not None:
            client.expiry.cancel()
        try:
            yield client
        finally:
            client.users -= 1
            if not client.users and self._table.get(key) is client:
                if client.ctx is None:
                    del self._table[key]
                elif self._ttl is not None:
                    loop = asyncio.get_running_loop()
                    client.expiry = loop.call_later(self._ttl, self.drop, key, context=Context())

    @contextmanager
    def enter(self, key: Key) -> Iterator[tuple[Client, RequestContext]]:
        """Hold a client, and make its context current."""
        with self.hold(key) as client:
            if client.ctx is None:
                if self._contexts >= self._limit:
                    raise MCPError(
                        types.INTERNAL_ERROR,
                        "The server has all the clients that it takes. Try again later, or raise "
                        "its max_clients.",
                    )
                client.ctx = inner.claim(self._new_context(key.owner), key.owner, named=False)
                self._contexts += 1
            with client.ctx.bind() as ctx:
                yield client, ctx

    def drop(self, key: Key) -> None:
        """Forget a client, and close its context."""
        if ctx := self._remove(key):
            with _logged():
                ctx.close()

    async def aclose(self) -> None:
        async def close(settled: Awaitable[None], key: Key) -> None:
            await settled
            if ctx := self._remove(key):
                with _logged():
                    await ctx.aclose()

        await asyncio.gather(*[close(each.settle(), key) for key, each in self._table.items()])
        self._pool.shutdown(wait=False)

    def _remove(self, key: Key) -> RequestContext | None:
        client = self._table.pop(key, None)
        if client is None or client.ctx is None:
            return None
        if client.expiry is not None:
            client.expiry.cancel()
        self._contexts -= 1
        return client.ctx


@contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("Closing an MCP client's context failed")
