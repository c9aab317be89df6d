import asyncio
import contextvars
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

import pytest

from ringfence import Budget, RequestContext, ToolCall, ToolError, current_context, tool
from ringfence._runtime.loops import run_blocking
from ringfence.context.budget import Meter
from ringfence.errors import ContextClosedError
from ringfence.tools.queue import TurnQueue
from tests.context.kit import finishes
from tests.support import Overlap, in_threads


def statuses(ctx):
    return [call.status for call in ctx.calls]


async def attempt(call):
    try:
        return await call
    except ToolError as error:
        return str(error)


@tool(max_calls=1)
async def once(n: int = 0):
    return 1 / n


async def test_bad_arguments_take_no_slot_and_a_started_call_keeps_its_slot():
    ctx = RequestContext()
    assert "Bad arguments" in await attempt(once.invoke(ctx, {"n": "x"}))
    with pytest.raises(ZeroDivisionError):
        await once.invoke(ctx.child())
    assert "limit of 1" in await attempt(once.invoke(ctx.fork(), {"n": 1}))
    assert statuses(ctx) == ["error", "error", "skipped"]
    assert await once.invoke(RequestContext(), {"n": 1}) == 1


@pytest.mark.parametrize(
    ("check", "take"),
    [
        ("refusal", lambda meter: meter.take_call("t", None) is None),
        ("_used_up", lambda meter: meter.take_turn() is None),
    ],
)
def test_two_threads_cannot_both_take_the_last_slot(monkeypatch, check, take):
    overlap, original = Overlap(), getattr(Meter, check)
    monkeypatch.setattr(Meter, check, lambda *args: (original(*args), overlap.meet())[0])
    meter = RequestContext(budget=Budget(max_turns=1, max_tool_calls=1))._meter
    assert sorted(in_threads(lambda: take(meter), lambda: take(meter))) == [False, True]


def test_two_threads_cannot_both_take_a_service_slot():
    overlap, meter = Overlap(), RequestContext()._meter

    class Limit(int):
        def __le__(self, taken):
            overlap.meet()
            return int(self) <= taken

    assert sorted(in_threads(*[lambda: meter.take_slot("key", Limit(1))] * 2)) == [False, True]


async def test_the_record_of_calls_is_bounded():
    ctx = RequestContext()
    for _ in range(1001):
        await attempt(once.invoke(ctx, {"n": 1}))
    assert statuses(ctx) == ["skipped"] * 1000


async def test_no_call_starts_after_the_deadline_or_the_close():
    assert "time is up" in await attempt(once.invoke(RequestContext(budget=Budget(timeout=0))))
    with RequestContext() as ctx:
        ctx.close()
        with pytest.raises(ContextClosedError):
            await once.invoke(ctx, {"n": 1})


async def test_min_interval_spaces_the_starts_but_lets_calls_overlap():
    starts, all_in = [], asyncio.Barrier(3)

    @tool(min_interval=0.03)
    async def paced(n: int):
        starts.append((n, monotonic()))
        await all_in.wait()

    ctx, began = RequestContext(), monotonic()
    await asyncio.gather(*(paced.invoke(ctx, {"n": n}) for n in range(3)))
    assert [n for n, _ in starts] == [0, 1, 2]
    assert all(when - began >= n * 0.029 for n, when in starts)


async def test_serial_calls_run_in_arrival_order_and_a_cancelled_one_drops_out():
    log, release = [], asyncio.Event()

    @tool(serial=True)
    async def step(n: int):
        log.append(n)
        await release.wait()
        await asyncio.sleep(0)
        log.append(n)

    ctx = RequestContext()
    tasks = [asyncio.create_task(step.invoke(ctx.child(), {"n": n})) for n in range(4)]
    await asyncio.sleep(0)
    tasks[1].cancel()
    await asyncio.wait([tasks.pop(1)])
    release.set()
    await asyncio.gather(*tasks)
    assert log == [0, 0, 2, 2, 3, 3]
    assert statuses(ctx) == ["cancelled", "ok", "ok", "ok"]


@pytest.mark.parametrize("same_request", [True, False])
def test_serial_holds_across_event_loops_but_not_across_requests(same_request):
    ctx, inside, peak = RequestContext(), [], []
    second_in = Overlap() if same_request else None
    both = threading.Barrier(2)

    @tool(serial=True)
    def step():
        inside.append(1)
        second_in.meet() if second_in else both.wait(30)
        peak.append(len(inside))
        second_in or both.wait(30)
        inside.pop()

    in_threads(*[lambda: asyncio.run(step.invoke(ctx if same_request else RequestContext()))] * 2)
    assert max(peak) == (1 if same_request else 2)


async def test_a_queued_call_does_not_run_once_its_request_has_closed():
    ran = []

    @tool(serial=True)
    async def step(ctx: RequestContext):
        ran.append(1)
        await asyncio.sleep(0)
        ctx.close()

    ctx = RequestContext()
    _, second = await asyncio.gather(step.invoke(ctx), step.invoke(ctx), return_exceptions=True)
    assert (ran, type(second)) == ([1], ContextClosedError)


async def test_a_serial_tool_that_calls_itself_is_told_so():
    @tool(serial=True)
    async def nested(ctx: RequestContext):
        return await attempt(nested.invoke(ctx))

    assert "cannot call itself" in await nested.invoke(RequestContext())


def test_a_sync_tool_that_calls_itself_does_not_wait_for_its_own_pool():
    pool = ThreadPoolExecutor(1)

    @tool
    def nested(ctx: RequestContext, depth: int):
        return depth and 1 + asyncio.run(nested.invoke(ctx, {"depth": depth - 1}, executor=pool))

    assert asyncio.run(nested.invoke(RequestContext(), {"depth": 3}, executor=pool)) == 3


async def test_a_timeout_cancels_an_async_tool_but_its_own_timeout_error_is_its_own():
    async def wait(own: bool):
        if own:
            raise TimeoutError
        await asyncio.Future()

    ctx = RequestContext()
    assert "timed out" in await attempt(tool(wait, timeout=0.01).invoke(ctx, {"own": False}))
    with pytest.raises(TimeoutError):
        await tool(wait, timeout=60).invoke(ctx, {"own": True})


async def test_a_timed_out_thread_keeps_its_serial_turn_until_it_ends():
    release, log = threading.Event(), []

    def work(n: int):
        log.append(n)
        release.wait(30)
        log.append(n)

    ctx = RequestContext()
    hasty, patient = tool(work, serial=True, timeout=0.01), tool(work, serial=True)
    assert "outcome unknown" in await attempt(hasty.invoke(ctx, {"n": 1}))
    second = asyncio.create_task(patient.invoke(ctx, {"n": 2}))
    await asyncio.wait([second], timeout=0.1)
    release.set()
    await second
    assert log == [1, 1, 2, 2]


async def test_a_threads_timeout_starts_when_the_thread_does():
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release.wait, 30)
        quick = tool(lambda: "ran", name="quick", timeout=0.01)
        task = asyncio.create_task(attempt(quick.invoke(RequestContext(), executor=pool)))
        done, _ = await asyncio.wait([task], timeout=0.1)
        release.set()
        await task
    assert not done


async def test_a_sync_tool_runs_off_the_loop_in_the_context_and_may_return_an_awaitable():
    def where():
        return asyncio.sleep(0, (threading.get_ident(), current_context()))

    ctx = RequestContext()
    thread, seen = await tool(where).invoke(ctx)
    assert (thread != threading.get_ident(), seen) == (True, ctx)
    with pytest.raises(RuntimeError, match="StopIteration"):
        await tool(lambda: next(iter(())), name="empty").invoke(ctx)


@pytest.mark.parametrize("answer", [False, None, "no", 1])
async def test_only_a_plain_yes_approves(answer):
    asked, ctx = [], RequestContext()
    risky = tool(once.fn, needs_approval=True, max_calls=1)

    async def yes(ctx, call):
        asked.append(call)
        return True

    assert "denied" in await attempt(risky.invoke(ctx, {"n": 1}))
    assert "denied" in await attempt(risky.invoke(ctx, {"n": 1}, approve=lambda *_: answer))
    assert await risky.invoke(ctx, ToolCall("once", '{"n": 1}', "c1"), approve=yes) == 1
    assert "skipped" in await attempt(risky.invoke(ctx, {"n": 1}, approve=yes))
    assert asked == [ToolCall("once", {"n": 1}, "c1")]
    assert statuses(ctx) == ["denied", "denied", "ok", "skipped"]


async def test_an_approval_that_comes_after_the_close_runs_nothing():
    with pytest.raises(ContextClosedError):
        await tool(once.fn, needs_approval=True).invoke(
            RequestContext(), approve=lambda ctx, call: ctx.close() or True
        )


def test_a_call_does_not_queue_behind_an_event_loop_that_it_is_blocking():
    @tool(serial=True)
    async def step():
        await asyncio.sleep(0)

    async def scenario(ctx):
        first = asyncio.create_task(step.invoke(ctx))
        await asyncio.sleep(0)
        with pytest.raises(ToolError, match="await agent"):
            run_blocking(step.invoke(ctx))
        await first
        run_blocking(step.invoke(ctx))
        return statuses(ctx)

    assert finishes(lambda: asyncio.run(scenario(RequestContext()))) == ["error", "ok", "ok"]


def test_an_abandoned_call_may_be_collected_while_its_request_is_locked():
    @tool(serial=True)
    async def step():
        await asyncio.sleep(0)

    async def scenario(ctx):
        (abandoned := step.invoke(ctx)).send(None)
        with ctx._meter.lock, TurnQueue.of(ctx, "step")._lock:
            abandoned.close()  # As the garbage collector may, at any point.
        await step.invoke(ctx)
        return statuses(ctx)

    assert finishes(lambda: asyncio.run(scenario(RequestContext())))[-1] == "ok"


async def test_the_applications_executor_does_not_keep_the_request():
    class Inheriting(ThreadPoolExecutor):
        """Without the GIL, a new thread starts with a copy of its starter's context."""

        def submit(self, *job):
            inherited.append(dict(contextvars.copy_context()))
            return super().submit(*job)

    inherited, owner = [], tool(lambda: current_context().owner, name="owner")
    with Inheriting() as pool:
        assert await owner.invoke(RequestContext(owner="ada"), executor=pool) == "ada"
    assert inherited == [{}]


FORKING = """
import asyncio, os, time
from ringfence import RequestContext, tool

pid = tool(lambda: os.getpid(), name="pid")
call = lambda: asyncio.run(asyncio.wait_for(pid.invoke(RequestContext()), 10))
call()
time.sleep(0.05)  # The pool's thread goes idle.
if os.fork() == 0:
    os._exit(call() != os.getpid())
print(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork here.")
def test_a_sync_tool_that_has_run_still_runs_in_a_forked_process():
    ran = subprocess.run(
        [sys.executable, "-c", FORKING], capture_output=True, text=True, check=True
    )
    assert ran.stdout == "0\n"


@pytest.mark.parametrize("owners", [("ada", "bo"), (None, None)])
async def test_a_flood_of_blocked_threads_leaves_room_for_others(owners, monkeypatch):
    monkeypatch.setattr(sys.modules["ringfence.tools.tool"], "MAX_THREADS", 4)
    release, ran = threading.Event(), []

    @tool
    def work(n: int):
        ran.append(n)
        return n < 0 or release.wait(30)

    flooder, quiet = (RequestContext(owner=owner) for owner in owners)
    another = flooder.fork if flooder.owner else flooder.child  # An owner's requests count as one.
    flood = [asyncio.create_task(work.invoke(another(), {"n": n})) for n in range(20)]
    await asyncio.sleep(0)
    assert await asyncio.wait_for(work.invoke(quiet, {"n": -1}), 20)
    flood[-1].cancel()
    await asyncio.wait([flood.pop()])
    release.set()
    await asyncio.gather(*flood)
    assert sorted(ran) == list(range(-1, 19))


async def test_a_call_that_waits_for_a_thread_does_not_run_once_its_request_has_closed():
    release, ctx = threading.Event(), RequestContext()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(release.wait, 30)
        task = asyncio.create_task(tool(lambda: 1, name="t").invoke(ctx, executor=pool))
        await asyncio.sleep(0)
        ctx.close()
        release.set()
        with pytest.raises(ContextClosedError):
            await task


@pytest.mark.parametrize("way", ["cancelled", "dropped", "shut down"])
async def test_a_call_that_never_gets_a_thread_gives_up_its_serial_turn(way):
    release, ctx, pool = threading.Event(), RequestContext(), ThreadPoolExecutor(1)
    step = tool(lambda: "ran", name="step", serial=True)
    pool.submit(release.wait, 30)
    if way == "shut down":
        pool.shutdown(wait=False)
    task = asyncio.create_task(step.invoke(ctx, executor=pool))
    await asyncio.sleep(0)
    task.cancel() if way == "cancelled" else pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError if way == "shut down" else asyncio.CancelledError):
        await task
    assert await asyncio.wait_for(step.invoke(ctx), 20) == "ran"
    release.set()
