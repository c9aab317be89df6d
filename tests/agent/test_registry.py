import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from ringfence import (
    Agent,
    Budget,
    Conversation,
    Hook,
    RequestContext,
    RequestVar,
    RunRegistry,
    ToolCall,
)
from ringfence.agent import Event, RunHandle
from ringfence.agent.registry import handle, table
from ringfence.errors import (
    ConflictError,
    ContextClosedError,
    LimitError,
    ModelError,
    NotFoundError,
    UsageError,
)
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from tests.memory.locks import watch

QUICK = Agent(model=ScriptedModel(["hello"]))


class Gated:
    """An agent whose tool waits until the test lets it go."""

    def __init__(self):
        self.entered, self.go = asyncio.Event(), asyncio.Event()

        async def wait(ctx: RequestContext) -> str:
            self.entered.set()
            await self.go.wait()
            return f"{ctx.owner} {ctx.document}"

        self.agent = Agent(tools=[wait], model=ScriptedModel([ToolCall("wait"), "bye"]))


@pytest.fixture
def ada():
    return RequestContext(owner="ada")


async def read(events):
    return [(event.seq, event.type) async for event in events]


WHOLE = [(1, "tool_call"), (2, "tool_result"), (3, "text"), (4, "done")]


async def test_a_run_outlives_its_caller_and_its_readers(ada):
    runs, gated = RunRegistry(), Gated()
    with RequestContext(owner="ada", document="d1") as caller:
        run = runs.start(gated.agent, "hi")
        events = runs.events(caller, run.id)
    assert (await anext(events)).type == "tool_call"
    leavers = [asyncio.ensure_future(anext(events)), asyncio.create_task(run.result())]
    await gated.entered.wait()
    await asyncio.sleep(0)
    for leaver in leavers:
        leaver.cancel()
    await asyncio.wait(leavers)
    assert (run.done, run._waiters) == (False, set())
    gated.go.set()
    result = await runs.get(ada, run.id).result()
    assert (result.output, result.messages[2].content, run.done) == ("bye", "ada d1", True)


async def test_readers_on_other_loops_replay_then_follow(ada):
    runs, gated = RunRegistry(), Gated()
    run = runs.start(gated.agent, "hi", ctx=ada)
    await gated.entered.wait()
    caught_up = threading.Barrier(5)

    async def follow():
        events = runs.events(ada, run.id)
        first = await anext(events)
        rest = asyncio.create_task(read(events))
        await asyncio.sleep(0)
        caught_up.wait()
        return [(first.seq, first.type), *await rest]

    with ThreadPoolExecutor(4) as pool:
        readers = [asyncio.wrap_future(pool.submit(asyncio.run, follow())) for _ in range(4)]
        await asyncio.to_thread(caught_up.wait)
        gated.go.set()
        assert await asyncio.gather(*readers) == [WHOLE] * 4
    for after in range(5):
        assert await read(runs.events(ada, run.id, after=after)) == WHOLE[after:]


async def test_dropped_events_are_reported_at_the_call_and_while_reading(ada):
    runs, gated = RunRegistry(max_events=2), Gated()
    run = runs.start(gated.agent, "hi", ctx=ada)
    slow = runs.events(ada, run.id)
    gated.go.set()
    await run.result()
    with pytest.raises(LimitError, match="before number 3 were dropped"):
        runs.events(ada, run.id, after=1)
    with pytest.raises(LimitError):
        await anext(slow)
    assert await read(runs.events(ada, run.id, after=2)) == WHOLE[2:]


@pytest.mark.parametrize("after", [-1, 3, "1", None, 1.5])
async def test_a_bad_event_number_is_refused_at_the_call(ada, after):
    runs = RunRegistry()
    run = runs.start(QUICK, "hi", ctx=ada)
    await run.result()
    with pytest.raises(UsageError):
        runs.events(ada, run.id, after=after)


@pytest.mark.parametrize("method", ["get", "events", "cancel"])
async def test_only_the_owner_finds_a_run(ada, method):
    runs = RunRegistry()
    run = runs.start(QUICK, "hi", ctx=ada)
    call = getattr(runs, method)
    for ctx, key in [(RequestContext(owner="bob"), run.id), (RequestContext(), run.id), (ada, [])]:
        with pytest.raises(NotFoundError):
            call(ctx, key)
    ada.close()
    with pytest.raises(ContextClosedError):
        call(ada, run.id)
    assert (await run.result()).output == "hello"


async def test_cancel_from_another_thread_leaves_a_valid_history(ada):
    runs, gated, chat = RunRegistry(), Gated(), Conversation()
    run = runs.start(gated.agent, "hi", ctx=ada, conversation=chat)
    await gated.entered.wait()
    assert await asyncio.to_thread(runs.cancel, ada, run.id) is run
    result = await run.result()
    assert result.stop_reason == "cancelled"
    assert [m.role for m in chat.messages] == ["user", "assistant", "tool"]
    assert [e.result async for e in runs.events(ada, run.id)] == [None, result]
    assert not ada.closed


@pytest.mark.parametrize("steps", range(25))
async def test_cancel_at_any_step_ends_with_one_done(ada, steps):
    runs, gated = RunRegistry(), Gated()
    gated.go.set()
    run = runs.start(gated.agent, "hi", ctx=ada, conversation=Conversation())
    for _ in range(steps):
        await asyncio.sleep(0)
    runs.cancel(ada, run.id)
    events = await read(runs.events(ada, run.id))
    assert events[:-1] == WHOLE[: len(events) - 1]
    assert events[-1] == (len(events), "done")
    assert (await run.result()).stop_reason in ("cancelled", "done")
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("started", [False, True])
def test_a_run_ends_with_its_event_loop(ada, started):
    runs, gated = RunRegistry(), Gated()

    async def main():
        run = runs.start(gated.agent, "hi", ctx=ada)
        if started:
            await gated.entered.wait()
        else:
            run._task.cancel()
        return run

    run = asyncio.run(main())
    assert asyncio.run(run.result()).stop_reason == "cancelled"
    assert run._ctx.closed


async def test_a_failed_model_ends_the_events_and_raises_from_result(ada, caplog):
    runs = RunRegistry()
    run = runs.start(Agent(model=ScriptedModel([ToolCall("nothing")])), "hi", ctx=ada)
    *_, done = [event async for event in runs.events(ada, run.id)]
    assert (done.result.stop_reason, len(done.result.messages)) == ("error", 3)
    depths = []
    for _ in range(2):
        with pytest.raises(ModelError) as caught:
            await run.result()
        depths.append(len(caught.traceback))
    assert depths[0] == depths[1]
    assert run.id in caplog.text


@pytest.mark.parametrize("kind", [KeyError, ContextClosedError, ModelError])
async def test_any_other_fault_shows_readers_no_detail(ada, kind):
    class Broken(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            raise kind("secret")

    runs = RunRegistry()
    run = runs.start(Agent(model=ScriptedModel(["x"]), hooks=[Broken()]), "hi", ctx=ada)
    (done,) = [event.to_dict() async for event in runs.events(ada, run.id)]
    assert done["result"]["stop_reason"] == "error"
    assert "secret" not in str(done)
    with pytest.raises(kind):
        await run.result()


async def test_a_busy_conversation_fails_the_second_run(ada):
    gated, chat = Gated(), Conversation()
    async with RunRegistry() as runs:
        runs.start(gated.agent, "hi", ctx=ada, conversation=chat)
        with pytest.raises(ConflictError):
            await runs.start(QUICK, "hi", ctx=ada, conversation=chat).result()


async def test_ended_runs_make_room_and_live_ones_do_not(ada):
    gated = Gated()
    async with RunRegistry(max_runs=2) as runs:
        live, ended = runs.start(gated.agent, "hi", ctx=ada), runs.start(QUICK, "hi", ctx=ada)
        await ended.result()
        assert runs.get(ada, ended.id) is ended
        runs.start(gated.agent, "hi", ctx=ada)
        with pytest.raises(NotFoundError):
            runs.get(ada, ended.id)
        with pytest.raises(LimitError, match="max_runs"):
            runs.start(QUICK, "hi", ctx=ada)
        assert runs.get(ada, live.id) is live


async def test_only_ended_runs_expire_and_they_are_freed(ada, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(table, "monotonic", lambda: now[0])
    async with RunRegistry(ttl=10) as runs:
        live, ended = runs.start(Gated().agent, "hi", ctx=ada), runs.start(QUICK, "hi", ctx=ada)
        await ended.result()
        key, ended = ended.id, weakref.ref(ended)
        now[0] = 9.0
        assert runs.get(ada, key).done
        now[0] = 10.0
        with pytest.raises(NotFoundError):
            runs.get(ada, key)
        gc.collect()
        assert ended() is None
        assert runs.get(ada, live.id) is live


def test_two_threads_cannot_both_take_the_last_place(ada):
    runs, both = RunRegistry(max_runs=1), threading.Barrier(2)

    class Slow(dict):
        def __setitem__(self, key, value):
            try:
                both.wait(0.2)  # It is passed only if both threads found room.
            except threading.BrokenBarrierError:
                both.abort()
            super().__setitem__(key, value)

    runs._table.runs = Slow()
    agent = Agent(model=ScriptedModel(["x"], latency=60))
    with ThreadPoolExecutor(2) as pool:
        starts = [pool.submit(runs.start, agent, "hi", ctx=ada) for _ in range(2)]
    asyncio.run(runs.aclose())
    assert {type(start.exception()) for start in starts} == {type(None), LimitError}


async def test_an_event_published_as_a_reader_begins_to_wait_wakes_it(ada):
    run = RunHandle()
    run._open(ada, "id", 10, None)
    publisher = threading.Thread(target=run._publish, args=(Event(1, "text"),))

    class Slow(set):
        def add(self, waiter):
            publisher.start()
            publisher.join(0.1)
            super().add(waiter)

    run._waiters = Slow()
    assert (await asyncio.wait_for(anext(run._follow(0)), 5)).seq == 1


async def test_the_run_has_portable_values_and_the_callers_limits_only():
    tenant = RequestVar("tenant", default="", portable=True)
    local, given = RequestVar("local", default=""), RequestVar("given", default="")
    bare = ContextVar("bare", default="")
    agent = Agent(
        model=ScriptedModel([lambda _: f"{tenant.get()}|{local.get()}|{given.get()}|{bare.get()}"])
    )
    runs = RunRegistry()
    bare.set("leak")
    with RequestContext(values={tenant: "acme", local: "x"}, budget=Budget(max_turns=1)) as ctx:
        assert (await runs.start(agent, "hi", values={given: "y"}).result()).output == "acme||y|"
        assert (await runs.start(agent, "hi").result()).stop_reason == "budget"
    assert ctx.usage.turns == 1


def test_sync_code_can_start_a_run():
    run = RunRegistry().start(QUICK, "hi")
    assert asyncio.run(run.result()).output == "hello"


def no_thread(self):
    raise RuntimeError("can't start new thread")


def no_loop():
    raise OSError(24, "Too many open files")


@pytest.mark.parametrize(
    "fault", [(threading.Thread, "start", no_thread), (asyncio, "new_event_loop", no_loop)]
)
def test_a_start_that_fails_takes_no_place(ada, monkeypatch, fault):
    runs = RunRegistry(max_runs=1)
    with pytest.raises(UsageError):
        runs.start(QUICK, 7, ctx=ada)
    with monkeypatch.context() as patch:
        patch.setattr(*fault)
        with pytest.raises(LimitError, match="thread"):
            runs.start(QUICK, "hi", ctx=ada)
    assert asyncio.run(runs.start(QUICK, "hi", ctx=ada).result()).output == "hello"


async def test_closing_waits_for_the_grace_then_cancels(ada):
    runs = RunRegistry()
    with pytest.raises(UsageError, match="grace"):
        await runs.aclose(grace="5")
    quick = runs.start(QUICK, "hi", ctx=ada)
    await runs.aclose(grace=60)
    assert (await quick.result()).output == "hello"
    with pytest.raises(UsageError, match="closed"):
        runs.start(QUICK, "hi", ctx=ada)

    async def bad_callback(ctx: RequestContext) -> None:
        ctx.on_close(lambda: 1 / 0)
        await asyncio.Event().wait()

    gated = Gated()
    bad = Agent(tools=[bad_callback], model=ScriptedModel([ToolCall("bad_callback")]))
    async with RunRegistry() as runs:
        stuck = [runs.start(agent, "hi", ctx=ada) for agent in (bad, gated.agent)]
        await gated.entered.wait()
    assert all(run.done for run in stuck)
    assert [(await run.result()).stop_reason for run in stuck] == ["cancelled"] * 2


@pytest.mark.parametrize("name", ["max_runs", "ttl", "max_events"])
@pytest.mark.parametrize("value", [-1, None, "1"])
def test_bad_limits_are_refused(name, value):
    with pytest.raises(UsageError, match=name):
        RunRegistry(**{name: value})


async def test_shared_state_is_touched_only_under_its_lock(ada, monkeypatch):
    runs, gated = RunRegistry(store=(store := open_store("memory:"))), Gated()
    in_registry = watch(runs, "_table")
    run = runs.start(gated.agent, "hi", ctx=ada)
    in_run = watch(run, "_events", "_waiters")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run.result(), 0.01)
    with monkeypatch.context() as patch:
        patch.setattr(handle, "running_loop", lambda: None)
        patch.setattr(threading.Thread, "start", no_thread)
        with pytest.raises(LimitError):
            runs.start(QUICK, "hi", ctx=ada)
    gated.go.set()
    assert await read(runs.events(ada, run.id)) == WHOLE
    store.erase("ada")
    await runs.aclose()
    assert in_registry == in_run == []
