"""Changes to one record that wait, race or come from before an erase."""

import threading
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Agent, RequestContext
from ringfence.errors import StoreError
from ringfence.limits import Quota, RateLimit, ledger
from ringfence.store import Write, open_store
from ringfence.store.inner import Erased, Key, attached
from tests.a2a.wire import JSON
from tests.limits.test_quota import Model
from tests.memory.locks import watch
from tests.services import until

KEY = Key("ada", "k", "x")


@pytest.fixture
def sqlite(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        yield store


def add(data):
    data["n"] = data.get("n", 0) + 1


def test_a_change_that_loses_a_race_is_made_again(store):
    def overtaken(data):
        if "n" not in data:
            store.write("ada", Write("k", "x", {"format": 1, "n": 10}))
        add(data)

    ledger.enter(store, KEY, overtaken).result(10)
    assert store.get(*KEY).data["n"] == 11


def test_of_changes_that_share_a_write_only_those_from_before_an_erase_are_refused(sqlite):
    old, entered, go, entries = (
        RequestContext(owner="ada"),
        threading.Event(),
        threading.Event(),
        [],
    )
    sqlite.erase("ada")
    ledger.enter(sqlite, KEY, lambda data: entered.set() or go.wait(10))
    assert entered.wait(10)
    for ctx in (RequestContext(owner="ada"), old, RequestContext(owner="ada")):
        with ctx.bind():
            entries.append(ledger.enter(sqlite, KEY, add))
    go.set()
    assert [type(entry.exception(10)) is Erased for entry in entries] == [False, True, False]
    assert sqlite.get(*KEY).data["n"] == 2


def test_shared_state_is_touched_only_under_its_lock(sqlite):
    ours = attached(sqlite, ledger._ledgers).get()
    waiting, unlocked = ours._waiting, watch(ours, "_waiting")
    ledger.enter(sqlite, KEY, add).result(10)
    until(lambda: not waiting)
    assert unlocked == []


@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from(["periods", "seconds", "line", "next"]), JSON))
def test_a_damaged_record_is_a_store_error(data):
    store = open_store("memory:")
    with suppress(Exception):  # Not every value can be stored.
        store.write(
            "ada", *(Write(k, "day", data | {"format": 1}) for k in ("ringfence.quota", "k"))
        )
    limit = RateLimit(store, "day", requests_per_minute=5)
    with suppress(StoreError):
        ledger.enter(store, Key("ada", "k", "day"), lambda d: limit._book("c", 1, d)).result()
    with suppress(StoreError):
        ctx = RequestContext(owner="ada", quota=Quota(store))
        assert Agent(model=Model()).run_sync("Go.", ctx=ctx).output == "ok"
