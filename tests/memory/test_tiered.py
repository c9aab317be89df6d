import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Agent, RequestContext
from ringfence.errors import ConflictError, ContextClosedError, LimitError, StoreError, UsageError
from ringfence.memory import TieredMemory
from ringfence.models import ScriptedModel
from ringfence.store import Write, open_store
from tests.memory.locks import watch


@pytest.fixture
def store():
    return open_store("memory:")


@pytest.fixture
def ada():
    return RequestContext(owner="ada")


def tiny(store, **options):
    return TieredMemory(store, hot_tokens=2, warm_entries=2, count_tokens=len, **options)


def test_overflow_demotes_and_a_read_promotes(store, ada):
    memory = tiny(store)

    def tiers():
        return [memory.locate(ada, key) for key in "abcdez"]

    for key in "abcde":
        memory.write(ada, key, key.upper())
    assert tiers() == ["cold", "warm", "warm", "hot", "hot", None]
    assert memory.read(ada, "c") == "C"
    assert tiers() == ["cold", "warm", "hot", "warm", "hot", None]
    assert memory.read(ada, "a") == "A"
    assert tiers() == ["hot", "cold", "hot", "warm", "warm", None]
    memory.flush()
    assert tiers() == ["cold"] * 5 + [None]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("rwwd"), st.sampled_from("abcdef"), st.text(max_size=3))),
    st.sampled_from([1, 2000, 10**6]),
)
def test_it_behaves_as_a_dict(moves, max_chars):
    ada, expected = RequestContext(owner="ada"), {}
    memory = tiny(open_store("memory:"), max_chars=max_chars, cold_entries=6)
    for move, key, text in moves:
        if move == "w":
            memory.write(ada, key, text)
            expected[key] = text
        elif move == "d":
            memory.delete(ada, key)
            expected.pop(key, None)
        else:
            assert memory.read(ada, key) == expected.get(key)
    assert [memory.read(ada, key) for key in "abcdef"] == [*map(expected.get, "abcdef")]


def test_every_write_survives_a_restart_without_a_flush(sql_url, ada):
    with open_store(sql_url) as store:
        TieredMemory(store).write(ada, "k\0", "half \ud800 of it")
    with open_store(sql_url) as store:
        assert TieredMemory(store).search(ada, "half") == [("k\0", "half \ud800 of it")]


def test_flush_shows_what_another_worker_changed(store, ada):
    one, two = TieredMemory(store), TieredMemory(store)
    one.write(ada, "k", "old")
    two.write(ada, "k", "new")
    with one._shelves.of(ada):  # A shelf that is in use is emptied too.
        one.flush()
        assert one.read(ada, "k") == "new"


def test_owners_are_kept_apart(store, ada):
    memory, bob = TieredMemory(store), RequestContext(owner="bob")
    memory.write(ada, "k", "secret")
    assert (memory.read(bob, "k"), memory.locate(bob, "k")) == (None, None)
    assert memory.search(bob, "secret") == []
    memory.delete(bob, "k")
    memory.clear(bob)
    assert memory.read(ada, "k") == "secret"
    with pytest.raises(UsageError, match="owner"):
        memory.read(RequestContext(), "k")
    ada.close()
    with pytest.raises(ContextClosedError):
        memory.read(ada, "k")


def test_all_owners_together_stay_within_max_chars(store):
    memory = TieredMemory(store, max_chars=50_000)
    owners = [RequestContext(owner=f"user-{n}") for n in range(200)]
    gc.disable()  # A shelf must be freed at once, not by the collector.
    try:
        for ctx in owners:
            memory.write(ctx, "k", ctx.owner + "x" * 5000)
        assert 5 < len(memory._shelves._shelves) <= 10
    finally:
        gc.enable()
    assert all(memory.read(ctx, "k").startswith(ctx.owner) for ctx in owners)


def test_a_full_memory_refuses_new_entries_until_some_are_removed(store, ada):
    memory = TieredMemory(store, cold_entries=450)
    for n in range(450):
        memory.write(ada, f"k{n}", "text")
    with pytest.raises(LimitError, match="cold_entries"):
        memory.write(ada, "more", "text")
    assert memory.read(ada, "more") is None
    TieredMemory(store, cold_entries=1).write(ada, "k0", "replaced")
    TieredMemory(store).delete(ada, "k1")
    memory.clear(ada)
    assert (store.list("ada", "memory"), memory.read(ada, "k1")) == ([], None)
    TieredMemory(store, cold_entries=1).write(ada, "more", "text")


def test_two_workers_cannot_both_take_the_last_place(store, ada, monkeypatch):
    both, write = threading.Barrier(2), store.write
    monkeypatch.setattr(store, "write", lambda *args: (both.wait(5), write(*args)))
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(tiny(store, cold_entries=1).write, ada, key, "x") for key in "ab"]
    assert {type(job.exception()) for job in jobs} == {type(None), LimitError}


def test_endless_conflicts_end_in_an_error(store, ada, monkeypatch):
    def conflict(*args):
        raise ConflictError("again")

    memory = TieredMemory(store)
    monkeypatch.setattr(store, "write", conflict)
    with pytest.raises(ConflictError, match="keep changing"):
        memory.write(ada, "k", "text")
    assert memory.read(ada, "k") is None


@pytest.mark.parametrize("max_chars", [1, 10**6])
def test_a_slow_promotion_cannot_bring_back_an_old_text(store, ada, monkeypatch, max_chars):
    memory = TieredMemory(store, max_chars=max_chars)
    memory.write(ada, "k", "old")
    memory.flush()
    writer = threading.Thread(target=memory.write, args=(ada, "k", "new"))

    def slow_get(*args):
        record = get(*args)
        if args[2] == "k":
            monkeypatch.undo()
            writer.start()
            writer.join(0.1)
        return record

    get = store.get
    monkeypatch.setattr(store, "get", slow_get)
    with memory._shelves.of(ada):
        assert memory.read(ada, "k") == "old"
        writer.join()
        assert memory.read(ada, "k") == "new"


def test_two_first_calls_of_one_owner_share_one_shelf(store, ada, monkeypatch):
    from ringfence.memory import tiered

    memory, make = TieredMemory(store), tiered.Shelf
    other = threading.Thread(target=memory.write, args=(ada, "a", "x"))

    def slow(*args):
        monkeypatch.undo()
        other.start()
        other.join(0.1)
        return make(*args)

    monkeypatch.setattr(tiered, "Shelf", slow)
    memory.write(ada, "b", "x")
    other.join()
    assert [memory.locate(ada, key) for key in "ab"] == ["hot", "hot"]


def test_search_favours_rare_words_then_new_entries(store, ada):
    memory = tiny(store)
    memory.write(ada, "rare", "Zebra")
    for n in range(300):
        memory.write(ada, f"k{n}", "what is the weather")
    memory.write(ada, "other", "nothing alike")
    found = memory.search(ada, "What is the zebra?", limit=3)
    assert [key for key, _ in found] == ["rare", "k299", "k298"]
    assert memory.search(ada, "?!") == memory.search(ada, "absent") == []


def test_search_reads_no_stored_entry_when_the_upper_tiers_answer(store, ada, monkeypatch):
    memory = TieredMemory(store)
    memory.write(ada, "a", "red fox")
    memory.write(ada, "b", "red hen")
    monkeypatch.setattr(store, "list", None)
    assert memory.search(ada, "red", limit=1) == [("b", "red hen")]


def test_a_newer_format_is_refused(store, ada):
    store.write("ada", Write("memory", "k", {"version": 2, "text": "?"}))
    with pytest.raises(StoreError, match="newer release"):
        TieredMemory(store).read(ada, "k")


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda m, ctx: m.write(ctx, "", "x"), UsageError),
        (lambda m, ctx: m.write(ctx, "k" * 201, "x"), UsageError),
        (lambda m, ctx: m.write(ctx, "k", None), UsageError),
        (lambda m, ctx: m.write(ctx, "k", "x" * 1_000_001), LimitError),
        (lambda m, ctx: m.read(ctx, 1), UsageError),
        (lambda m, ctx: m.search(ctx, None), UsageError),
        (lambda m, ctx: m.search(ctx, "x", limit=0), UsageError),
        (lambda m, ctx: TieredMemory("memory:"), UsageError),
        (lambda m, ctx: TieredMemory(m._store, count_tokens=4), UsageError),
        (lambda m, ctx: TieredMemory(m._store, hot_tokens=None), UsageError),
    ],
)
def test_bad_input_is_refused(store, ada, call, error):
    with pytest.raises(error):
        call(TieredMemory(store), ada)


def test_shared_state_is_touched_only_under_its_lock(store, ada):
    memory = TieredMemory(store)
    with memory._shelves.of(ada) as shelf:
        found = [watch(shelf._hot, "_entries"), watch(shelf, "_hot", "_warm", "_edition")]
        found.append(watch(memory._shelves, "_recent", "_shelves"))
        memory.write(ada, "k", "text")
        assert (memory.search(ada, "text"), memory.locate(ada, "k")) == ([("k", "text")], "hot")
        Agent(model=ScriptedModel(["x"]), memory=memory).run_sync("hi", ctx=ada)
        memory.flush()
    assert found == [[], [], []]
