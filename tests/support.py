"""Helpers that tests of several packages use."""

import contextlib
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest


def missing(reason):
    """Skip on a user's machine; fail in CI, which must have every service."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def in_threads(*jobs):
    """Run the jobs at once, each on a thread of its own, and return their values."""
    start = threading.Barrier(len(jobs))

    def run(job):
        start.wait(30)
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result(60) for future in [pool.submit(run, job) for job in jobs]]


class Overlap:
    """Forces a race: `meet()` holds one thread until a second is at the same spot.

    Where a lock keeps the second out, the first goes on alone after a moment, and `happened` stays
    false.
    """

    def __init__(self):
        self._barrier = threading.Barrier(2)
        self.happened = False

    def meet(self):
        with contextlib.suppress(threading.BrokenBarrierError):
            self._barrier.wait(0.2)
            self.happened = True
