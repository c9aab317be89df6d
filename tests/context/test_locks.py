"""Locks whose races need no GIL to show. Each operation must wait while its lock is held."""

from contextvars import Context

import pytest

from ringfence import PromptCache, RequestContext, active_document
from ringfence.context import CallRecord, inner
from ringfence.context.budget import MAX_CALL_RECORDS
from ringfence.context.builds import Build
from ringfence.context.keys import Key
from ringfence.tools.queue import Ticket, TurnQueue
from tests.context.kit import waits_for


def step(coroutine):
    """Run a coroutine that never suspends."""
    with pytest.raises(StopIteration):
        coroutine.send(None)


@pytest.mark.parametrize(
    "use",
    [
        lambda ctx: ctx.on_close(int),
        lambda ctx: ctx.__enter__(),
        lambda ctx: ctx._adopt(RequestContext()),
        lambda ctx: ctx._close_if_bare(),
        lambda ctx: inner.claim(ctx, None),
        lambda ctx: ctx._write_lock,
    ],
)
def test_opening_and_closing(use):
    ctx = RequestContext()
    assert waits_for(ctx._lock, lambda: use(ctx))


def test_each_step_of_winding_down(monkeypatch):
    monkeypatch.setattr(RequestContext, "_close_if_bare", lambda *_, **__: False)
    ctx = RequestContext()
    ctx.on_close(int)
    ctx.on_close(int)
    Context().run(next, steps := ctx._wind_down())
    assert waits_for(ctx._lock, lambda: next(steps))
    assert waits_for(ctx._lock, lambda: list(ctx._wind_down()))
    steps.close()


def test_overriding_and_taking_a_snapshot():
    ctx = RequestContext()
    assert waits_for(ctx._write_lock, active_document.override("d", ctx=ctx).__enter__)
    assert waits_for(ctx._write_lock, ctx.snapshot)


@pytest.mark.parametrize(
    "use",
    [
        lambda ctx: ctx.usage,
        lambda ctx: ctx.remaining,
        lambda ctx: ctx._meter.charge(1, 1, 0, None),
        lambda ctx: ctx._meter.return_turn(),
        lambda ctx: [ctx._meter.record(CallRecord("t", "ok")) for _ in range(MAX_CALL_RECORDS + 1)],
        lambda ctx: TurnQueue.of(ctx, "tool"),
    ],
)
def test_a_childs_account(use):
    ctx = RequestContext()
    child = ctx.child()
    assert waits_for(ctx._meter.lock, lambda: use(child))


@pytest.mark.parametrize(
    "use",
    [
        lambda cache: cache.stats,
        lambda cache: cache.get_or_build(str, "known"),
        lambda cache: cache.invalidate(str, "known"),
        lambda cache: cache.clear(),
        lambda cache: cache._finish(Build(cache, Key((), 0, 0), None), "text"),
        lambda cache: cache._fail(Build(cache, Key((), 0, 0), None), OSError()),
    ],
)
def test_the_cache(use):
    cache = PromptCache()
    cache.get_or_build(str, "known")
    assert waits_for(cache._lock, lambda: use(cache))


def test_a_queue_of_calls():
    queue = TurnQueue()
    assert waits_for(queue._lock, lambda: step(queue.enter(0)))
    assert waits_for(queue._lock, lambda: queue.is_held_by((Ticket(),)))
    assert waits_for(queue._lock, lambda: queue.leave(queue._waiting[0]))
