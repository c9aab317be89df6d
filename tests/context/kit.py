"""Threads for tests in which the fault would be a deadlock, or a lock that is not taken."""

import multiprocessing
import sys
from concurrent.futures import Future, wait
from threading import Thread


def started(job):
    """A future for a job on a daemon thread, so that one which hangs fails only its own test."""
    future = Future()

    def run():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def finishes(job):
    return started(job).result(10)


def waits_for(lock, job):
    """Whether the job cannot end while another thread holds the lock."""
    with lock:
        future = started(job)
        ended = wait([future], 0.05).done
    future.result(10)
    return not ended


def in_fork(check):
    """Whether the check holds in a forked child. One that hangs is killed."""

    def run():
        holds = check()
        if (coverage := sys.modules.get("coverage")) and (measured := coverage.Coverage.current()):
            measured.save()  # The child runs no exit handler.
        sys.exit(not holds)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode == 0
