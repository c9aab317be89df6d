"""What threads share is touched only under its lock."""

import sys

import pytest

from ringfence import RequestContext
from ringfence.agent.conversations.lock import Kept
from ringfence.agent.conversations.value import Carried
from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Key, Lease, journals
from ringfence.store.journal.backend import Job
from ringfence.store.journal.committer import Committer
from ringfence.store.journal.heartbeat import Heartbeat
from ringfence.store.turns import Turns
from tests.memory.locks import watch

KEY = Key("ada", "run", "1")


def watch_with(lock, instance, *names):
    instance._lock = lock
    return watch(instance, *names)


async def test_the_memory_stores_rows():
    log = journals(store := open_store("memory:"))
    lease = log.lease(KEY, 30)
    lease.drop()  # So that no heartbeat holds the lock meanwhile.
    unlocked = watch(store, "_records", "_ids"), watch_with(store._lock, store._rows, "heads")
    writes = [Write("k", "x", {})]
    await log.commit(Change(key=KEY, lease=lease, take=True, due_in=0, writes=writes))
    assert log._backend.renew([lease], extend=True)
    assert [(await log.read(KEY))[0]] == await log.list("ada", "run")
    assert await log.due("run", [""], 1) == []
    assert store.export("ada")["journals"]
    store.erase("ada")
    assert unlocked == ([], [])


def test_the_commit_queue():
    committer, job = Committer(None), Job([Change(key=KEY)], [])
    committer._queue.push("ada", job)
    unlocked = watch_with(committer._work, committer, "_queue")
    committer.abandon(job)
    assert unlocked == []


def test_the_leases_and_their_ends():
    class Watched(Lease):
        def __setattr__(self, name, value):
            if name == "until" and not beat._wake._is_owned():
                unlocked.append(sys._getframe(1).f_code.co_name)
            super().__setattr__(name, value)

    beat = Heartbeat(log := journals(open_store("memory:"))._backend)
    beat._running, lease = True, Lease(KEY, 30, None)  # This test is its thread.
    unlocked, lease.__class__ = watch_with(beat._wake, beat, "_held"), Watched
    beat.note(KEY, lease.token, lease, float("inf"))
    log.renew = lambda leases, extend: {lease.token: 30} if extend else {}
    beat._beat([lease], extend=True)
    beat.look_at("ada")
    assert (lease.lost, unlocked) == (True, [])


def test_the_turns_at_sqlites_writer():
    turns = Turns()
    unlocked = watch(turns, "_waiting", "_taken")
    with turns.take("ada", None), pytest.raises(ZeroDivisionError):
        turns.take("bob", lambda: 1 / 0)
    assert unlocked == []


async def test_the_count_of_each_owners_calls(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        unlocked = watch(store._calls, "_running")
        await store.call(store.get, "ada", "k", "x")
    assert unlocked == []


def test_a_conversations_owner_and_run():
    kept = Kept(None, "c", Carried(), 0)
    unlocked = watch(kept, "owners", "running")
    kept.take(RequestContext(owner="ada"))
    assert unlocked == []


def test_each_write_to_sqlite_waits_its_turn(tmp_path):
    def trace(statement):
        if statement.startswith(("BEGIN IMMEDIATE", "UPDATE", "VACUUM")):
            writes.add((statement.split()[0], store._writer._taken))

    def traced():
        (connection := connect()).set_trace_callback(trace)
        return connection

    with open_store(f"sqlite:///{tmp_path}/db") as store:
        log, connect, writes, store._connect = journals(store), store._connect, set(), traced
        store._pause(), store._resume()  # So that each connection is made anew.
        log.commit_sync(Change(key=KEY, lease=(lease := log.lease(KEY, 300)), take=True))
        log._backend.renew([lease], extend=True)
        store.erase("ada")
    assert writes == {("BEGIN", True), ("UPDATE", True), ("VACUUM", True)}
