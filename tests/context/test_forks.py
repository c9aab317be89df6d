import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest

from ringfence import RequestContext, active_document, current_context
from ringfence.errors import NoContextError
from tests.context.kit import in_fork, started

FORK = multiprocessing.get_context("fork")


def owner():
    return current_context().owner


def job_that_starts_a_process():
    with RequestContext(owner="cy"):
        return in_fork(lambda: owner() == "cy")


def test_a_forked_executors_worker_starts_in_no_request():
    with ProcessPoolExecutor(1, FORK) as pool:
        for user in ("ada", "bo"):
            with RequestContext(owner=user), pytest.raises(NoContextError):
                pool.submit(owner).result(30)
        assert pool.submit(job_that_starts_a_process).result(30)


def test_so_does_that_of_a_multiprocessing_pool():
    with RequestContext(owner="ada"), FORK.Pool(1) as pool, pytest.raises(NoContextError):
        pool.apply(owner)


def test_a_single_process_keeps_its_request_even_if_another_thread_held_its_lock():
    held, release = threading.Event(), threading.Event()

    def slow(_):
        held.set()
        release.wait(60)

    with RequestContext(owner="ada") as ctx:
        started(lambda: active_document.update(slow, ctx=ctx))
        assert held.wait(10)
        try:
            assert in_fork(lambda: active_document.set("d") is None and owner() == "ada")
        finally:
            release.set()
