import asyncio
import copy
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from ringfence import Agent, RequestContext
from ringfence.errors import ModelError, UsageError
from ringfence.limits import RateLimit, rate
from ringfence.store import open_store
from tests.models.server import FakeServer, Turn, error


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when the limit sleeps."""
    clock = SimpleNamespace(now=1e9, monotonic=time.monotonic, time=lambda: clock.now)

    async def sleep(seconds):
        clock.now += max(seconds, 0)
        await asyncio.sleep(0)

    monkeypatch.setattr(rate, "time", clock)
    monkeypatch.setattr(rate, "asyncio", SimpleNamespace(sleep=sleep, timeout=asyncio.timeout))
    return clock


@pytest.fixture
def memory():
    return open_store("memory:")


@pytest.mark.parametrize("most", [1, 3, 59, 60, 100])
async def test_no_minute_holds_more_than_the_limit_and_little_is_wasted(memory, clock, most):
    workers, times = [RateLimit(memory, "key", requests_per_minute=most) for _ in range(2)], []
    for n in range(3 * most + 1):
        await workers[n % 2]._settle(await workers[n % 2]._acquire(10), 5)
        times.append(clock.now)
    assert min(b - a for a, b in zip(times, times[most:], strict=False)) > 60
    assert min(b - a for a, b in pairwise(times)) > min(60 / most, 1)
    assert times[-1] - times[0] < 3 * 64
    assert len(memory.get(rate.KIND, rate.KIND, "key").data["seconds"]) <= 64


async def test_tokens_that_a_reply_did_not_use_come_back(any_store, clock):
    limit, began = RateLimit(any_store, "key", tokens_per_minute=1000), clock.now
    await limit._settle(await limit._acquire(900), 100)
    old = await limit._acquire(900)
    await RateLimit(any_store, "another key", tokens_per_minute=1000)._acquire(900)
    assert clock.now == began
    clock.now += 59
    await limit._acquire(5000)  # It is too large for any minute, so it gets an empty one.
    assert clock.now > began + 60
    await limit._settle(old, 0)


async def test_a_clock_that_was_set_back_blocks_nothing(memory, clock):
    limit = RateLimit(memory, "key", requests_per_minute=1)
    await limit._acquire(1)
    clock.now = now = clock.now - 3600
    await limit._acquire(1)
    assert clock.now == now


async def test_owners_take_turns(memory, clock):
    limit, order = RateLimit(memory, "key", requests_per_minute=600), []

    async def call(owner):
        with RequestContext(owner=owner):
            await limit._acquire(1)
        order.append(owner)

    await asyncio.gather(*map(call, ["ada"] * 50 + ["bo"]))
    assert order.index("bo") <= 2


async def test_workers_take_turns_so_small_requests_do_not_starve_a_large_one(memory, clock):
    flood, quiet = (RateLimit(memory, "key", tokens_per_minute=1000) for _ in range(2))

    async def keep_full():
        while True:
            await flood._acquire(100)
            await rate.asyncio.sleep(0.1)

    flooding = asyncio.ensure_future(keep_full())
    for _ in range(5):
        await flood._acquire(100)
        clock.now += 10
    began = clock.now
    await quiet._acquire(950, time.monotonic() + 5)
    flooding.cancel()
    assert clock.now - began < 130


async def test_a_worker_that_stopped_waiting_loses_its_place(memory, clock):
    limit = RateLimit(memory, "key", tokens_per_minute=1000)
    await limit._acquire(500)
    gone = asyncio.ensure_future(limit._acquire(900))
    await asyncio.sleep(0)
    gone.cancel()
    began = clock.now
    await limit._acquire(100)
    assert 0 < clock.now - began <= rate.PLACE_SECONDS + rate.LOOK_SECONDS


async def test_every_attempt_counts(store):
    limit = RateLimit(store, "key", requests_per_minute=6000, tokens_per_minute=9000)
    with FakeServer(error(503, **{"retry-after": "0"}), Turn("ok")) as server:
        async with server.model(limit=limit) as model:
            assert (await Agent(model=model).run("Go.")).output == "ok"
    counts = store.get(rate.KIND, rate.KIND, "key").data["seconds"].values()
    assert [*map(sum, zip(*counts, strict=True))] == [2, 37]
    assert copy.deepcopy(limit) is limit


async def test_a_wait_ends_at_the_deadline_and_a_store_that_is_down_lets_nothing_by(store):
    limit = RateLimit(store, "key", requests_per_minute=1)
    await limit._acquire(1)
    with pytest.raises(ModelError, match="no room") as late:
        await limit._acquire(1, time.monotonic())
    store.close()
    with pytest.raises(ModelError, match="cannot count") as down:
        await limit._acquire(1)
    assert late.value.code == down.value.code == "busy"


@pytest.mark.parametrize(
    ("name", "limits"),
    [("", {"tokens_per_minute": 1}), ("k", {}), ("k", {"requests_per_minute": 0.5})],
)
def test_mistakes_are_refused(memory, name, limits):
    with pytest.raises(UsageError):
        RateLimit(memory, name, **limits)
