"""Real processes on one database, against one server."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ringfence import RequestContext
from ringfence.limits import Quota
from ringfence.store import open_store
from tests.limits.workers import MAX_COST, PRICE
from tests.models.server import FakeServer, Turn, error


@contextmanager
def started(count, work, store_url, server):
    command = [sys.executable, "-m", "tests.limits.workers", work, store_url, f"{server.url}/v1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]
        for worker in workers:
            stack.callback(worker.kill)
        assert {worker.stdout.readline() for worker in workers} == {b"ready\n"}
        for worker in workers:
            worker.stdin.close()
        yield workers


def test_eight_processes_spend_one_quota_while_some_are_killed(sql_url):
    midway, killed = threading.Event(), threading.Event()

    async def answer(request):
        if len(server.requests) > 20:
            midway.set()
            await asyncio.to_thread(killed.wait, 30)
        return Turn("ok")

    with open_store(sql_url) as store, FakeServer(answer) as server:
        with started(8, "spend", sql_url, server) as workers:
            assert midway.wait(60)
            for worker in workers[:3]:
                worker.kill()
            killed.set()
            assert [worker.wait(60) for worker in workers[3:]] == [0] * 5
        quota = Quota(store, "month")
        ada, bo = (asyncio.run(quota.spent(RequestContext(owner=o))) for o in ("ada", "bo"))
    call, guess = ((i * PRICE.input + o * PRICE.output) / 1e6 for i, o in ((30, 7), (5, 50)))
    billed = len(server.requests) * call
    assert billed - 1e-9 <= ada.cost < MAX_COST + guess
    assert billed > MAX_COST - 16 * guess
    assert 0 <= ada.turns - len(server.requests) <= 6
    assert (bo.turns, bo.cost) == (0, 0)


def test_four_workers_on_one_rate_limit_get_no_429(sql_url):
    room, last = 20.0, time.monotonic()

    def answer(request):
        """A bucket of 1,200 a minute, which holds one second's worth."""
        nonlocal room, last
        now = time.monotonic()
        room, last = min(room + (now - last) * 20, 20) - 1, now
        return Turn("ok") if room >= 0 else error(429)

    open_store(sql_url).close()
    with FakeServer(answer) as server, started(4, "hurry", sql_url, server) as workers:
        assert [worker.wait(60) for worker in workers] == [0] * 4
    assert len(server.requests) == 40
