import asyncio
import contextvars
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringfence import (
    ContextExecutor,
    RequestContext,
    active_document,
    carry,
    current_context,
    detach,
)
from ringfence._runtime.loops import run_blocking
from ringfence.errors import ContextClosedError, NoContextError
from tests.support import Overlap, in_threads


async def read_later():
    await asyncio.sleep(0)
    return active_document.get()


def test_a_carried_function_runs_on_several_threads_at_once():
    overlap = Overlap()
    with RequestContext(document="d"):
        read = carry(lambda: overlap.meet() or active_document.get())
        assert in_threads(read, read) == ["d", "d"]


@pytest.mark.parametrize("fn", [read_later, lambda: read_later()])
async def test_carry_and_detach_cover_an_awaitable(fn):
    with RequestContext(document="first"):
        carried = carry(fn)
        with RequestContext(document="second"):
            assert await carried() == "first"
            assert active_document.get() == "second"
            with pytest.raises(NoContextError):
                await detach(fn)()
    assert inspect.iscoroutinefunction(carried) == inspect.iscoroutinefunction(fn)


async def test_a_cancellation_reaches_a_carried_coroutine_in_its_context():
    started, seen = asyncio.Event(), []

    async def wait():
        try:
            started.set()
            await asyncio.Future()
        finally:
            seen.append(active_document.get())

    with RequestContext(document="d").bind():
        carried = carry(wait)
    task = asyncio.create_task(carried())
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert seen == ["d"]


async def test_a_worker_started_in_a_request_does_not_act_as_it_later():
    jobs = asyncio.Event()

    async def worker():
        await jobs.wait()
        return current_context().owner

    with RequestContext(owner="ada"):
        careless = asyncio.create_task(worker())
        detached = detach(asyncio.create_task)(worker())
    jobs.set()
    with pytest.raises(ContextClosedError, match="detach"):
        await careless
    assert isinstance(detached, asyncio.Task)
    with pytest.raises(NoContextError):
        await detached


def test_the_executor_carries_each_job_and_leaves_its_thread_clean():
    leak = contextvars.ContextVar("leak", default="clean")
    with ContextExecutor(1) as pool:
        for name in "ab":
            with RequestContext(document=name):
                assert pool.submit(active_document.get).result() == name
                pool.submit(leak.set, name).result()
        assert pool.submit(leak.get).result() == "clean"
        with pytest.raises(NoContextError):
            ThreadPoolExecutor.submit(pool, current_context).result()


async def test_run_blocking_works_under_a_running_loop():
    with RequestContext(document="d"):
        assert run_blocking(read_later()) == "d"
