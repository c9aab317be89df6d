"""Real workers and a real PostgreSQL, which are killed, frozen and restarted."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from ringfence import Budget, Conversation, ToolCall
from ringfence.durable import DurableRuns
from ringfence.durable.format import KIND
from ringfence.errors import ConflictError
from ringfence.store import open_store
from ringfence.store.inner import Change, Key, journals
from tests.clock import steady
from tests.durable import fleet
from tests.durable.kit import Gate, ada, agent_of, refunder, said
from tests.services import until


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_runs_of_many_owners_outlive_kills_freezes_and_a_restart(database, request, tmp_path):
    url, down, faults = f"sqlite:///{tmp_path}/runs.db", None, 2
    if database == "postgres":
        server = request.getfixturevalue("fragile_postgres")
        url, down, faults = server.url, server.down, 3
    size = {"count": 30, "owners": 5, "at_once": 15, "faults": faults}
    found = await fleet.soak(url, tmp_path / "ledger", **size, lease=1.0, down=down)
    assert (found["runs"], found["kill"] + found["freeze"] + found["restart"]) == (30, faults)
    assert found["outcomes unknown"] + found["repeated looks"], "No fault met a call under way."


def test_a_dead_workers_run_is_due_within_twice_the_lease_and_goes_on(sql_url, tmp_path):
    ledger, lease = tmp_path / "ledger", 1.0
    fleet.hold(ledger).touch()
    with open_store(sql_url) as store, fleet.worker(sql_url, ledger, lease) as first:
        runs, agent, _ = fleet.application(store, ledger, lease)
        runs.sync.start(ada(values={fleet.trail: "go"}), agent, "go", id="r")
        until(lambda: fleet.read(ledger))
        first.kill()
        first.wait()
        fleet.hold(ledger).unlink()
        time.sleep(2 * lease)  # A slow machine only makes the lease lapse more surely.
        assert not journals(store).read_sync(Key("ada", KIND, "r"))[0].held
        with runs.sync:
            until(lambda: fleet.read(ledger)[-1][0] != first.pid)


async def copy_a_waiting_run(store, count):
    agent = refunder([])
    runs = DurableRuns(store, [agent])
    await runs.resume(ada(), (await runs.start(ada(), agent, "go", id="r")).id)
    head, entries = await journals(store).read(Key("ada", "run", "r"))
    same = {"state": head.state, "lane": head.lane, "data": head.data, "entries": entries}
    for owner in range(count // 200):
        keys = (Key(f"owner-{owner}", "run", str(number)) for number in range(200))
        await journals(store).commit(*(Change(key=key, due_in=3600, **same) for key in keys))
    return agent


async def work_of_a_sweep(url, agent, monkeypatch):
    """SQLite's steps, or the rows that PostgreSQL reads, for all that an idle worker does."""
    statements, swept = [], asyncio.Semaphore(0)
    with open_store(url) as store, monkeypatch.context() as patch:
        execute, due = store._execute, journals(store).due

        async def noted(*args):
            found = await due(*args)
            swept.release()
            return found

        patch.setattr(store, "_execute", lambda *a: statements.append(a[1:]) or execute(*a))
        patch.setattr(journals(store), "due", noted)
        async with DurableRuns(store, [agent]):
            await swept.acquire()
            tasks, threads = len(asyncio.all_tasks()), threading.active_count()
            statement, *values = statements[0]
            assert len(statements) == 1
    if url.startswith("sqlite"):
        steps, database = [], sqlite3.connect(url.removeprefix("sqlite:///"))
        database.set_progress_handler(lambda: steps.append(1), 1)
        database.execute(statement, values).fetchall()
        database.close()
        return len(steps), tasks, threads
    import psycopg

    def rows(plan):
        own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
        return own * plan["Actual Loops"] + sum(map(rows, plan.get("Plans", ())))

    with psycopg.connect(url) as database:
        database.execute("ANALYZE")
        explain = f"EXPLAIN (ANALYZE, FORMAT JSON) {statement.replace('?', '%s')}"
        return rows(database.execute(explain, values).fetchone()[0][0]["Plan"]), tasks, threads


async def test_ten_thousand_waiting_runs_cost_an_idle_worker_nothing(sql_url, monkeypatch):
    found = []
    for count in (0, 10_000):
        with open_store(sql_url) as store:
            agent = await copy_a_waiting_run(store, count)
        found.append(await work_of_a_sweep(sql_url, agent, monkeypatch))
    (work, tasks, threads), after = found
    assert after[0] <= work + 10
    assert (after[1], after[2] <= threads + 4) == (tasks, True)


OLD_WORKER = """
import sys
from ringfence import Agent, Conversation, RequestContext, ToolCall
from ringfence.errors import ConflictError
from ringfence.models import ScriptedModel
from ringfence.store import open_store

def hold():
    print("holding", flush=True)
    return input()

store = open_store(sys.argv[1])
agent = Agent(tools=[hold], model=ScriptedModel([ToolCall("hold"), "ok"]))
for prompt in iter(input, "exit"):
    try:
        with RequestContext(owner="ada"):
            agent.run_sync(prompt, conversation=Conversation(store, "c"))
        print("done", flush=True)
    except ConflictError:
        print("busy", flush=True)
"""


async def test_a_worker_of_the_first_release_and_a_durable_run_take_turns(sql_url, released_env):
    gate = Gate(needs_approval=True)
    agent = agent_of(ToolCall("gate"), "ok", tools=[gate.tool])
    command = sys.executable, "-c", OLD_WORKER, sql_url
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with open_store(sql_url) as store, subprocess.Popen(command, env=released_env, **pipes) as old:

        async def tell(line):
            print(line, file=old.stdin)
            return (await asyncio.to_thread(old.stdout.readline)).strip()

        async with DurableRuns(store, [agent]) as runs:
            assert await tell("old 1") == "holding"
            with pytest.raises(ConflictError):
                await runs.start(ada(), agent, "no", conversation="c", if_busy="refuse")
            await runs.start(ada(), agent, "new", conversation="c", id="r")
            assert (await runs.resume(ada(), "r")).status == "queued"
            assert await tell("held") == "done"
            run = await runs.wait(ada(), "r")
            assert await tell("while it waits") == "busy"
            await runs.decide(ada(), "r", run.pending[0].id, approve=True)
            await gate.entered.wait()
            assert await tell("while it runs") == "busy"
            gate.open.set()
            await runs.wait(ada(), "r")
            assert [await tell(line) for line in ("old 2", "held", "exit")] == [
                "holding",
                "done",
                "",
            ]
        texts = [message.content for message in Conversation.load(ada(), store, "c").messages]
    turns = ("old 1", "held"), ("new", "through"), ("old 2", "held")
    assert texts == [text for prompt, result in turns for text in (prompt, "", result, "ok")]


def stoppable():
    """An agent whose tool never ends, with events for the tool's start and its end."""
    entered, stopped = asyncio.Event(), asyncio.Event()

    async def forever():
        entered.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    return agent_of(ToolCall("forever"), said, tools=[forever]), entered, stopped


@steady
async def test_with_postgres_frozen_deadlines_and_cancellation_hold(fragile_postgres):
    """All at once, since each waits a moment for its last write. None may wait for the thaw."""
    parts = [stoppable() for _ in range(5)]
    agents = [agent.replace(name=str(n)) for n, (agent, *_) in enumerate(parts)]
    with open_store(fragile_postgres.url) as store:
        runs, here = (DurableRuns(store, some, lease=60) for some in (agents[:2], agents[2:3]))
        await here.__aenter__()
        await runs.start(ada(budget=Budget(timeout=2)), agents[0], "go", id="late")
        await runs.start(ada(), agents[1], "go", id="dropped")
        await here.start(ada(), agents[2], "go", id="left")
        timed, ctx = ada(budget=Budget(timeout=2)), ada()
        late, dropped, plain_late, plain = map(
            asyncio.create_task,
            [
                runs.resume(ada(), "late"),
                runs.resume(ada(), "dropped"),
                agents[3].run("go", ctx=timed, conversation=Conversation(store, "a")),
                agents[4].run("go", ctx=ctx, conversation=Conversation(store, "b")),
            ],
        )
        await asyncio.gather(*(entered.wait() for _, entered, _ in parts))
        with fragile_postgres.frozen():
            readers = [runs.wait(ada(), "late"), runs.cancel(ada(), "left"), runs.list(ada())]
            readers = [asyncio.wait_for(reader, 0.2) for reader in readers]
            dropped.cancel()
            plain.cancel()
            async with asyncio.timeout(9):
                waits = *readers, dropped, plain, plain_late, here.aclose(grace=0)
                outcomes = await asyncio.gather(*waits, return_exceptions=True)
                await asyncio.gather(*(stopped.wait() for *_, stopped in parts))
        kinds = [TimeoutError] * 3 + [asyncio.CancelledError] * 2
        assert [type(outcome) for outcome in outcomes[:5]] == kinds
        assert (outcomes[5].stop_reason, outcomes[6]) == ("timeout", None)
        assert (await late).result.stop_reason == "timeout"
        assert "outcome unknown" in (await here.wait(ada(), "late")).transcript()
        async with runs:
            assert "outcome unknown" in (await runs.wait(ada(), "dropped")).result.output


@pytest.mark.parametrize("durable", [False, True])
async def test_a_turn_is_kept_though_postgres_is_down_as_it_is_saved(fragile_postgres, durable):
    outage, calls = fragile_postgres.down(), []

    def pay():
        outage.__enter__()
        calls.append(restart := threading.Timer(0.3, outage.__exit__, [None] * 3))
        restart.start()
        return "paid"

    agent = agent_of(ToolCall("pay"), said, tools=[pay])
    with open_store(fragile_postgres.url) as store:
        try:
            if durable:
                runs = DurableRuns(store, [agent])
                await runs.start(ada(), agent, "go", id="r", conversation="c")
                await runs.resume(ada(), "r")
            else:
                await agent.run("go", ctx=ada(), conversation=Conversation(store, "c"))
        finally:
            calls[0].join()
        after = await agent_of(said).run("next", ctx=ada(), conversation=Conversation(store, "c"))
    assert (after.output, len(calls)) == ("go|paid|next", 1)
