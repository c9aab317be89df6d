"""A stored conversation writes before it acts, and its lock outlives no worker for long."""

import asyncio
import subprocess
import sys
import time
import warnings
from copy import copy

import pytest

from ringfence import Agent, Budget, Conversation, RequestContext, ToolCall
from ringfence.agent.conversations import lock, value
from ringfence.errors import ConflictError, LimitError, NotFoundError, StoreError, UsageError
from ringfence.models import ScriptedModel
from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Key, journals
from tests.agent.kit import Hang, results, scripted
from tests.clock import steady
from tests.released.tree import python

PROMPTS = scripted(lambda r: ",".join(m.content for m in r.messages if m.is_prompt))
KILLED = """
import os, signal, sys
from ringfence import Agent, Conversation, RequestContext, ToolCall
from ringfence.models import ScriptedModel
from ringfence.store import open_store

async def refund():
    os.kill(os.getpid(), signal.SIGKILL)

agent = Agent(tools=[refund], model=ScriptedModel([ToolCall("refund")]))
chat = Conversation(open_store(sys.argv[1]), "c", lease=float(sys.argv[2]))
agent.run_sync("pay", ctx=RequestContext(owner="ada"), conversation=chat)
"""
OLD = """
import sys
from ringfence import Agent, Conversation, RequestContext, ToolCall
from ringfence.errors import ConflictError
from ringfence.models import ScriptedModel
from ringfence.store import open_store

chat = Conversation(open_store(sys.argv[1]), "c")
agent = Agent(model=ScriptedModel([lambda r: str(len(r.messages))]))
try:
    print(agent.run_sync("old", ctx=RequestContext(owner="ada"), conversation=chat).output)
except ConflictError:
    print("busy")
"""


def ada(**options):
    return RequestContext(owner="ada", **options)


async def say(store, prompt, agent=PROMPTS, **options):
    return await agent.run(prompt, ctx=ada(), conversation=Conversation(store, "c", **options))


async def test_a_kill_in_a_tool_leaves_the_prompt_and_the_call_and_a_short_lock(sql_url):
    assert subprocess.run([sys.executable, "-c", KILLED, sql_url, "1"]).returncode == -9
    with open_store(sql_url) as store:
        saved = Conversation.load(ada(), store, "c")
        assert results(saved) == ["The call was cancelled; outcome unknown."]
        while (await journals(store).read(Key("ada", "conversation", "c")))[0].held:
            await asyncio.sleep(0.05)
        assert (await say(store, "again")).output == "pay,again"


async def test_the_default_lock_is_ten_seconds_and_old_workers_read_three_hundred(any_store):
    async def look():
        [lease] = taken
        return lease, round(
            any_store.get("ada", "conversation", "c").data["lease"] - time.time(), -2
        )

    taken, make = [], journals(any_store).lease
    journals(any_store).lease = lambda key, seconds, lost: (
        taken.append(seconds) or make(key, seconds)
    )
    result = await say(any_store, "go", scripted(ToolCall("look"), "ok", tools=[look]))
    assert results(result) == ["[10.0,300.0]"]
    assert any_store.get("ada", "conversation", "c").data["lease"] == 0


@steady
async def test_a_slow_tool_keeps_the_lock_from_new_workers_and_old(any_store):
    async def slow():
        first = any_store.get("ada", "conversation", "c").data["lease"]
        while any_store.get("ada", "conversation", "c").data["lease"] < first + 0.7:
            await asyncio.sleep(0.02)
        with pytest.raises(ConflictError):
            await say(any_store, "intruder")
        return "kept"

    agent = scripted(ToolCall("slow"), "ok", tools=[slow])
    assert results(await say(any_store, "go", agent, lease=0.6)) == ["kept"]


async def test_a_run_that_lost_its_lock_starts_no_tool(store):
    async def steal(_):
        await journals(store).commit(Change(key=Key("ada", "conversation", "c"), force=True))
        return ToolCall("pay")

    paid = []

    async def pay():
        paid.append(True)

    with pytest.raises(ConflictError):
        await say(store, "go", scripted(steal, "ok", tools=[pay]))
    assert paid == []


async def test_an_old_worker_and_a_new_one_never_interleave(sql_url, released_env, tmp_path):
    (script := tmp_path / "old.py").write_text(OLD)

    def old():
        return python(script, sql_url, env=released_env).strip()

    with open_store(sql_url) as store:
        result = await say(store, "new", scripted(ToolCall("old"), "ok", tools=[old]))
        assert (results(result), old()) == (["busy"], "5")
        assert (await say(store, "newer")).output == "new,old,newer"


async def test_a_lock_that_only_an_old_worker_knows_is_kept():
    store = open_store("memory:")
    await say(store, "one")
    head = store.get("ada", "conversation", "c").data
    store.write("ada", Write("conversation", "c", head | {"lease": time.time() + 300}))
    with pytest.raises(ConflictError):
        await say(store, "two")
    with pytest.raises(ConflictError):
        Conversation(store, "c").delete(ada())


async def test_with_no_store_it_takes_one_run_and_a_copy_keeps_its_owner():
    hang, chat = Hang(), Conversation()
    agent = scripted(ToolCall("hang"), tools=[hang.tool])
    task = asyncio.create_task(agent.run("one", ctx=ada(), conversation=chat))
    await hang.started.wait()
    with pytest.raises(ConflictError):
        await PROMPTS.run("two", ctx=ada(), conversation=chat)
    task.cancel()
    await asyncio.wait([task])
    with pytest.raises(NotFoundError):
        await PROMPTS.run("go", ctx=RequestContext(owner="eve"), conversation=copy(chat))


async def test_a_request_from_before_an_erase_starts_no_conversation():
    store, old = open_store("memory:"), ada()
    store.erase("ada")
    with pytest.raises(StoreError, match="erased"):
        await PROMPTS.run("private", ctx=old, conversation=Conversation(store, "c"))
    assert store.export("ada")["records"] == []


@pytest.mark.parametrize("then", ["run", "delete"])
@steady
async def test_a_store_that_stands_still_holds_up_no_deadline(monkeypatch, then):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)
    store, thaw = open_store("memory:"), asyncio.Event()
    commit, chat = journals(store).commit, Conversation(store, "c")

    async def frozen(*changes):
        await thaw.wait()
        await commit(*changes)

    monkeypatch.setattr(journals(store), "commit", frozen)
    result = await PROMPTS.run("late", ctx=ada(budget=Budget(timeout=0.05)), conversation=chat)
    assert result.stop_reason == "timeout"
    result = await PROMPTS.run("too soon", ctx=ada(budget=Budget(timeout=0.05)), conversation=chat)
    assert result.stop_reason == "timeout"
    # Whoever comes next waits for the write that was left behind, and is not refused.
    asyncio.get_running_loop().call_soon(thaw.set)
    if then == "run":
        assert (await say(store, "next")).output == "late,next"
    else:
        await asyncio.to_thread(chat.delete, ada())
        assert store.list("ada", "conversation") == []


async def test_an_erase_stops_a_run_and_nothing_is_written_back(store):
    hang = Hang()
    task = asyncio.create_task(say(store, "private", scripted(ToolCall("hang"), tools=[hang.tool])))
    await hang.started.wait()
    store.erase("ada")
    with pytest.raises((ConflictError, StoreError)):
        await task
    assert "private" not in str(store.export("ada"))


async def test_a_prompt_past_the_size_limit_is_refused_before_it_is_written(store, monkeypatch):
    monkeypatch.setattr(value, "MAX_JSON_CHARS", 100_000)
    await say(store, "é" * 3000, scripted("ok"))
    with pytest.raises(LimitError, match="Start a new one"):
        await say(store, "é" * 3000, scripted("ok"))
    saved = Conversation.load(ada(), store, "c")
    assert len(Conversation.from_json(saved.to_json()).messages) == 2


async def test_a_conversation_that_lost_its_model_object_warns(store, caplog):
    own, chat = ScriptedModel(["tenant's"]), lambda: Conversation(store, "c")
    for _ in range(2):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            await PROMPTS.run("go", ctx=ada(model=own), conversation=chat())
            await Agent(model=lambda ctx: own).run("go", ctx=ada(), conversation=chat())
    with pytest.warns(RuntimeWarning, match="Give the model again"):
        await PROMPTS.run("go", ctx=ada(), conversation=chat())
    assert "Give the model again" in caplog.text


async def test_list_pages_one_owners_conversations(any_store):
    for name in "bac":
        await PROMPTS.run(name, ctx=ada(document=name), conversation=Conversation(any_store, name))
    first = Conversation.list(ada(), any_store, limit=2)
    assert [(c.id, c.document, c.messages[0].content) for c in first] == [("a",) * 3, ("b",) * 3]
    [last] = Conversation.list(ada(), any_store, after="b")
    with pytest.raises(NotFoundError):
        await PROMPTS.run("go", ctx=RequestContext(owner="eve"), conversation=last)
    assert (await PROMPTS.run("d", ctx=ada(), conversation=last)).output == "c,d"
    assert Conversation.list(RequestContext(owner="eve"), any_store) == []
    with pytest.raises(UsageError, match="open_store"):
        Conversation.list(ada(), "memory:")
    for read in (Conversation.list, lambda *args: Conversation.load(*args, "a")):
        with pytest.raises(UsageError, match="RequestContext first"):
            read("ada", any_store)
