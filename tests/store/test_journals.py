"""Leases and journals: one contract, on every back end."""

import asyncio
import json
import threading
from math import inf

import pytest

from ringfence.errors import ConflictError, LimitError, StoreError, UsageError
from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Head, Held, Key, LeaseLost, erased_at, journals

KEY = Key("ada", "run", "1")


async def add(store, owner, id, **fields):
    fields = {"state": "queued", "lane": "a", "due_in": 0} | fields
    await journals(store).commit(Change(key=Key(owner, "run", id), **fields))


def ids(heads):
    return [head.key.id for head in heads]


async def test_entries_and_the_head_round_trip(store):
    log, texts = journals(store), ['"\ud800"', '"\0"', '"?%s"', *map(str, range(700))]
    key = Key("\0\ud800", "run", "'?")
    assert await log.read(key) == (None, [])
    fields = {"state": "s\0", "lane": "l", "queue": "q", "data": {"a": "\ud800"}}
    await log.commit(Change(key=key, at=0, entries=texts[:2], **fields))
    log.commit_sync(Change(key=key, at=2, entries=texts[2:]))
    head = Head(key, 703, **fields, held=False, due=False)
    assert await log.read(key) == (head, texts)
    assert log.read_sync(key, 702) == (head, ["699"])
    assert log.read_sync(key, 703) == (head, [])
    with pytest.raises(ConflictError, match="703 entries, not 2"):
        await log.commit(Change(key=key, at=2, entries=["1"]))
    await log.commit(Change(key=key, delete=True), Change(key=key, at=0, entries=["1"]))
    assert await log.read(key) == (Head(key, 1, "", "", "", {}, False, False), ["1"])
    await log.commit(Change(key=key, entries=["2"]), Change(key=key, delete=True))
    assert await log.read(key) == (None, [])


async def test_one_holder_at_a_time(any_store):
    log, lost = journals(any_store), threading.Event()
    first, second = log.lease(KEY, 30, lost.set), log.lease(KEY, 30, pytest.fail)
    await log.commit(Change(key=KEY, lease=first, take=True))
    assert (await log.read(KEY))[0].held
    with pytest.raises(Held):
        await log.commit(Change(key=KEY, lease=second, take=True))
    with pytest.raises(LeaseLost):
        await log.commit(Change(key=KEY, lease=second, state="x"))
    assert not first.lost
    await log.commit(Change(key=KEY, lease=second, take=True, force=True))
    assert first.lost
    assert lost.is_set()
    with pytest.raises(LeaseLost):
        await log.commit(Change(key=KEY, lease=first, writes=[Write("k", "x", {})]))
    assert any_store.get("ada", "k", "x") is None
    await log.commit(Change(key=KEY, lease=second, release=True, writes=[Write("k", "x", {})]))
    assert await log.read(KEY) == (None, [])
    assert any_store.get("ada", "k", "x").version == 1
    assert not second.lost


async def test_a_token_does_not_outlive_a_delete_or_a_revocation(any_store):
    log = journals(any_store)
    for end in ({"delete": True}, {"force": True}):
        old, new = log.lease(KEY, 30), log.lease(KEY, 30)
        await log.commit(Change(key=KEY, lease=old, take=True, due_in=5))
        await log.commit(Change(key=KEY, **end))
        assert old.lost
        await log.commit(Change(key=KEY, lease=new, take=True))
        with pytest.raises(LeaseLost):
            await log.commit(Change(key=KEY, lease=old, release=True))
        await log.commit(Change(key=KEY, lease=new, delete=True))
    assert any_store.list("ada", "ringfence.lease") == []


async def test_a_refused_commit_changes_nothing_and_fails_only_its_caller(any_store):
    log = journals(any_store)

    def job(n):
        writes = [Write("k", f"a{n}", {}), Write("k", f"b{n}", {}, n % 2)]
        return log.commit(Change(key=Key("ada", "run", str(n)), state="s", writes=writes))

    outcomes = await asyncio.gather(*map(job, range(20)), return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [type(None), ConflictError] * 10
    assert len(any_store.list("ada", "k")) == 20
    heads = [log.read_sync(Key("ada", "run", str(n)))[0] for n in range(20)]
    assert [bool(head) for head in heads] == [True, False] * 10


async def test_of_racers_for_one_entry_one_wins(store):
    log = journals(store)
    racers = [log.commit(Change(key=KEY, at=0, entries=[str(n)])) for n in range(100)]
    outcomes = await asyncio.gather(*racers, return_exceptions=True)
    assert (await log.read(KEY))[1] == [str(outcomes.index(None))]
    assert outcomes.count(None) == 1


async def test_a_stranger_may_append_under_a_holder(store):
    log = journals(store)
    lease = log.lease(KEY, 30)
    await log.commit(Change(key=KEY, lease=lease, take=True, at=0, entries=["1"]))
    await log.commit(Change(key=KEY, at=1, entries=["2"]))
    with pytest.raises(ConflictError) as caught:
        await log.commit(Change(key=KEY, lease=lease, at=1, entries=["3"]))
    assert caught.type is ConflictError
    await log.commit(Change(key=KEY, lease=lease, at=2, entries=["3"], data={"n": 3}))
    await log.commit(Change(key=KEY, lease=lease, at=3, entries=["4", "5"]))
    await log.commit(Change(key=KEY, lease=lease, at=5, entries=["6"], state="s"))
    await log.commit(Change(key=KEY, lease=lease, at=6, entries=["7"], release=True))
    with pytest.raises(LeaseLost):
        await log.commit(Change(key=KEY, lease=lease, at=7, entries=["8"]))
    assert await log.read(KEY) == (Head(KEY, 7, "s", "", "", {"n": 3}, False, False), [*"1234567"])


async def test_lists_are_newest_first_and_by_owner(store):
    log = journals(store)
    for name, state, queue in [("c", "x", "q"), ("a", "y", "q"), ("b", "x", "")]:
        await add(store, "ada", name, state=state, queue=queue)
    await add(store, "bob", "z", state="x", queue="q")
    assert ids(await log.list("ada", "run")) == ["b", "a", "c"]
    assert ids(await log.list("ada", "run", state="x", limit=1)) == ["b"]
    assert ids(await log.list("ada", "run", queue="q")) == ["a", "c"]
    assert ids(await log.list("ada", "run", queue="")) == ["b"]
    assert await log.list("ada", "plan") == []
    assert (await log.first_in_queue("ada", "run", "q")).key.id == "c"
    assert await log.first_in_queue("ada", "run", "") is None


async def test_what_is_due(store):
    log = journals(store)
    await add(store, "ada", "later", due_in=60)
    await add(store, "ada", "other lane", lane="b")
    await add(store, "ada", "waits", queue="q", due_in=inf)
    await add(store, "ada", "second", queue="q")
    await add(store, "ada", "third", queue="q")
    await add(store, "bob", "own queue", queue="q")
    await add(store, "bob", "held", lease=log.lease(Key("bob", "run", "held"), 30), take=True)
    assert ids(await log.due("run", ["a", "a", "c"], 10)) == ["own queue"]
    await add(store, "ada", "waits", queue="", due_in=None)
    due = await log.due("run", ["a", "b"], 10)
    assert sorted(ids(due)) == ["other lane", "own queue", "second"]
    assert all(head.due and not head.held for head in due)
    assert await log.due("run", [], 10) == await log.due("plan", ["a"], 10) == []


async def test_owners_take_turns_among_what_is_due(store):
    log = journals(store)
    await asyncio.gather(*(add(store, "ada", f"a{n:03}") for n in range(200)))
    await add(store, "bob", "b")
    await add(store, "cy", "c")
    assert [ids(await log.due("run", ["a"], 1)) for _ in range(3)] == [["a000"], ["b"], ["c"]]
    assert ids(await log.due("run", ["a"], 4)) == ["a000", "b", "c", "a001"]


async def test_bad_changes_are_refused(store):
    log = journals(store)
    with pytest.raises(UsageError, match="one owner"):
        await log.commit(Change(key=KEY), Change(key=Key("bob", "run", "1")))
    with pytest.raises(LimitError):
        await log.commit(Change(key=Key("ada", "run", "é" * 1000)))
    with pytest.raises(UsageError, match="owner"):
        await log.commit(Change(key=Key(None, "run", "1")))
    good = [log.commit(Change(key=KEY, entries=[json.dumps(n)])) for n in range(3)]
    bad = log.commit(Change(key=KEY, state="s", data={"x": object()}))
    outcomes = await asyncio.gather(*good[:2], bad, good[2], return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [*[type(None)] * 2, TypeError, type(None)]
    assert log.read_sync(KEY)[1] == ["0", "1", "2"]
    store.close()
    with pytest.raises(StoreError, match="closed"):
        log.commit_sync(Change(key=KEY))


async def test_a_subclass_has_no_entries(own_store):
    log = journals(own_store)
    assert not log.keeps_entries
    for use in (
        log.commit(Change(key=KEY, entries=["1"])),
        log.list("ada", "run"),
        log.due("run", ["a"], 1),
    ):
        with pytest.raises(UsageError, match="open_store"):
            await use


async def test_each_read_needs_an_owner():
    log = journals(store := open_store("memory:"))
    nobodys = KEY._replace(owner="")
    for read in (log.read(nobodys), log.list("", "run"), log.first_in_queue(*nobodys)):
        with pytest.raises(UsageError, match="owner"):
            await read
    with pytest.raises(UsageError, match="owner"):
        erased_at(store, "")
