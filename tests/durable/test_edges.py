"""Runs that cannot go on, and calls that cross."""

import asyncio
import inspect
import multiprocessing
import queue
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from ringfence import Conversation, RequestContext, ToolCall
from ringfence.agent.conversations import value
from ringfence.durable import DurableRuns, engine, worker
from ringfence.errors import ConflictError, NotFoundError, StoreError, UsageError
from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Key, journals
from ringfence.store.waits import unavailable
from tests.clock import steady
from tests.durable.kit import Gate, ada, agent_of, refunder, said

ECHO = agent_of(said)


class Broker:
    def __init__(self):
        self.sent = queue.SimpleQueue()

    def _bind(self, runs):
        pass

    def _send(self, owner, id):
        self.sent.put(id)


@pytest.fixture
def memory():
    return open_store("memory:")


async def damage(store, id, **more):
    await journals(store).commit(Change(key=Key("ada", "run", id), entries=["[]"], **more))


@pytest.mark.parametrize("state", ["queued", "waiting"])
async def test_damaged_runs_hold_up_no_other_and_are_not_tried_at_each_sweep(
    memory, monkeypatch, caplog, state
):
    monkeypatch.setattr(worker, "PAGE", 2)
    runs = DurableRuns(memory, [ECHO])
    for id in "abc":
        await runs.start(ada(), ECHO, "go", id=id)
        await damage(memory, id, state=state, due_in=0)
    await runs.start(ada(), ECHO, "go", id="whole")
    async with runs, asyncio.timeout(8):
        assert (await runs.wait(ada(), "whole")).result.output == "go"
    assert sum(record.levelname == "ERROR" for record in caplog.records) == 3
    assert [run.id for run in await runs.list(ada())] == ["whole"]
    assert "'a' is left out of the list" in caplog.text


@pytest.mark.parametrize("sent", [False, True])
async def test_a_damaged_head_holds_up_no_other_run(tmp_path, sent):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        for id in ("broken", "whole"):
            await DurableRuns(store, [ECHO]).start(ada(), ECHO, "go", id=id)
        with closing(sqlite3.connect(tmp_path / "db")) as db, db:
            db.execute("UPDATE ringfence_heads SET data = ? WHERE id = ?", (b"{no", b"broken"))
        runs, broker = DurableRuns(store, [ECHO]), Broker()
        async with DurableRuns(store, [ECHO], engine=broker) if sent else runs:
            if sent:
                assert await asyncio.to_thread(broker.sent.get, timeout=10) == "whole"
            else:
                assert (await runs.wait(ada(), "whole")).result.output == "go"
        assert [run.id for run in await runs.list(ada())] == ["whole"]
        with pytest.raises(StoreError, match="The head of the run 'broken' is damaged"):
            await runs.get(ada(), "broken")


async def test_runs_whose_conversations_are_busy_hold_up_no_other(memory, monkeypatch):
    monkeypatch.setattr(worker, "PAGE", 2)
    runs = DurableRuns(memory, [ECHO])
    for id in "abc":
        await ECHO.run("first", ctx=ada(), conversation=Conversation(memory, id))
        head = memory.get("ada", "conversation", id).data | {"lease": time.time() + 300}
        memory.write("ada", Write("conversation", id, head))
        await runs.start(ada(), ECHO, "go", id=id, conversation=id)
    await runs.start(ada(), ECHO, "go", id="free")
    async with runs, asyncio.timeout(8):
        assert (await runs.wait(ada(), "free")).result.output == "go"
        memory.write("ada", Write("conversation", "c", head | {"lease": 0}))
        assert (await runs.wait(ada(), "c")).result.output == "first|go"


async def test_a_worker_leaves_a_newer_journal_alone(memory):
    change = Change(key=Key("ada", "run", "r"), entries=['["open",2]'], state="queued", due_in=0)
    change.lane = "2:agent"
    await journals(memory).commit(change)
    with pytest.raises(StoreError, match="Upgrade ringfence"):
        await DurableRuns(memory, [ECHO]).resume(ada(), "r")
    assert (await journals(memory).read(change.key))[0].due


async def test_an_approval_after_keep_is_too_late_though_no_worker_ended_the_wait(memory):
    agent = refunder(paid := [])
    runs = DurableRuns(memory, [agent])
    run = await runs.resume(ada(), (await runs.start(ada(), agent, "go", id="r")).id)
    await journals(memory).commit(Change(key=Key("ada", "run", "r"), due_in=0))
    with pytest.raises(ConflictError, match="too late"):
        await runs.decide(ada(), "r", run.pending[0].id, approve=True)
    assert "Nobody decided in time" in (await runs.resume(ada(), "r")).result.output
    assert paid == []


async def test_of_a_decision_its_opposite_and_a_cancel_at_once_one_story_is_true(store):
    agent = refunder(paid := [])
    async with DurableRuns(store, [agent]) as runs, DurableRuns(store, [agent]) as other:
        for id in map(str, range(12)):
            await runs.start(ada(), agent, "go", id=id, conversation="c" + id)
            call = (await runs.wait(ada(), id)).pending[0].id
            calls = [other.decide(ada(), id, call, approve=bool(n % 2)) for n in (0, 1)]
            calls += [runs.resume(ada(), id), *([other.cancel(ada(), id)] if int(id) % 3 else [])]
            order = sorted(range(len(calls)), key=lambda n: (n + int(id)) % len(calls))
            tasks = {n: asyncio.ensure_future(calls[n]) for n in order}
            await asyncio.wait(tasks.values())
            assert {type(task.exception()) for task in tasks.values()} == {
                ConflictError,
                type(None),
            }
            assert tasks[0].exception() or tasks[1].exception()
            result = (await runs.wait(ada(), id)).result
            payments = sum(key == call for *_, key in paid)
            assert payments <= (tasks[1].exception() is None)
            assert result.stop_reason == "cancelled" or ("paid" in result.output) == payments
            assert Conversation.load(ada(), store, "c" + id).messages == result.messages


async def test_a_run_that_overfills_its_conversation_ends_and_frees_it(memory, monkeypatch, caplog):
    monkeypatch.setattr(value, "MAX_JSON_CHARS", 70_000)
    agent = agent_of("long " * 2000)
    runs = DurableRuns(memory, [agent])
    await runs.start(ada(), agent, "go", id="r", conversation="c")
    assert (await runs.resume(ada(), "r")).status == "ended"
    assert "The conversation is full" in caplog.text
    assert (await ECHO.run("a", ctx=ada(), conversation=Conversation(memory, "c"))).output == "a"


async def test_a_reader_does_not_pass_into_a_later_run_with_the_same_id(memory):
    agent = refunder([])
    runs = DurableRuns(memory, [agent])
    await runs.resume(ada(), (await runs.start(ada(), agent, "go", id="r")).id)
    events = runs.events(ada(), "r")
    while (await anext(events)).type != "approval":
        pass
    await journals(memory).commit(Change(key=Key("ada", "run", "r"), delete=True))
    await runs.start(ada(), agent, "another", id="r")
    with pytest.raises(NotFoundError):
        await asyncio.wait_for(anext(events), 8)


async def test_leaving_waits_for_a_start_that_is_under_way(memory, monkeypatch):
    commit, begun, go_on = journals(memory).commit, asyncio.Event(), asyncio.Event()

    async def slow(*changes):
        begun.set()
        await go_on.wait()
        await commit(*changes)

    monkeypatch.setattr(journals(memory), "commit", slow)
    async with DurableRuns(memory, [ECHO]) as runs:
        starting = asyncio.create_task(runs.start(ada(), ECHO, "go", id="r"))
        await begun.wait()
        asyncio.get_running_loop().call_later(0.05, go_on.set)
    assert starting.done()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert (await runs.get(ada(), "r")).status == "queued"


@pytest.mark.parametrize("grace", [0, 5])
async def test_leaving_hands_over_a_run_that_resume_has(memory, grace):
    gate = Gate()
    agent = agent_of(ToolCall("gate"), said, tools=[gate.tool])
    runs = DurableRuns(memory, [agent])
    await runs.start(ada(), agent, "go", id="r")
    await journals(memory).commit(Change(key=Key("ada", "run", "r"), due_in=60))
    async with runs:
        resuming = asyncio.create_task(runs.resume(ada(), "r"))
        await gate.entered.wait()
        if grace:
            asyncio.get_running_loop().call_soon(gate.open.set)
        await runs.aclose(grace=grace)
    assert (await resuming).status == "queued"
    output = (await runs.resume(ada(), "r")).result.output
    assert ("through" if grace else "outcome unknown") in output


def test_it_can_be_closed_from_another_loop_and_entered_after_its_loop_has_closed(memory):
    runs = DurableRuns(memory, [ECHO])
    with runs.sync:
        asyncio.run(runs.aclose())
        assert runs.sync.start(ada(), ECHO, "go", id="r").status == "queued"
    asyncio.run(runs.__aenter__())
    with runs.sync:
        assert runs.sync.wait(ada(), "r").result.output == "go"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_be_a_worker_of_its_own(memory):
    runs, fork = DurableRuns(memory, [ECHO]), multiprocessing.get_context("fork")

    def child():
        with runs.sync:
            assert runs.sync.wait(ada(), runs.sync.start(ada(), ECHO, "go").id).result.output

    with runs.sync, closing(process := fork.Process(target=child)):
        process.start()
        process.join(30)
        process.kill()
        assert process.exitcode == 0


@pytest.mark.parametrize("name", [name for name in dir(DurableRuns) if name[0] != "_"])
def test_each_sync_call_has_the_arguments_of_the_async_one(memory, name):
    runs = DurableRuns(memory, [])
    if name != "aclose":
        ours, theirs = (inspect.signature(getattr(x, name)) for x in (runs.sync, runs))
        assert ours.parameters == theirs.parameters
    else:
        assert not hasattr(runs.sync, name)


async def test_start_does_not_wait_for_a_silent_broker(memory, monkeypatch):
    monkeypatch.setattr(engine, "SEND_SECONDS", 0.01)
    answers = threading.Event()

    class Silent:
        def _bind(self, runs):
            pass

        def _send(self, owner, id):
            answers.wait(30)

    try:
        async with asyncio.timeout(8):
            run = await DurableRuns(memory, [ECHO], engine=Silent()).start(ada(), ECHO, "go")
        assert run.status == "queued"
    finally:
        answers.set()
    with pytest.raises(UsageError, match=r"CeleryEngine\(app\)"):
        DurableRuns(memory, [], engine="celery")


async def test_a_plain_run_whose_owner_is_erased_says_so(store):
    async def erase(ctx: RequestContext):
        await store.call(store.erase, "ada")

    agent = agent_of(ToolCall("erase"), "ok", tools=[erase])
    with pytest.raises(StoreError, match="erased"):
        await agent.run("go", ctx=ada(), conversation=Conversation(store, "c"))
    assert store.export("ada")["records"] == []


@pytest.mark.parametrize("nested", [False, True])
@steady
async def test_an_outage_that_a_model_call_meets_ends_only_the_attempt(memory, nested):
    outages = [unavailable("The quota's store is down.")]

    def step(request):
        if outages:
            raise outages.pop()
        return "ok"

    agent = agent_of(step, name="sub")
    if nested:
        agent = agent_of(ToolCall("sub", {"prompt": "go"}), said, tools=[agent.as_tool()])
    async with DurableRuns(memory, [agent], lease=0.2) as runs:
        await runs.start(ada(), agent, "go", id="r")
        assert (await runs.wait(ada(), "r")).result.output == ("go|ok" if nested else "ok")
