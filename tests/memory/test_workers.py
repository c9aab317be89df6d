"""Memory when there is more than one worker, and more than one owner."""

import asyncio
import threading

import pytest

from ringfence import Agent, Conversation, RequestContext, ToolCall
from ringfence.errors import StoreError
from ringfence.memory import TieredMemory
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from tests.memory.test_window import chat, recall, shown


def ada():
    return RequestContext(owner="ada")


LOOKS = [
    lambda memory: memory.read(ada(), "k"),
    lambda memory: memory.locate(ada(), "k"),
    lambda memory: memory.search(ada(), "secret", limit=1),
]


@pytest.mark.parametrize("how", ["clear", "delete", "erase", "erase and write"])
def test_what_another_worker_removes_is_gone_here(sql_url, how):
    with open_store(sql_url) as here, open_store(sql_url) as there:
        for look in LOOKS:
            one, two = TieredMemory(here), TieredMemory(there)
            there.erase("ada")
            one.write(ada(), "k", "secret")
            assert look(one)
            if how == "clear":
                two.clear(ada())
            elif how == "delete":
                two.delete(ada(), "k")
            else:
                there.erase("ada")
            if how == "erase and write":  # The count's record is at its old version again.
                two.write(ada(), "other", "x")
            assert not look(one)


def test_an_entry_that_was_read_as_the_first_write_landed_is_erased_too(tmp_path, monkeypatch):
    url = f"sqlite:///{tmp_path}/db"
    with open_store(url) as here, open_store(url) as there:
        memory, get = TieredMemory(here), here.get

        def racing(owner, kind, id):
            if id == "k":
                TieredMemory(there).write(ada(), "k", "secret")
            return get(owner, kind, id)

        with monkeypatch.context() as patch:
            patch.setattr(here, "get", racing)
            assert memory.read(ada(), "k") == "secret"
        there.erase("ada")
        assert memory.read(ada(), "k") is None


def test_a_write_here_does_not_hide_a_change_made_there(store):
    one, two = TieredMemory(store), TieredMemory(store)
    one.write(ada(), "k", "old")
    two.write(ada(), "k", "new")
    one.write(ada(), "other", "x")
    assert (one.locate(ada(), "other"), one.read(ada(), "k")) == ("hot", "new")


async def test_an_erase_leaves_none_of_the_owners_text_in_the_process():
    store, bo = open_store("memory:"), RequestContext(owner="bo")
    memory = TieredMemory(store, hot_tokens=200)
    for ctx in (ada(), bo):
        await shown(memory, ctx, chat(50))
    with memory._shelves.of(ada()) as shelf:
        store.erase("ada")
        store.erase("nobody")
        assert shelf.resident() == []
        assert memory._shelves.find(("bo",)).resident()
        assert [name[0] for name in memory._shelves._recent] == ["bo", "bo"]


async def test_a_run_under_way_archives_nothing_after_an_erase(store):
    async def leave() -> str:
        await store.call(store.erase, "ada")
        return "x" * 5000

    model = ScriptedModel([ToolCall("leave"), "never"])
    agent = Agent(tools=[leave], model=model, memory=TieredMemory(store, hot_tokens=200))
    with pytest.raises(StoreError, match="erased"):
        await agent.run("secret", ctx=ada(), conversation=Conversation())
    assert store.export("ada")["records"] == []


def test_a_search_of_the_store_excludes_the_same_owners_other_searches(monkeypatch):
    memory, held = TieredMemory(store := open_store("memory:")), []
    with memory._shelves.of(ada()) as shelf:
        monkeypatch.setattr(store, "list", lambda *_, **__: held.append(shelf.scanning.locked()))
        assert (memory.search(ada(), "word"), held) == ([], [True])


async def test_one_owners_recalls_go_one_at_a_time_and_hold_up_nobody(store, monkeypatch):
    memory, bo = TieredMemory(store), RequestContext(owner="bo")
    for ctx in (ada(), bo):
        memory.write(ctx, "k", f"word of {ctx.owner}")
    go, scanning, search = threading.Event(), [], memory.search

    def slow(ctx, *args, **options):
        if ctx.owner == "ada":
            scanning.append(threading.current_thread())
            assert go.wait(10)
        return search(ctx, *args, **options)

    monkeypatch.setattr(memory, "search", slow)
    flood = [asyncio.create_task(recall(memory, ada(), query="word")) for _ in range(32)]
    while not scanning:
        await asyncio.sleep(0.001)
    assert "word of bo" in await recall(memory, bo, query="word")
    assert len(scanning) == 1
    flood.pop().cancel()
    go.set()
    assert {*await asyncio.gather(*flood)} == {"[k]\nword of ada"}
    assert len(scanning) == 31
