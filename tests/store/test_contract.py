"""One contract, on every back end."""

import asyncio
import copy
import enum
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from itertools import count
from types import MappingProxyType

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ringfence.errors import ConflictError, LimitError, StoreError, UsageError
from ringfence.store import Record, Write, open_store

AWKWARD = ["\0", "a\0b", "%", "_", "'; DROP TABLE x;--", "?", "%s", "A", "a", "é", "1", "01"]
AWKWARD += ["\ud800", "\ud83d\ude00", "\U0001f600", "\uffff", "\U0010ffff"]


def test_any_text_round_trips_and_sorts_by_code_point(store):
    for text in AWKWARD:
        store.write(text, Write(text, text, {text: text}, 0))
        assert store.get(text, text, text) == Record(text, 1, {text: text})
    store.write("ada", *(Write("k", text, {}) for text in AWKWARD))
    assert [record.id for record in store.list("ada", "k")] == sorted(AWKWARD)
    for text in AWKWARD:
        found = [record.id for record in store.list("ada", "k", prefix=text)]
        assert found == sorted(other for other in AWKWARD if other.startswith(text))


def test_it_behaves_like_a_dict_of_versions(store):
    ids = st.sampled_from(["a", "a\0", "ab", "b", "é"])
    data = st.none() | st.fixed_dictionaries({"n": st.integers()})
    batches = st.lists(st.builds(Write, st.just("k"), ids, data, st.none() | st.integers(0, 2)))
    owners = count()

    @settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=HealthCheck)
    @given(st.lists(batches, max_size=6), ids | st.just(""), ids | st.just(""), st.integers(1, 4))
    def check(history, prefix, after, limit):
        owner, model = f"owner-{next(owners)}", {}
        for batch in history:
            staged, refused = dict(model), False
            for write in batch:
                version = staged.pop(write.id).version if write.id in staged else 0
                refused |= write.version not in (None, version)
                if write.data is not None:
                    staged[write.id] = Record(write.id, version + 1, write.data)
            if refused:
                with pytest.raises(ConflictError):
                    store.write(owner, *batch)
            else:
                store.write(owner, *batch)
                model = staged
            assert store.list(owner, "k") == [model[key] for key in sorted(model)]
        page = [model[key] for key in sorted(model) if key.startswith(prefix) and key > after]
        assert store.list(owner, "k", prefix=prefix, after=after, limit=limit) == page[:limit]

    check()


def test_versions_guard_every_kind_of_write(store):
    store.write("ada", Write("k", "x", {"n": 1}, 0))
    store.write("ada", Write("k", "x", {"n": 2}, 1))
    for data in ({}, None):
        for version in (0, 1, 3):
            with pytest.raises(ConflictError, match="nothing was written"):
                store.write("ada", Write("k", "a", {}), Write("k", "x", data, version))
    assert store.list("ada", "k") == [Record("x", 2, {"n": 2})]
    store.write("ada", Write("k", "x", None, 2), Write("k", "absent", None))
    assert store.get("ada", "k", "x") is None


def test_owners_and_kinds_are_apart(store):
    store.write("ada", Write("k", "x", {"by": "ada"}))
    for owner, kind in [("bob", "k"), ("ada", "other"), ("ad", "ak")]:
        assert store.get(owner, kind, "x") is None
        assert store.list(owner, kind) == []
        store.write(owner, Write(kind, "x", {}, 0), Write(kind, "x", {}, 1), Write(kind, "x", None))
    assert store.get("ada", "k", "x") == Record("x", 1, {"by": "ada"})


def test_data_is_copied_in_and_out_as_json(store):
    name, number = enum.StrEnum("Name", ["a"]).a, enum.IntEnum("Number", ["one"]).one
    inner = [1]
    data = {"list": inner, name: (name, number, 1.5, None, True, 10**30, MappingProxyType({}))}
    store.write("ada", Write("k", "x", MappingProxyType(data)))
    inner.append(2)
    store.get("ada", "k", "x").data["list"].append(3)
    store.list("ada", "k")[0].data["list"].append(4)
    expected = {"list": [1], "a": ["a", 1, 1.5, None, True, 10**30, {}]}
    assert repr(store.get("ada", "k", "x").data) == repr(expected)


def test_bad_input_is_refused_and_writes_nothing(store):
    good, loop = Write("k", "good", {}), {}
    loop["self"] = loop
    values = [object(), b"", float("nan"), {1}, {1: 2}, 10**5000]
    for bad in [
        *(Write("k", "x", {"v": value}) for value in values),
        *(Write("k", "x", {}, version) for version in (-1, "1", True, 2**63)),
        *(Write("k", "", {}), Write("", "x", {}), Write("k", 1, {}), Write("k", "x", []), [good]),
    ]:
        with pytest.raises(UsageError):
            store.write("ada", good, bad)
    for big in (Write("k", "x", loop), Write("k", "é" * 1000, {})):
        with pytest.raises(LimitError):
            store.write("ada", good, big)
    for options in ({"limit": 0}, {"limit": "1"}, {"after": None}):
        with pytest.raises(UsageError):
            store.list("ada", "k", **options)
    for owner in (None, "", 7):
        for use, arguments in [(store.get, "kx"), (store.list, "k"), (store.write, [good])]:
            with pytest.raises(UsageError, match=r"RequestContext\(owner="):
                use(owner, *arguments)
    assert store.list("ada", "k") == []


def test_racing_threads_lose_no_update_and_see_no_half_write(store):
    store.write("ada", Write("k", "a", {"n": 0}), Write("k", "b", {"n": 0}))
    start = threading.Barrier(12)

    def add(order):
        start.wait()
        added = 0
        while added < 5:
            a, b = store.list("ada", "k")
            assert a.data == b.data
            writes = [Write("k", r.id, {"n": r.data["n"] + 1}, r.version) for r in (a, b)]
            try:
                store.write("ada", *writes[::order])
                added += 1
            except ConflictError:
                pass

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(add, [1, -1] * 6))
    assert store.get("ada", "k", "b") == Record("b", 61, {"n": 60})


async def test_call_carries_the_context_and_leaves_the_loop_only_for_sql(store, store_url):
    variable = ContextVar("variable")
    variable.set("mine")
    assert await store.call(variable.get) == "mine"
    assert await store.call(dict, fn=1) == {"fn": 1}
    inline = await store.call(threading.get_ident) == threading.get_ident()
    assert inline == (store_url == "memory:")
    with pytest.raises(ConflictError):
        await store.call(store.write, "ada", Write("k", "x", {}, 5))


async def test_a_cancelled_call_ends_only_after_its_function(sql_url):
    entered, release = threading.Event(), threading.Event()
    with open_store(sql_url) as store:

        def slow():
            entered.set()
            release.wait(30)
            store.write("ada", Write("k", "x", {}))

        task = asyncio.create_task(store.call(slow))
        await asyncio.to_thread(entered.wait)
        for _ in range(10):
            task.cancel()
            await asyncio.sleep(0)
        assert not task.done()
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert store.get("ada", "k", "x")


async def test_a_closed_store_says_so(store):
    store.close()
    with pytest.raises(StoreError, match="closed"):
        store.get("ada", "k", "x")
    with pytest.raises(StoreError, match="closed"):
        await store.call(print)


@pytest.mark.parametrize(
    "url", [None, "", "mysql://u:secret@h/d", "sqlite://x", "sqlite:///", "sqlite:///:memory:"]
)
def test_a_wrong_url_is_refused(url):
    with pytest.raises(UsageError, match="memory:") as caught:
        open_store(url)
    assert "secret" not in str(caught.value)


def test_a_copy_is_the_same_store_and_a_pickle_names_the_fix(store):
    assert copy.deepcopy({"store": store})["store"] is store
    with pytest.raises(UsageError, match="module level"):
        pickle.dumps(store)
