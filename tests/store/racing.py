"""Forcing two threads into one critical section, if no lock keeps them apart."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


def meeting(fn):
    """`fn`, which then waits for a second thread. Under a lock none comes, and it goes on."""
    both = threading.Barrier(2, timeout=0.2)

    def call(*args):
        outcome = fn(*args)
        with suppress(threading.BrokenBarrierError):
            both.wait()
        return outcome

    return call


def together(fn, *arguments):
    """Call `fn` on each argument at once, and return the values or errors."""
    with ThreadPoolExecutor(len(arguments)) as threads:
        futures = [threads.submit(fn, argument) for argument in arguments]
    return [future.exception() or future.result() for future in futures]
