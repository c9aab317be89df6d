import os
import subprocess
import sys
import threading
from concurrent.futures import wait
from contextvars import ContextVar
from queue import SimpleQueue

import pytest

from ringfence._runtime.pool import FairPool, _Job
from ringfence.errors import LimitError
from tests.context.kit import in_fork, waits_for

who = ContextVar("who", default=None)


@pytest.fixture
def hold():
    event = threading.Event()
    yield event
    event.set()


def test_owners_take_turns(hold):
    pool, order = FairPool(1, "t", reserve=0), []
    jobs = [pool.submit("ada", hold.wait)]
    jobs += [pool.submit(owner, order.append, owner) for owner in ["ada"] * 3 + ["bo", "cy"]]
    hold.set()
    wait(jobs, 10)
    assert order == ["ada", "bo", "cy", "ada", "ada"]


def test_one_owner_reaches_the_limit_and_only_others_get_the_reserve(hold):
    pool, inside = FairPool(3, "t", reserve=2), threading.Semaphore(0)

    def block():
        inside.release()
        hold.wait()

    jobs = [pool.submit(owner, block) for owner in ["ada"] * 4 + ["bo", "bo", "cy", "di"]]
    assert all(inside.acquire(timeout=10) for _ in range(5))
    assert [job.running() for job in jobs] == [True] * 3 + [False, True, False, True, False]
    hold.set()
    pool.shutdown()
    assert all(job.done() for job in jobs)


def test_a_cancelled_job_leaves_the_queue_at_once(hold):
    pool, ran = FairPool(1, "t"), []
    pool.submit("ada", hold.wait)
    job = pool.submit("ada", ran.append, 1)
    assert job.cancel()
    assert wait([job], 10).done
    hold.set()
    pool.shutdown()
    assert ran == []


def test_a_job_has_its_submitters_context_and_leaves_none():
    pool = FairPool(1, "t")
    token = who.set("ada")
    assert pool.submit("ada", who.get).result(10) == "ada"
    who.reset(token)
    pool.submit("ada", who.set, "left").result(10)
    assert pool.submit("bo", who.get).result(10) is None
    assert isinstance(pool.submit("bo", sys.exit).exception(10), SystemExit)


def test_a_thread_is_reused_and_ends_when_idle():
    pool = FairPool(8, "t")
    assert len({pool.submit("ada", threading.get_ident).result(10) for _ in range(50)}) == 1
    pool.submit("ada", pool.shutdown).result(10)
    thread = FairPool(8, "t", idle=0.01).submit("ada", threading.current_thread).result(10)
    thread.join(10)
    assert not thread.is_alive()


def test_no_job_is_lost_to_a_thread_that_is_ending():
    pool = FairPool(2, "t", idle=0)
    assert [pool.submit("ada", int, n).result(10) for n in range(200)] == list(range(200))


def test_a_forked_child_has_threads_of_its_own(hold):
    pool = FairPool(1, "t", reserve=0)
    pool.submit("ada", hold.wait)
    assert in_fork(lambda: pool.submit("ada", os.getpid).result(10) == os.getpid())


def test_no_thread_left(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    pool = FairPool(1, "t", reserve=0)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert isinstance(pool.submit("ada", int).exception(10), LimitError)
    assert pool.submit("ada", int).result(10) == 0


def test_exit_waits_for_work_but_not_for_idle_threads():
    code = (
        "import os, time; from ringfence._runtime.pool import FairPool\n"
        "FairPool(1, 't', idle=600).submit(0, lambda: (time.sleep(0.1), print('done')))\n"
        "os.fork() and os.wait()"
    )
    assert subprocess.check_output([sys.executable, "-c", code], timeout=60) == b"done\n"


def test_each_of_a_callers_steps_takes_the_lock():
    pool = FairPool(1, "t")
    lock = pool._crews.get()._lock
    assert waits_for(lock, lambda: pool.submit("ada", int))
    assert waits_for(lock, lambda: pool.withdraw(_Job("ada", int)))
    assert waits_for(lock, lambda: pool.shutdown(wait=False))


def test_each_of_a_threads_steps_takes_the_lock():
    crew, inbox = FairPool(1, "t", idle=0)._crews.get(), SimpleQueue()
    crew._busy, crew._running = 1, {"ada": 1}
    inbox.put(_Job("ada", int))
    assert waits_for(crew._lock, lambda: crew._serve_one(inbox))  # It ends a job.
    assert waits_for(crew._lock, lambda: crew._serve_one(inbox))  # It finds no other.
    crew._threads.add(None)
    inbox.put(None)
    assert waits_for(crew._lock, lambda: crew._serve(inbox))  # It leaves the crew.
