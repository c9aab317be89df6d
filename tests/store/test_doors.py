import asyncio
import gc
import weakref

import pytest

from ringfence import Agent, Conversation, RequestContext
from ringfence.durable import DurableRuns
from ringfence.models import ScriptedModel
from ringfence.store import doors, inner, open_store
from ringfence.store.doors import Doors
from ringfence.store.inner import journals


async def queued(door, count):
    tasks = [asyncio.ensure_future(door.enter()) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks


async def inside(tasks):
    await asyncio.sleep(0)
    return [task.done() for task in tasks]


@pytest.fixture
def never_stuck(monkeypatch):
    monkeypatch.setattr(doors, "STUCK_SECONDS", 600)
    monkeypatch.setattr(doors, "SHARED_SECONDS", 600)


async def test_a_door_narrows_once_another_owner_comes(never_stuck):
    table = Doors(3, 1)
    tasks = await queued(door := table.of("ada"), 5)
    assert await inside(tasks) == [True] * 3 + [False] * 2
    await table.of("bob").enter()
    door.leave(), door.leave()
    assert await inside(tasks) == [True] * 3 + [False] * 2
    door.leave()
    assert await inside(tasks) == [True] * 4 + [False]
    tasks[-1].cancel()


async def test_a_place_passes_over_those_who_were_cancelled(never_stuck):
    _, early, late, last = await queued(door := Doors(1, 1).of("ada"), 4)
    early.cancel()
    door.leave()
    late.cancel()  # It has been given the place, and has not woken yet.
    await asyncio.wait_for(last, 10)
    assert early.cancelled()
    assert late.cancelled()


async def test_a_line_that_stops_moving_is_let_through(monkeypatch):
    monkeypatch.setattr(doors, "STUCK_SECONDS", 0.01)
    tasks = await queued(door := Doors(1, 1).of("ada"), 50)
    door.leave()
    await asyncio.wait_for(asyncio.gather(*tasks), 10)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_flood_ends_its_runs_before_it_opens_more(tmp_path, never_stuck, durable):
    agent, order, batches = Agent(model=ScriptedModel(["Hello."]), name="chat"), [], []

    async def run(owner, n):
        ctx = RequestContext(owner=owner)
        if durable:
            await runs.wait(ctx, (await runs.start(ctx, agent, "Hi")).id)
        else:
            await agent.run("Hi", ctx=ctx, conversation=Conversation(store, f"c{n}"))
        order.append(owner)

    def commit(batch):
        batches.append([job.changes[0] for job in batch.jobs if job.owner == "loud"])
        real(batch)

    with open_store(f"sqlite:///{tmp_path}/db") as store:
        backend = journals(store)._backend
        real, backend.commit = backend.commit, commit
        async with DurableRuns(store, [agent]) as runs:
            await run("quiet", 0)
            await asyncio.gather(*(run("loud", n) for n in range(100)), run("quiet", 1))
    assert "quiet" in order[1:50]
    assert max(map(len, batches)) <= inner.BESIDE_OTHERS
    ends = [change.release for batch in batches for change in batch]
    assert ends.index(True) < 50


async def test_a_newcomer_does_not_pass_one_whose_turn_has_come(never_stuck):
    door, order = Doors(2, 2).of("ada"), []

    async def enter(name):
        await door.enter()
        order.append(name)

    await queued(door, 2)
    first = asyncio.ensure_future(enter("first"))
    await asyncio.sleep(0)
    door.leave(), door.leave()
    await enter("second")
    await first
    assert order == ["first", "second"]


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_door_with_no_line_leaves_nothing_on_the_loop(never_stuck, cancelled):
    table = Doors(1, 1)
    _, task = await queued(table.of("ada"), 2)
    door = table.of("ada")
    if cancelled:
        task.cancel()
    door.leave()
    await asyncio.wait([task])
    gone = weakref.ref(door)
    del door, task, _
    await asyncio.sleep(0)
    gc.collect()
    assert gone() is None


async def test_runs_that_end_at_any_point_give_their_places_back(tmp_path, never_stuck):
    agent = Agent(model=ScriptedModel(["Hello."]), name="chat")
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        runs, books = DurableRuns(store, [agent]), journals(store)
        places = books.arrivals("ada"), books._doors.of("ada"), store._calls._doors.of("ada")
        books._doors.of("bob"), books._doors.of("ada")  # Narrow, so that most have to wait.
        ctx, tasks = RequestContext(owner="ada"), []
        for n in range(40):  # Two to a conversation, so that some are refused.
            run = agent.run("Hi", ctx=ctx, conversation=Conversation(store, f"c{n // 2}"))
            tasks += map(asyncio.ensure_future, (run, runs.start(ctx, agent, "Hi")))
        for task in tasks[::3]:
            await asyncio.sleep(0)
            task.cancel()
        await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 20)
        assert [door._inside for door in places] == [0, 0, 0]
