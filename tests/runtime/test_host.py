import asyncio
import threading
from contextvars import ContextVar
from types import SimpleNamespace

import pytest

from ringfence._runtime.host import LoopHost
from ringfence.errors import LimitError, UsageError
from tests.clock import steady
from tests.context.kit import in_fork, waits_for

who = ContextVar("who", default=None)


async def look():
    return who.get(), threading.current_thread()


def test_jobs_share_a_loop_and_nothing_else():
    last = []

    async def wind_down():
        last.append(await look())

    host = LoopHost("t", wind_down=wind_down)
    token = who.set("ada")
    first, thread = host.submit(look).result(10)
    who.reset(token)
    assert (first, host.submit(look).result(10)) == ("ada", (None, thread))
    host.close()
    host.close()
    assert (last, thread.is_alive()) == ([(None, thread)], False)
    with pytest.raises(UsageError, match="closed"):
        host.submit(look)


@steady
def test_closing_waits_out_the_grace_and_then_cancels():
    host = LoopHost("t", grace=0.2)
    quick, slow = host.submit(asyncio.sleep, 0.01, "done"), host.submit(asyncio.sleep, 600)
    host.close()
    assert (quick.result(0), slow.cancelled()) == ("done", True)


def test_an_idle_thread_ends_but_a_busy_one_does_not():
    host = LoopHost("t", linger=0)
    slow = host.submit(asyncio.sleep, 0.05, "done")
    _, thread = host.submit(look).result(10)
    assert slow.result(10) == "done"
    thread.join(10)
    assert not thread.is_alive()
    assert host.submit(look).result(10)[1] is not thread


def test_a_forked_child_starts_its_own_and_leaves_the_parents():
    host = LoopHost("t")
    _, thread = host.submit(look).result(10)
    assert in_fork(lambda: host.inherited and host.submit(look).result(10)[1] is not thread)
    assert in_fork(lambda: host.close() is None)
    assert host.submit(look).result(10)[1] is thread
    host.close()


@pytest.mark.parametrize("part", [(threading.Thread, "start"), (asyncio, "new_event_loop")])
def test_nothing_left_to_start_it_with(monkeypatch, part):
    def refuse(*_):
        raise OSError

    monkeypatch.setattr(*part, refuse)
    with pytest.raises(LimitError, match="No thread or file"):
        LoopHost("t").submit(look)


def test_each_step_takes_the_lock():
    host = LoopHost("t")
    lock = host._locks.get()
    assert waits_for(lock, lambda: host.submit(look))
    shift = SimpleNamespace(jobs=2)
    assert waits_for(lock, lambda: host._ended(shift))
    assert waits_for(lock, lambda: host._end_if_idle(shift))
    assert waits_for(lock, lambda: host.close(wait=False))
    host.close()
