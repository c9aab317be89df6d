import asyncio

import pytest

from ringfence import RequestContext, ToolCall
from ringfence.durable import DurableRuns, crew
from ringfence.errors import StoreError
from ringfence.store import open_store
from ringfence.store.inner import journals
from ringfence.testing import override_model
from tests.clock import steady
from tests.durable.kit import Gate, ada, agent_of, lapse, said

ECHO = agent_of(said)


@pytest.fixture
def memory():
    return open_store("memory:")


def gated(*steps, **options):
    gate = Gate(**options)
    return gate, agent_of(*(steps or (ToolCall("gate"), said)), tools=[gate.tool])


async def test_leaving_hands_a_run_over_at_its_next_step(store):
    gate, agent = gated(ToolCall("gate"), ToolCall("gate"), said)
    async with DurableRuns(store, [agent]) as runs:
        await runs.start(ada(), agent, "go", id="r")
        await gate.entered.wait()
        asyncio.get_running_loop().call_soon(gate.open.set)
    assert ((await runs.get(ada(), "r")).status, gate.calls) == ("queued", 1)
    async with runs:
        assert (await runs.wait(ada(), "r")).result.output == "go|through|through"


async def test_a_reply_that_comes_while_leaving_is_kept_and_starts_no_tool(memory):
    asked, answer = asyncio.Event(), asyncio.Event()

    async def slow(_):
        asked.set()
        await answer.wait()
        return ToolCall("gate")

    gate, agent = gated(slow, said)
    async with DurableRuns(memory, [agent]) as runs:
        await runs.start(ada(), agent, "go", id="r")
        await asked.wait()
        asyncio.get_running_loop().call_soon(answer.set)
    assert (gate.calls, "call: gate" in (await runs.get(ada(), "r")).transcript()) == (0, True)


async def test_after_the_grace_a_call_is_stopped_and_its_outcome_is_unknown(store):
    gate, agent = gated()
    async with DurableRuns(store, [agent]) as runs:
        await runs.start(ada(), agent, "go", id="r")
        await gate.entered.wait()
        await runs.aclose(grace=0)
    assert "outcome unknown" in (await runs.resume(ada(), "r")).result.output
    assert gate.calls == 1


async def test_a_call_is_not_repeated_if_its_tool_is_no_longer_idempotent(memory):
    gate, agent = gated(idempotent=True)
    async with DurableRuns(memory, [agent]) as runs:
        await runs.start(ada(), agent, "go", id="r")
        await gate.entered.wait()
        await runs.aclose(grace=0)
    run = await DurableRuns(memory, [gated()[1]]).resume(ada(), "r")
    assert "outcome unknown" in run.result.output


async def test_a_worker_leaves_unknown_agents_alone(memory):
    other = ECHO.replace(name="other")
    await DurableRuns(memory, [other]).start(ada(), other, "go", id="theirs")
    await DurableRuns(memory, [ECHO]).start(ada(), ECHO, "go", id="ours")
    async with DurableRuns(memory, [ECHO]) as runs:
        await runs.wait(ada(), "ours")
        assert (await runs.resume(ada(), "theirs")).status == "queued"


async def test_a_flood_leaves_room_for_another_owner_and_is_all_done(store):
    gate, slow = gated()
    quick, bo = ECHO.replace(name="quick"), RequestContext(owner="bo")
    async with DurableRuns(store, [slow, quick], max_runs=4) as runs:
        flood = await asyncio.gather(*(runs.start(ada(), slow, "go") for _ in range(30)))
        here = await runs.start(bo, quick, "here")
        there = await DurableRuns(store, [quick]).start(bo, quick, "there")
        for run in (here, there):
            assert (await runs.wait(bo, run.id)).result.output == run.prompt
        assert len(await runs.list(ada(), status="running")) == 4
        gate.open.set()
        await asyncio.gather(*(runs.wait(ada(), run.id) for run in flood))
    assert gate.calls == 30


@steady
async def test_a_run_that_keeps_killing_its_worker_is_given_up(memory):
    gate, agent = gated(idempotent=True)
    async with DurableRuns(memory, [agent], lease=0.4) as runs:
        await runs.start(ada(), agent, "go", id="r")
        for _ in range(crew.MAX_CRASHES):
            await gate.entered.wait()
            gate.entered.clear()
            await lapse(memory, "r")
        assert (await runs.wait(ada(), "r")).result.problem.code == "internal"
    assert gate.calls == crew.MAX_CRASHES


async def test_suspects_go_one_at_a_time(memory, monkeypatch):
    monkeypatch.setattr(crew, "SUSPECT_CRASHES", 0)
    gate, agent = gated()
    runs = DurableRuns(memory, [agent])
    for id in "ab":
        await runs.start(ada(), agent, "go", id=id)
    async with runs:
        await gate.entered.wait()
        assert len(await runs.list(ada(), status="running")) == 1
        asyncio.get_running_loop().call_soon(gate.open.set)
    assert gate.calls == 1


@steady
async def test_a_worker_outlives_an_outage(memory, monkeypatch, caplog):
    failures, runs = asyncio.Semaphore(0), DurableRuns(memory, [ECHO], lease=0.1)
    await runs.start(ada(), ECHO, "go", id="r")

    async def down(*_):
        failures.release()
        raise StoreError("down")

    async with runs:
        for name in ("due", "commit"):
            monkeypatch.setattr(journals(memory), name, down)
            for _ in range(3):
                await failures.acquire()
            monkeypatch.undo()
        assert (await runs.wait(ada(), "r")).result.output == "go"
    assert caplog.text.count("Could not look for durable runs") == 1


async def test_an_override_of_the_model_reaches_a_run(memory):
    async with DurableRuns(memory, [ECHO]) as runs:
        with override_model(["overridden"]):
            run = await runs.start(ada(), ECHO, "go")
        assert (await runs.wait(ada(), run.id)).result.output == "overridden"


async def test_an_engine_is_sent_each_run_again_until_one_is_taken(memory, caplog):
    loop, sent = asyncio.get_running_loop(), asyncio.Queue()

    class Lossy:
        def _bind(self, runs):
            self.runs = runs

        def _send(self, owner, id):
            loop.call_soon_threadsafe(sent.put_nowait, (owner, id))
            raise OSError("The broker is down.")

    engine = Lossy()
    async with DurableRuns(memory, [ECHO], lease=0.05, engine=engine) as runs:
        await runs.start(ada(), ECHO, "go", id="r")
        assert [await sent.get() for _ in range(3)] == [("ada", "r")] * 3
        assert (await runs.get(ada(), "r")).status == "queued"
        assert engine.runs is runs
        worker = DurableRuns(memory, [ECHO])  # A lease as short as ours could lapse in mid-run.
        assert (await worker.resume(ada(), "r")).result.output == "go"
    assert "A sweep will send it again" in caplog.text
