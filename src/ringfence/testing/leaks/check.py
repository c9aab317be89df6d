"""`check_isolation`: run a function as several requests, and see what passes between them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterable
from concurrent.futures import Future
from contextvars import Context
from inspect import isawaitable, iscoroutine, iscoroutinefunction
from random import Random
from threading import Barrier, Event, Thread
from typing import Any, TypeAlias, TypeVar

from ringfence._runtime.checks import check_limit
from ringfence._runtime.loops import call_in
from ringfence._runtime.substitute import empty_context
from ringfence.context import RequestContext
from ringfence.context.inner import current
from ringfence.errors import IsolationError, LimitError, UsageError
from ringfence.testing.leaks.interleave import ReplayLoop, shuffled, stumble
from ringfence.testing.leaks.markers import MODEL_PREFIX, Marker, new_check
from ringfence.testing.leaks.verdict import Outcome, findings, report
from ringfence.testing.objects import untraced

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

    Each request has unique markers as its owner, document and model. The check has a thread and an
    event loop of its own, so it can be called from a sync or an async test.

    Args:
        work: Sync, which runs on threads, or async, which runs on tasks. It should use its context
            as your application does, and return what the request would get back.
        requests: How many run at once, from 2 to 1,000.
        seed: Decides the order of tasks and timers. The same seed replays it.
        threads: Give each async request a thread and an event loop of its own.
        allow: Dotted names of stores or attributes that are shared on purpose, or of whole modules.
        timeout: Seconds to wait for the requests.

    Raises:
        IsolationError: A result holds another request's marker, or a module global, a class
            attribute or a default argument still leads to one. If nothing leaked, what `work`
            raised is passed on.
        LimitError: The requests did not end in time.
    """
    __tracebackhide__ = True
    check = _Check(work, requests, seed, threads, allow, timeout)
    loop, ended = ReplayLoop(seed), Event()

    def run() -> None:
        __tracebackhide__ = True
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            try:
                outcomes = runner.run(check.interleave())
            finally:
                ended.set()
            # Before the loop closes: a worker task that a request left behind is a holder too.
            check.judge(outcomes)

    # Timed from outside: a lock held across an `await` stops the loop, and its timers with it.
    verdict = _spawn(run)
    try:
        if not ended.wait(timeout):
            raise check.late()
        if (error := verdict.exception()) is not None:
            raise error
    finally:
        call_in(loop, lambda: [task.cancel() for task in asyncio.all_tasks(loop)])
        check.close()


async def acheck_isolation(
    work: Work,
    *,
    requests: int = 8,
    seed: int = 0,
    threads: bool = False,
    allow: Iterable[str] = (),
    timeout: float | None = 60.0,
) -> None:
    """`check_isolation` on the running event loop, for work that is tied to it or to its thread.

    That loop keeps real time, so the seed cannot replay the order of timers. `timeout` cannot end
    work that blocks it.
    """
    __tracebackhide__ = True
    check = _Check(work, requests, seed, threads, allow, timeout)
    try:
        try:
            outcomes = await asyncio.wait_for(check.interleave(), timeout)
        except TimeoutError:
            raise check.late() from None
        check.judge(outcomes)
    finally:
        check.close()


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
        several = isinstance(allow, Iterable) and not isinstance(allow, str)
        self._allow: tuple[Any, ...] = tuple(allow) if several else (allow,)
        if not all(isinstance(name, str) and name for name in self._allow):
            raise UsageError("allow takes names, not objects. Write allow=['app.store'].")
        self._work, self._seed, self._threads, self._timeout = work, seed, threads, timeout
        self._id, self._closed = new_check(), Event()
        self._contexts = [
            RequestContext(
                owner=str(Marker(self._id, number, "owner")),
                document=str(Marker(self._id, number, "document")),
                model=MODEL_PREFIX + str(Marker(self._id, number, "model")),
            )
            for number in range(1, requests + 1)
        ]

    def close(self) -> None:
        self._closed.set()
        for ctx in self._contexts:
            ctx.close()

    def late(self) -> LimitError:
        return LimitError(
            f"The requests did not end in {self._timeout:g} s, with seed {self._seed}. Look for a "
            "deadlock, such as a thread's lock held across an `await`, or raise timeout=. If the "
            "work needs the test's own event loop, use `await acheck_isolation(...)`."
        )

    def judge(self, outcomes: list[Outcome]) -> None:
        """Raise what there is to report."""
        __tracebackhide__ = True
        first = next((o.error for o in outcomes if o.error is not None), None)
        if found := untraced(findings, self._id, self._work, outcomes, self._allow):
            raise IsolationError(report(found, len(outcomes), self._seed)) from first
        if first is not None:
            first.add_note(f"Raised in check_isolation, with seed {self._seed}.")
            raise first

    async def interleave(self) -> list[Outcome]:
        # Empty, so that no request sees the test's own variables, or another's.
        requests = [(ctx, empty_context()) for ctx in self._contexts]
        if self._threads or not iscoroutinefunction(self._work):
            gate = Barrier(len(requests))
            # They outlive their work, as a pool's do, so that what a threading.local keeps is seen.
            threads = [
                _spawn(scope.run, self._on_thread, ctx, gate, until=self._closed)
                for ctx, scope in requests
            ]
            # All of them: a lambda may return a coroutine, and those must start together.
            begun = await asyncio.gather(*map(asyncio.wrap_future, threads))
        else:
            begun = [scope.run(self._begin, ctx) for ctx, scope in requests]
        random = Random(self._seed)  # noqa: S311
        pairs = zip(requests, begun, strict=True)
        return await asyncio.gather(*(_task(*request, o, random) for request, o in pairs))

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


def _task(
    ctx: RequestContext, scope: Context, begun: Outcome, random: Random
) -> Awaitable[Outcome]:
    rest = _finish(ctx, begun)
    task = asyncio.create_task(shuffled(rest, random), context=scope)
    # A timeout may cancel it before its first step, and Python would warn of both.
    task.add_done_callback(lambda _: rest.close())
    if iscoroutine(begun.value):
        task.add_done_callback(lambda _: begun.value.close())
    return task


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


def _spawn(fn: Callable[..., T], *args: Any, until: Event | None = None) -> Future[T]:
    """Run on a daemon thread. A pool's would keep the process alive after a deadlock."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        __tracebackhide__ = True
        try:
            future.set_result(fn(*args))
        except BaseException as error:
            future.set_exception(error)
        if until is not None:
            until.wait()

    Thread(target=run, name="ringfence-check", daemon=True).start()
    return future
