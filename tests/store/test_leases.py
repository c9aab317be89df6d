"""Heartbeats, and commits that are cancelled, queued or in doubt."""

import asyncio
import itertools
import os
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from ringfence.errors import ConflictError, StoreError
from ringfence.store import Write, open_store
from ringfence.store.erasure import owner_mark
from ringfence.store.inner import Change, Held, Key, Lease, journals
from ringfence.store.journal import backend, heartbeat
from ringfence.store.journal.heartbeat import Heartbeat
from tests.clock import steady
from tests.services import until
from tests.store.test_sql import raw
from tests.support import in_threads

KEY = Key("ada", "run", "1")


def take(store, seconds, key=KEY, on_lost=None, **fields):
    lease = journals(store).lease(key, seconds, on_lost)
    journals(store).commit_sync(Change(key=key, lease=lease, take=True, **fields))
    return lease


@pytest.fixture
def lite(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        yield store


@contextmanager
def stalled(store):
    """Hold the first batch until the `with` ends. It yields the owners of each batch."""
    sql, batches, go = journals(store)._backend, [], threading.Event()
    commit = sql.commit

    def held(batch):
        batches.append([job.owner for job in batch.jobs])
        go.wait(30)
        commit(batch)

    sql.commit = held
    try:
        yield batches
    finally:
        go.set()


@steady
def test_a_lease_lasts_while_it_is_renewed_and_lapses_when_dropped(any_store):
    log, renewals = journals(any_store), []
    lease = take(any_store, 2.4, state="running")
    lease.on_renewed = lambda: renewals.append(1) or 1 / 0  # A callback's fault stops nothing.
    first_end = lease.until
    until(lambda: len(renewals) > 3 and time.monotonic() > first_end)
    with pytest.raises(Held):
        take(any_store, 30)
    assert not lease.lost
    lease.drop()
    until(lambda: not log.read_sync(KEY)[0].held)
    assert not log._committers.get().heartbeat._running
    take(any_store, 30).drop()


@steady
def test_a_short_lease_is_not_kept_waiting_by_a_long_one(lite):
    take(lite, 300)
    beat, renewed = journals(lite)._committers.get().heartbeat, threading.Event()
    until(lambda: beat._next < float("inf"))
    take(lite, 2.4, Key("ada", "run", "2")).on_renewed = renewed.set
    assert renewed.wait(10)


def test_a_renewal_finds_that_another_process_took_over(sql_url):
    lost = threading.Event()
    with open_store(sql_url) as here, open_store(sql_url) as there:
        lease = take(here, 300, on_lost=lost.set)
        take(there, 30, force=True)
        lease.renew_at = 0
        assert lost.wait(30)
        assert lease.lost


def test_a_release_on_its_way_is_no_loss(lite):
    log = journals(lite)
    lease, commit = take(lite, 30), log._backend.commit

    def slow_to_answer(batch):
        commit(batch)
        log._committers.get().heartbeat.look_at("ada")

    log._backend.commit = slow_to_answer
    log.commit_sync(Change(key=KEY, lease=lease, release=True))
    assert not lease.lost


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_renews_its_own_leases_only(sql_url):
    with open_store(sql_url) as store:
        lease, renewed = take(store, 4.5), threading.Event()
        lease.on_renewed = renewed.set
        if not (child := os.fork()):
            status = 1
            try:
                renewed, own = threading.Event(), threading.Event()
                lease.on_renewed = renewed.set
                take(store, 4.5, Key("ada", "run", "2")).on_renewed = own.set
                status = int(not own.wait(10) or renewed.is_set())
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert renewed.wait(10)


async def test_owners_take_turns_in_the_commit_queue(lite):
    log = journals(lite)
    with stalled(lite) as batches:
        jobs = [log.commit_soon(Change(key=KEY, entries=["0"]))]
        until(lambda: batches)
        jobs += [log.commit_soon(Change(key=KEY, entries=[str(n)])) for n in range(1, 200)]
        jobs.append(log.commit_soon(Change(key=Key("bob", "run", "1"), entries=["1"])))
    assert {job.result() for job in jobs} == {None}
    assert batches[1][:3] == ["ada", "bob", "ada"]
    assert log.read_sync(KEY)[1] == [str(n) for n in range(200)]


async def test_a_cancelled_commit_returns_at_once_and_is_not_overtaken(lite):
    log, other, taken = journals(lite), Key("ada", "run", "2"), Key("ada", "run", "3")
    held = take(lite, 300, other)

    async def start(*changes):
        task = asyncio.create_task(log.commit(*changes))
        await asyncio.sleep(0)
        return task

    with stalled(lite) as batches:
        claim = Change(key=taken, lease=log.lease(taken, 300), take=True)
        begun = await start(Change(key=KEY, entries=['"begun"']), claim)
        until(lambda: batches)
        queued = await start(Change(key=KEY, entries=['"queued"']))
        release = await start(Change(key=other, lease=held, release=True))
        for task in (begun, queued, release):
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        later = await start(Change(key=KEY, entries=['"later"']))
    await later
    assert log.read_sync(KEY)[1] == ['"begun"', '"later"']
    assert log.read_sync(other) == log.read_sync(taken) == (None, [])


def test_closing_lets_queued_commits_land(sql_url):
    with open_store(sql_url) as store:
        journals(store).commit_soon(Change(key=KEY, entries=["1"]))
    with open_store(sql_url) as store:
        assert journals(store).read_sync(KEY)[1] == ["1"]


def test_a_lasting_fault_ends_in_an_error_for_each_caller(lite, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "DOUBT_SECONDS", 0.05)
    log = journals(lite)
    log.commit_sync(Change(key=KEY, state="s"))
    with raw(f"sqlite:///{tmp_path}/db") as db:
        db.execute("DROP TABLE ringfence_entries")
    with stalled(lite):
        jobs = [log.commit_soon(Change(key=KEY, entries=["1"])) for _ in range(3)]
    errors = [job.result() for job in jobs]
    assert all("ringfence_entries" in str(error) for error in errors)
    assert len(set(errors)) == 3
    with pytest.raises(StoreError, match="damaged"):
        open_store(f"sqlite:///{tmp_path}/db")


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("error", [ConnectionError, RuntimeError])
def test_a_subclass_that_fails_once_at_every_write_doubles_nothing(own_store, landed, error):
    log, write, turns = journals(own_store), own_store._write, itertools.count()

    def flaky(*args):
        if next(turns) % 2:
            return write(*args)
        if landed:
            next(turns)
            write(*args)
        raise error("down")

    own_store._write = flaky
    lease = take(own_store, 300, writes=[Write("k", "x", {}, 0)])
    log.commit_sync(Change(key=KEY, lease=lease, release=True, writes=[Write("k", "x", {}, 1)]))
    log.commit_sync(Change(key=Key("ada", "run", "2"), writes=[Write("k", "x", {}, 2)]))
    log.commit_sync(Change(key=KEY, delete=True, writes=[Write("k", "y", {"n": 1})]))
    assert [record.version for record in own_store.list("ada", "k")] == [3, 1]


def test_on_a_subclass_a_head_that_moves_is_read_again(own_store):
    log, write = journals(own_store), own_store._write
    lease = take(own_store, 300)

    def after_a_heartbeat(*args):
        own_store._write = write
        log._backend.renew([lease], extend=True)
        write(*args)

    own_store._write = after_a_heartbeat
    log.commit_sync(Change(key=KEY, lease=lease, writes=[Write("k", "x", {}, 0)]))
    with pytest.raises(ConflictError, match="exists"):
        log.commit_sync(Change(key=KEY, lease=lease, writes=[Write("k", "x", {}, 0)]))


def test_racing_workers_lose_no_entry(sql_url):
    def append(store):
        for _ in range(10):
            while True:
                head, _ = journals(store).read_sync(KEY)
                at = head.length if head else 0
                try:
                    journals(store).commit_sync(Change(key=KEY, at=at, entries=[str(at)]))
                    break
                except ConflictError:
                    pass

    with open_store(sql_url) as a, open_store(sql_url) as b:
        in_threads(lambda: append(a), lambda: append(b))
        assert journals(a).read_sync(KEY)[1] == [str(n) for n in range(20)]


async def test_what_is_not_due_costs_nothing(lite):
    log, steps = journals(lite), []

    async def cost():
        steps.clear()
        lite._run(lambda db: db.set_progress_handler(lambda: steps.append(1), 10))
        assert len(await log.due("run", ["a"], 5)) == 1
        assert await log.first_in_queue("ada", "run", "q")
        assert (await log.read(KEY))[0]
        return len(steps)

    await log.commit(Change(key=KEY, state="s", lane="a", queue="q", due_in=0))
    few, fields = await cost(), {"state": "s", "lane": "a", "due_in": 99}
    await log.commit(*(Change(key=Key("ada", "run", f"w{n}"), **fields) for n in range(1000)))
    assert 0 < await cost() < 2 * few


def test_a_slow_release_does_not_end_the_next_holders_lease():
    store, taken = open_store("memory:"), []
    log, rival = journals(store), threading.Thread(target=lambda: taken.append(take(store, 300)))
    lease, commit = take(store, 300), log._backend.commit

    def slow(batch):
        commit(batch)
        log._backend.commit = commit
        rival.start()
        rival.join(0.2)

    log._backend.commit = slow
    log.commit_sync(Change(key=KEY, lease=lease, release=True))
    rival.join()
    assert not taken[0].lost
    taken[0].drop()


@pytest.mark.parametrize("name", ["ringfence-commit", "ringfence-leases"])
def test_with_no_thread_to_be_had_the_caller_is_told(lite, monkeypatch, name):
    start = threading.Thread.start

    def refuse(thread):
        if thread.name == name:
            raise RuntimeError("can't start new thread")
        start(thread)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.raises(RuntimeError):
            take(lite, 30)
    assert not take(lite, 30, force=True).lost


def test_a_lease_that_was_taken_over_renews_nothing(any_store):
    old, new = take(any_store, 30), take(any_store, 30, force=True)
    new.drop()
    assert journals(any_store)._backend.renew([old], extend=True) == {}


@pytest.fixture
def beat():
    """A heartbeat with no thread, whose store says that the lease `held` is alive."""
    beat = Heartbeat(SimpleNamespace(renew=lambda leases, extend: {beat.held.token: 30}))
    beat._running, beat.told = True, []
    beat.held = Lease(KEY, 30, lambda: beat.told.append("lost"))
    beat.note(KEY, beat.held.token, beat.held, time.monotonic())
    return beat


def test_a_lease_that_lapsed_by_the_clock_is_given_up_and_never_revived(beat, monkeypatch):
    monkeypatch.setattr(heartbeat, "TICK_SECONDS", 0)
    (lease := beat.held).until = 0
    beat.note(KEY, lease.token, lease, time.monotonic())
    beat._beat([lease], extend=True)
    assert lease.lost
    beat._turn()
    assert beat.told == ["lost"]


def test_a_lease_with_another_token_neither_takes_the_holders_place_nor_ends_it(beat):
    stale = Lease(KEY, 30, None)
    beat.note(KEY, beat.held.token, stale, time.monotonic())
    beat._beat([stale], extend=False)
    assert beat._held == {KEY: beat.held}


def test_one_owners_commits_never_run_side_by_side(own_store):
    log = journals(own_store)
    with stalled(own_store) as batches:
        first = log.commit_soon(Change(key=KEY, state="first"))
        until(lambda: batches)
        second = log.commit_soon(Change(key=KEY, state="second"))
        log.commit_soon(Change(key=KEY._replace(owner="bob"), state="his"))
        until(lambda: ["bob"] in batches)
        assert batches == [["ada"], ["bob"]]
    assert (first.result(10), second.result(10)) == (None, None)


def test_a_commit_on_postgres_locks_its_owner_and_its_head_and_no_other(postgres_url):
    with open_store(postgres_url) as store, raw(postgres_url) as db:
        sql, seen = journals(store)._backend, []
        lease, _ = take(store, 300), take(store, 300, KEY._replace(owner="bob"))
        load, before = sql._load, sql.renew([lease], extend=False)

        def half_way(*args):
            found = load(*args)
            free = "SELECT pg_try_advisory_xact_lock_shared(%s)"
            seen.extend(db.execute(free, [owner_mark("ada")]).fetchone())
            db.execute("SELECT 1 FROM ringfence_heads WHERE owner = 'bob' FOR UPDATE NOWAIT")
            # A renewal that landed now would be overwritten, or pass a takeover.
            seen.append(sql.renew([lease], extend=True)[lease.token] > before[lease.token])
            return found

        db.execute("UPDATE ringfence_heads SET term = 600")
        sql._load, begin = half_way, store._begin
        store._begin = lambda owners, alone, idle: begin(owners, alone=alone, idle=30)
        journals(store).commit_sync(Change(key=KEY, state="running"))
    assert seen == [False, False]
