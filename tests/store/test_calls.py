"""The store's threads and connections, shared between owners."""

import asyncio
import threading

import anyio
import pytest

from ringfence import RequestContext
from ringfence.store import Write, calls, database, inner, open_store
from ringfence.store.inner import Change, Key, journals
from ringfence.store.turns import Turns
from tests.services import until
from tests.support import in_threads


@pytest.fixture
def lite(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        yield store


@pytest.mark.parametrize("named", ["current", "context", "text"])
async def test_a_flood_that_holds_every_thread_and_connection_leaves_a_reserve(lite, named):
    go, inside = threading.Event(), threading.Semaphore(0)

    def block(*_):
        lite._run(lambda db: inside.release() or go.wait(30))

    async def call(owner, fn):
        if named != "current":
            return await lite.call(fn, owner if named == "text" else RequestContext(owner=owner))
        with RequestContext(owner=owner):
            return await lite.call(fn)

    flood = []
    try:
        for number in range(100):
            flood.append(asyncio.create_task(call("ada", block)))
            if number < database.CONNECTIONS:
                assert await asyncio.to_thread(inside.acquire, timeout=10)
        assert await asyncio.wait_for(call("bob", lambda *_: lite.list("bob", "k")), 10) == []
    finally:
        go.set()
        await asyncio.gather(*flood)


async def test_a_queued_call_is_cancelled_at_once_and_never_runs(lite):
    go, ran = threading.Event(), []
    busy = [asyncio.create_task(lite.call(go.wait, 30)) for _ in range(calls.THREADS)]
    queued = asyncio.create_task(lite.call(ran.append, 1))
    await asyncio.sleep(0)
    queued.cancel()
    done, _ = await asyncio.wait([queued], timeout=10)
    go.set()
    await asyncio.gather(*busy, lite.call(int))
    assert (done, ran) == ({queued}, [])


async def test_a_call_in_a_cancelled_anyio_scope_sleeps(lite):
    loop, turns, entered = asyncio.get_running_loop(), [], threading.Event()
    turn = loop._run_once

    def slow():
        loop.call_soon_threadsafe(scope.cancel)
        entered.wait(0.3)

    loop._run_once = lambda: turns.append(1) or turn()
    with anyio.CancelScope() as scope:
        await lite.call(slow)
    del loop._run_once
    assert scope.cancelled_caught
    assert 0 < len(turns) < 30


def test_owners_take_turns_at_sqlites_one_writer(lite):
    order, threads = [], []

    def write(owner):
        with lite._writing(owner):
            order.append(owner)

    with lite._writing("ada"):
        for owner in ["ada", "ada", "ada", "bob"]:
            threads.append(threading.Thread(target=write, args=[owner]))
            threads[-1].start()
            until(lambda: len(lite._writer._waiting) == len(threads))
    for thread in threads:
        thread.join()
    assert order == ["ada", "bob", "ada", "ada"]


def test_a_turn_that_comes_as_its_wait_ends_is_passed_on():
    def too_late():
        turns.__exit__()
        raise TimeoutError

    turns = Turns().take("ada", pytest.fail)
    with pytest.raises(TimeoutError):
        turns.take("bob", too_late)
    turns.take("cy", pytest.fail)


async def test_a_flood_is_resumed_a_few_calls_at_a_time(lite):
    ran = []
    flood = [asyncio.ensure_future(lite.call(ran.append, "ada")) for _ in range(100)]
    await asyncio.sleep(0)
    until(lambda: len(ran) >= 16)  # The event loop is busy meanwhile.
    in_threads(lambda: asyncio.run(lite.call(ran.append, "ada")))
    assert len(ran) == 17
    await asyncio.gather(*flood)


async def test_a_flood_of_commits_keeps_its_order_and_a_cancelled_delete_goes_on(lite):
    books, key = journals(lite), Key("ada", "kind", "a")
    changes = [Change(key=key, writes=[Write("kind", "a", {}, n)]) for n in range(100)]
    changes += [Change(key=key, writes=[Write("kind", "withdrawn", {})])]
    changes += [Change(key=key, writes=[Write("kind", "last", {})], delete=True)]
    flood = [asyncio.ensure_future(books.commit(change)) for change in changes]
    await asyncio.sleep(0)
    books.commit_sync(Change(key=key))
    assert lite.get(*key).version == inner.ALONE
    for _ in range(2):
        flood.pop().cancel()
    await asyncio.gather(*flood)
    assert [(r.id, r.version) for r in lite.list("ada", "kind")] == [("a", 100), ("last", 1)]
