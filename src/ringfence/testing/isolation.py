"""`check_isolation`: run a function as several requests, and see what passes between them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import Context
from inspect import isawaitable, iscoroutine, iscoroutinefunction
from random import Random
from threading import Barrier, Event, Thread
from typing import Any, TypeAlias, TypeVar

from ringfence.context import RequestContext
from ringfence.context.budget import check_limit
from ringfence.context.crossing import call_in, running_loop
from ringfence.context.current import current
from ringfence.errors import IsolationError, LimitError, UsageError
from ringfence.testing.interleave import ReplayLoop, shuffled, stumble
from ringfence.testing.markers import Marker, new_check
from ringfence.testing.verdict import Outcome, findings, report

T = TypeVar("T")
Work: TypeAlias = Callable[[RequestContext], object]
MAX_REQUESTS = 1000


def check_isolation(
    work: Work,
    *,
    requests: int = 8,
    seed: int = 0,
    threads: bool = False,
    allow: Iterable[str] = (),
    timeout: float | None = 60.0,
) -> None:
    """Run `work(ctx)` as several interleaved requests, and fail if their state does not stay apart.

    Each request has unique markers as its owner, document and model. The check has an event loop of
    its own, so it can be called from a sync or an async test.

    Args:
        work: Sync, which runs on threads, or async, which runs on tasks. It should use its context
            as your application does, and return what the request would get back.
        requests: How many run at once.
        seed: Decides the interleaving of tasks. The same seed replays it.
        threads: Give each async request a thread and an event loop of its own.
        allow: Dotted names of stores that are shared on purpose, or of whole modules.
        timeout: Seconds to wait for the requests.

    Raises:
        IsolationError: A result holds another request's marker, or a module global, a class
            attribute or a default argument still leads to one. If nothing leaked, what `work`
            raised is passed on.
    """
    __tracebackhide__ = True
    check = _Check(work, requests, seed, threads, allow, timeout)

    def run() -> None:
        __tracebackhide__ = True
        with asyncio.Runner(loop_factory=lambda: ReplayLoop(seed)) as runner:
            runner.run(check.run())

    return run() if running_loop() is None else _spawn(run).result()


async def acheck_isolation(
    work: Work,
    *,
    requests: int = 8,
    seed: int = 0,
    threads: bool = False,
    allow: Iterable[str] = (),
    timeout: float | None = 60.0,
) -> None:
    """`check_isolation` on the running event loop, for work that uses a client or server on it.

    That loop keeps real time, so the seed cannot replay the order of timers.
    """
    __tracebackhide__ = True
    await _Check(work, requests, seed, threads, allow, timeout).run()


class _Check:
    def __init__(
        self,
        work: Work,
        requests: int,
        seed: int,
        threads: bool,
        allow: Iterable[str],
        timeout: float | None,
    ) -> None:
        if not callable(work):
            if iscoroutine(work):
                work.close()
            raise UsageError("work must be a function that takes a context. Pass it uncalled.")
        if type(requests) is not int or not 2 <= requests <= MAX_REQUESTS:
            raise UsageError(f"requests is {requests!r:.40}. Use 2 to {MAX_REQUESTS:,}.")
        if type(seed) is not int:
            raise UsageError(f"seed is {seed!r:.40}. Use a whole number.")
        check_limit("timeout", timeout, whole=False)
        self._allow = (allow,) if isinstance(allow, str) else tuple(allow)
        if not all(isinstance(name, str) and name for name in self._allow):
            raise UsageError("allow takes names, not objects. Write allow=['app.store'].")
        self._work, self._seed, self._threads, self._timeout = work, seed, threads, timeout
        self._id = new_check()
        self._contexts = [
            RequestContext(
                owner=str(Marker(self._id, number, "owner")),
                document=str(Marker(self._id, number, "document")),
                model=f"marker:{Marker(self._id, number, 'model')}",  # An agent passes over it.
            )
            for number in range(1, requests + 1)
        ]

    async def run(self) -> None:
        """Run the requests, and raise what there is to report."""
        __tracebackhide__ = True
        try:
            async with _real_timeout(self._timeout):
                outcomes = await self._interleave()
        except TimeoutError:
            raise LimitError(
                f"The requests did not end in {self._timeout:g} s, with seed {self._seed}. Look "
                "for a deadlock, or raise timeout=. If the work needs the test's own event loop, "
                "use `await acheck_isolation(...)`."
            ) from None
        finally:
            for ctx in self._contexts:
                ctx.close()
        first = next((o.error for o in outcomes if o.error is not None), None)
        # While the loop still runs: a worker task that a request left behind is a holder too.
        if found := findings(self._id, self._work, outcomes, self._allow):
            raise IsolationError(report(found, len(outcomes), self._seed)) from first
        if first is not None:
            first.add_note(f"Raised in check_isolation, with seed {self._seed}.")
            raise first

    async def _interleave(self) -> list[Outcome]:
        # Empty, so that no request sees the test's own variables, or another's.
        requests = [(ctx, Context()) for ctx in self._contexts]
        if self._threads or not iscoroutinefunction(self._work):
            gate = Barrier(len(requests))
            threads = [_spawn(scope.run, self._on_thread, ctx, gate) for ctx, scope in requests]
            # All of them: a lambda may return a coroutine, and those must start together.
            begun = await asyncio.gather(*map(asyncio.wrap_future, threads))
        else:
            begun = [scope.run(self._begin, ctx) for ctx, scope in requests]
        random = Random(self._seed)  # noqa: S311
        return await asyncio.gather(
            *(
                asyncio.create_task(shuffled(_finish(ctx, outcome), random), context=scope)
                for (ctx, scope), outcome in zip(requests, begun, strict=True)
            )
        )

    def _begin(self, ctx: RequestContext) -> Outcome:
        current.set(ctx)
        try:
            value = self._work(ctx)
            if isinstance(value, Generator | AsyncIterable):
                raise UsageError("work returned a stream that nobody reads. Return its items.")
            return Outcome(value, None)
        except BaseException as error:  # pytest.fail() raises no Exception.
            return Outcome(None, error)

    def _on_thread(self, ctx: RequestContext, gate: Barrier) -> Outcome:
        gate.wait()
        stumble(Random())  # noqa: S311
        outcome = self._begin(ctx)
        if not isawaitable(outcome.value):
            ctx.close()
        elif self._threads:
            return asyncio.run(_finish(ctx, outcome))
        return outcome


async def _finish(ctx: RequestContext, outcome: Outcome) -> Outcome:
    try:
        try:
            return Outcome(await outcome.value, None) if isawaitable(outcome.value) else outcome
        finally:
            await ctx.aclose()
    except (asyncio.CancelledError, GeneratorExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        return Outcome(None, error)


@asynccontextmanager
async def _real_timeout(seconds: float | None) -> AsyncIterator[None]:
    """Timed by a thread, since the replay loop's clock hardly moves while tasks spin."""
    loop, ended = asyncio.get_running_loop(), Event()
    async with asyncio.timeout(None) as timeout:

        def expire() -> None:
            if not ended.is_set():
                timeout.reschedule(0)

        def watch() -> None:
            if not ended.wait(seconds):
                call_in(loop, expire)

        _spawn(watch)
        try:
            yield
        finally:
            ended.set()


def _spawn(fn: Callable[..., T], *args: Any) -> Future[T]:
    """Run on a daemon thread. A pool's would keep the process alive after a deadlock."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(fn(*args))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name="ringfence-check", daemon=True).start()
    return future
