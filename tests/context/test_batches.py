import asyncio
import gc
import itertools
import sqlite3
import subprocess
import sys
import threading
import weakref

import pytest

from ringfence import (
    Agent,
    Budget,
    RequestContext,
    ToolCall,
    Usage,
    active_document,
    current_context,
    fan_out,
    tool,
)
from ringfence.errors import ContextClosedError, LimitError, UsageError
from ringfence.models import ScriptedModel


async def double(ctx, n):
    return n * 2


async def source(items):
    for item in items:
        await asyncio.sleep(0)
        yield item


def read_sync(batch, count=None):
    with batch:
        return list(itertools.islice(batch, count))


def read_async(batch, count=None):
    async def main():
        ended = []
        async with batch:
            async for done in batch:
                ended.append(done)
                if len(ended) == count:
                    break
        return ended

    return asyncio.run(main())


@pytest.fixture(params=[read_sync, read_async])
def read(request):
    return request.param


@pytest.mark.parametrize("kind", ["async", "sync", "lambda"])
@pytest.mark.parametrize("items", [iter, source])
def test_each_item_has_its_own_context_budget_and_error(read, kind, items):
    agent = Agent(model=ScriptedModel([ToolCall("missing")] * 5))

    def begin(ctx, n):
        assert (current_context(), ctx.owner, ctx.document) == (ctx, "ada", "start")
        ctx.document = f"doc-{n}"

    def end(result, n):
        return result.document if n % 3 else 1 / 0

    async def work(ctx, n):
        begin(ctx, n)
        return end(await agent.run("Go"), n)

    def sync_work(ctx, n):
        begin(ctx, n)
        return end(agent.run_sync("Go"), n)

    fn = {"async": work, "sync": sync_work, "lambda": lambda ctx, n: work(ctx, n)}[kind]
    with RequestContext(owner="ada", document="start") as ctx:
        ended = read(fan_out(fn, items(range(9)), concurrency=4, budget=Budget(max_turns=2)))
        assert ctx.document == "start"
    assert {d.item: d.value or type(d.error) for d in ended} == {
        n: f"doc-{n}" if n % 3 else ZeroDivisionError for n in range(9)
    }
    assert {done.usage.turns for done in ended} == {2}
    assert sum((done.usage for done in ended), Usage()) == ctx.usage


def test_they_run_at_once_and_come_in_the_order_in_which_they_end(read):
    turns = [asyncio.Event() for _ in range(4)]

    async def work(ctx, n):
        if n < 3:
            await turns[n + 1].wait()
        turns[n].set()

    assert [done.item for done in read(fan_out(work, range(4), concurrency=4))] == [3, 2, 1, 0]


@pytest.mark.parametrize("items", [iter, source])
def test_items_are_taken_only_as_there_is_room(read, items):
    counter = itertools.count()
    assert len(read(fan_out(double, items(counter), concurrency=3), 10)) == 10
    assert next(counter) <= 12


def test_leaving_cancels_the_rest_and_waits_for_them(read):
    cleaned = []

    async def work(ctx, n):
        try:
            await asyncio.sleep(n and 600)
        finally:
            await asyncio.sleep(0)
            cleaned.append(ctx)

    with RequestContext():
        read(fan_out(work, range(100), concurrency=3), 1)
        assert [ctx.closed for ctx in cleaned] == [True] * 3


def test_leaving_stops_the_run_on_a_thread_and_drops_a_late_coroutine(read):
    both, reasons = threading.Barrier(3), []

    async def hang():
        await asyncio.to_thread(both.wait, 10)
        await asyncio.sleep(600)

    agent = Agent(tools=[hang], model=ScriptedModel([ToolCall("hang")]))

    def work(ctx, n):
        if n == 0:
            return both.wait(10)
        reasons.append(agent.run_sync("Go").stop_reason)
        return double(ctx, n) if n == 1 else None

    read(fan_out(work, range(3)), 1)
    assert reasons == ["cancelled"] * 2


def test_a_limit_for_each_run_holds_for_each_item(read):
    @tool(max_calls=1, per="run")
    async def look() -> str:
        return "found"

    async def work(ctx, n):
        await look.invoke(ctx, {})
        await look.invoke(ctx, {})

    with RequestContext() as ctx:
        read(fan_out(work, range(5)))
    assert [call.status for call in ctx.calls].count("ok") == 5


@pytest.mark.parametrize("items", [iter, source])
def test_a_source_that_fails_loses_no_item(items):
    ended = []
    batch = fan_out(double, items(6 // n for n in (3, 2, 0)))
    with batch, pytest.raises(ZeroDivisionError):
        ended.extend(done.value for done in batch)
    assert sorted(ended) == [4, 6]


async def test_a_slow_source_holds_nothing_back():
    async def slow():
        yield 1
        await asyncio.sleep(600)

    async with fan_out(double, slow()) as batch:
        assert (await anext(batch)).value == 2


def test_what_is_tied_to_a_thread_stays_on_it():
    def work(ctx, row):
        ctx.on_close(sqlite3.connect(":memory:").close)
        return row[0]

    rows = sqlite3.connect(":memory:").execute("values (1), (2), (3)")
    assert {done.value for done in read_sync(fan_out(work, rows, concurrency=1))} == {1, 2, 3}


def test_sync_batches_use_the_threads_own_loop():
    async def which(ctx, _):
        return asyncio.get_running_loop()

    assert len({read_sync(fan_out(which, [0]))[0].value for _ in range(2)}) == 1


async def test_what_the_reader_sets_reaches_no_item():
    async def work(ctx, n):
        return ctx.document

    with RequestContext(document="other"), active_document.override("start"):
        async with fan_out(work, range(3), concurrency=1) as batch:
            async for done in batch:
                assert done.value == "start"
                active_document.set("the reader's")


def test_an_item_that_was_read_is_let_go():
    class Item:
        pass

    alive = weakref.WeakSet()

    async def work(ctx, item):
        alive.update([item, ctx])

    with RequestContext(), fan_out(work, (Item() for _ in range(200)), concurrency=2) as batch:
        assert sum(1 for _ in batch) == 200
        gc.collect()
        assert len(alive) <= 4


def test_only_an_exit_stops_the_batch(read):
    async def cancelled(ctx, n):
        raise asyncio.CancelledError

    def interrupted():
        yield 1
        raise KeyboardInterrupt

    assert isinstance(read(fan_out(cancelled, [1]))[0].error, asyncio.CancelledError)
    assert isinstance(read(fan_out(lambda *_: next(iter(())), [1]))[0].error, RuntimeError)
    with pytest.raises(SystemExit):
        read(fan_out(lambda *_: sys.exit(), [1]))
    with pytest.raises(KeyboardInterrupt):
        read(fan_out(double, interrupted()))


def test_it_ends_with_its_request(read):
    ctx = RequestContext()
    with pytest.raises(ContextClosedError):
        read(fan_out(lambda *_: ctx.close(), itertools.count(), ctx=ctx))


def test_nesting_too_deep_is_the_batchs_error(read):
    ctx = RequestContext()
    for _ in range(62):
        ctx = ctx.child()
    with pytest.raises(LimitError):
        read(fan_out(double, [1], ctx=ctx))


def test_a_batch_that_a_generator_holds_open_lets_the_program_end():
    code = """
from ringfence import fan_out
def results():
    with fan_out(lambda ctx, n: n, range(100), concurrency=1) as batch:
        yield from batch
print(next(held := results()).value)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("0\n", "")


def twice():
    read_sync(batch := fan_out(double, []))
    read_sync(batch)


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: fan_out([1], double), "work is"),
        (lambda: fan_out(source, [1]), "no yield"),
        (lambda: fan_out(double, "text"), "in a list"),
        (lambda: fan_out(double, 3), "iterable"),
        (lambda: fan_out(double, [], concurrency=0), "concurrency"),
        (lambda: fan_out(double, [], concurrency=None), "concurrency"),
        (lambda: fan_out(double, [], budget=5), "Budget"),
        (lambda: fan_out(double, [], ctx="ada"), "RequestContext"),
        (lambda: list(fan_out(double, [1])), "inside its block"),
        (twice, "once"),
    ],
)
def test_a_mistake_names_its_fix(mistake, fix):
    with pytest.raises(UsageError, match=fix):
        mistake()
