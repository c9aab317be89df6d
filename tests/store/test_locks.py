import asyncio
import sqlite3
import threading
from bisect import insort
from functools import partial
from types import SimpleNamespace

import pytest

from ringfence.errors import ConflictError, StoreError
from ringfence.store import Write, calls, database, memory, open_store, sqlite
from tests.store.racing import meeting, together


def test_two_writers_cannot_both_pass_the_version_check(monkeypatch):
    store = open_store("memory:")
    monkeypatch.setattr(memory, "Record", meeting(memory.Record))
    outcomes = together(lambda n: store.write("ada", Write("k", "x", {"n": n}, 0)), 1, 2)
    assert {type(outcome) for outcome in outcomes} == {type(None), ConflictError}


@pytest.mark.parametrize("how", ["get", "list"])
def test_a_reader_waits_for_the_whole_write(monkeypatch, how):
    store, seen = open_store("memory:"), []
    read = {"get": lambda: store.get("ada", "k", "b"), "list": lambda: store.list("ada", "k")[1:]}
    reader = threading.Thread(target=lambda: seen.append(read[how]()))

    def half_way(ids, key):
        if key == "b":
            reader.start()
            reader.join(0.1)
        insort(ids, key)

    monkeypatch.setattr(memory, "insort", half_way)
    store.write("ada", Write("k", "a", {}), Write("k", "b", {}))
    reader.join()
    assert seen[0]


def test_two_closers_do_not_each_hold_half_of_the_pool(tmp_path):
    store = open_store(f"sqlite:///{tmp_path}/db")
    get = store._pool._idle.get
    store._pool._idle.get = meeting(lambda: get(timeout=5))
    assert together(lambda _: store.close(), 1, 2) == [None, None]


def test_two_openers_cannot_both_find_the_file_empty(tmp_path, monkeypatch):
    look = meeting(lambda rows: rows)

    class Watched(sqlite3.Connection):
        def execute(self, statement, *values):
            cursor = super().execute(statement, *values)
            if "sqlite_master" in statement:
                return SimpleNamespace(fetchall=lambda: look(cursor.fetchall()))
            return cursor

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Watched))
    assert together(lambda _: open_store(f"sqlite:///{tmp_path}/db").close(), 1, 2) == [None, None]


def test_threads_queue_for_sqlite_and_do_not_spend_its_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "WAIT_SECONDS", 0)
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        store._change = meeting(store._change)
        assert together(lambda key: store.write("ada", Write("k", key, {})), *"ab") == [None, None]


def test_writers_that_queue_for_sqlite_give_up_and_hold_no_connection(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "CONNECTIONS", 2)
    monkeypatch.setattr(sqlite, "QUEUE_SECONDS", 0.01)
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        change, outcomes = store._change, []

        def stuck(*args):
            outcomes.extend(together(lambda key: store.write("ada", Write("k", key, {})), *"bc"))
            outcomes.append(store.list("ada", "k"))
            return change(*args)

        store._change = stuck
        store.write("ada", Write("k", "a", {}))
        assert [type(outcome) for outcome in outcomes] == [StoreError, StoreError, list]
        assert [record.id for record in store.list("ada", "k")] == ["a"]


async def test_calls_that_hold_every_thread_can_still_make_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "THREADS", 2)
    both = threading.Barrier(2, timeout=10)
    with open_store(f"sqlite:///{tmp_path}/db") as store:

        def run_a_loop():
            both.wait()
            return asyncio.run(store.call(store.list, "ada", "k"))

        tasks = [asyncio.create_task(store.call(run_a_loop)) for _ in range(2)]
        _, stuck = await asyncio.wait(tasks, timeout=10)
        assert not stuck
        assert [call.result() for call in tasks] == [[], []]
