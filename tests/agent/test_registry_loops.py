"""The user's own loop in a registry, and ids of the application's choice."""

import asyncio
import threading
from datetime import date

import pytest

from ringfence import Budget, Conversation, RequestContext, RunRegistry, current_context
from ringfence.errors import ConflictError, NotFoundError, Refused, UsageError
from tests.agent.test_registry import QUICK, Gated


@pytest.fixture
def ada():
    return RequestContext(owner="ada")


async def forever(ctx, prompt):
    yield prompt
    await asyncio.Event().wait()


async def test_text_and_data_become_events_that_nobody_can_change(ada):
    async def loop(ctx, prompt):
        assert current_context() is ctx
        ctx.document, step = "d1", {"n": [1], "on": date(2026, 1, 2), "x": float("nan")}
        yield prompt
        yield step
        step["n"].append(2)
        yield None
        yield "!"

    runs = RunRegistry()
    result = await runs.start(loop, "hi", ctx=ada, id="s").result()
    assert (result.output, result.document, ada.document) == ("hi!", "d1", None)
    for _ in range(2):
        events = [event async for event in runs.events(ada, "s")]
        assert [e.type for e in events] == ["text", "data", "data", "text", "done"]
        assert events[1].to_dict()["data"] == {"n": [1], "on": "2026-01-02", "x": None}
        events[1].data["n"].clear()


@pytest.mark.parametrize("what", [forever, Gated().agent])
async def test_an_id_is_its_owners_and_is_free_again_after_the_end(ada, what):
    async with RunRegistry() as runs:
        bob = RequestContext(owner="bob")
        first, other = (runs.start(what, "hi", ctx=ctx, id="s") for ctx in (ada, bob))
        with pytest.raises(ConflictError, match="still going"):
            runs.start(what, "hi", ctx=ada, id="s")
        assert (runs.get(ada, "s"), runs.get(bob, "s"), first.done) == (first, other, False)
        await runs.cancel(ada, "s").result()
        assert runs.start(QUICK, "hi", ctx=ada, id="s") is runs.get(ada, "s")
        assert not other.done


@pytest.mark.parametrize("timeout", [None, 0.05])
async def test_a_loop_stops_even_if_it_catches_its_cancellation(timeout):
    closed = []

    async def stubborn(ctx, prompt):
        try:
            yield "a"
            while True:
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    yield "b"
        finally:
            closed.append(True)

    runs, ctx = RunRegistry(), RequestContext(budget=Budget(timeout=timeout))
    run = runs.start(stubborn, "", ctx=ctx)
    await anext(runs.events(ctx, run.id))
    if timeout is None:
        await asyncio.to_thread(runs.cancel, ctx, run.id)
    result = await run.result()
    reason = "timeout" if timeout else "cancelled"
    assert (result.stop_reason, result.text, closed) == (reason, "ab", [True])


async def test_a_loop_that_never_waits_can_be_read_and_cancelled(ada):
    async def busy(ctx, prompt):
        for number in range(100_000):
            yield number

    runs = RunRegistry()
    run = runs.start(busy, "", ctx=ada)
    assert (await anext(runs.events(ada, run.id))).data == 0
    assert (await runs.cancel(ada, run.id).result()).stop_reason == "cancelled"


async def test_a_loop_that_fails_or_refuses_keeps_its_text(ada):
    async def loop(ctx, last):
        yield "so far"
        if isinstance(last, Exception):
            raise last
        yield last

    runs = RunRegistry()
    refused = await runs.start(loop, Refused("Not that."), ctx=ada).result()
    assert (refused.text, refused.problem.message) == ("so far", "Not that.")
    for last, kind in [(KeyError("secret"), KeyError), (object(), UsageError)]:
        with pytest.raises(kind):
            await runs.start(loop, last, ctx=ada, id="s").result()
        *_, done = [event.to_dict() async for event in runs.events(ada, "s")]
        assert (done["text"], done["result"]["problem"]["code"]) == ("so far", "internal")


async def test_what_cannot_be_run_is_refused_at_the_call(ada):
    async def no_yield(ctx, prompt):
        return prompt

    runs = RunRegistry()
    cases = [
        (no_yield, {}, "yield"),
        (lambda ctx, prompt: iter("ab"), {}, "yield"),
        (forever(ada, ""), {}, "loop itself"),
        (forever, {"conversation": Conversation()}, "history"),
        *((forever, {"id": id}, "1 to 200") for id in ("", 7, "x" * 201)),
    ]
    for loop, options, words in cases:
        with pytest.raises(UsageError, match=words):
            runs.start(loop, "hi", ctx=ada, **{"id": "s"} | options)
    with pytest.raises(NotFoundError):
        runs.get(ada, "s")


def test_a_sync_callers_run_that_blocks_stalls_no_other_and_its_thread_ends():
    both, threads = threading.Barrier(2, timeout=20), []

    async def blocking(ctx, prompt):
        threads.append(threading.current_thread())
        yield str(both.wait())

    runs = RunRegistry()
    started = [runs.start(blocking, "") for _ in range(2)]
    assert {asyncio.run(run.result()).output for run in started} == {"0", "1"}
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()
