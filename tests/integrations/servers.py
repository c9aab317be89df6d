"""Real servers and workers on loopback, for the tests of integrations and examples."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import free_port, missing

ROOT = Path(__file__).parents[2]


def wait_for(condition, seconds=90):
    """Poll for something that another process brings about."""
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s"
        time.sleep(0.02)
    return outcome


def wait_for_port(port, process):
    def listening():
        assert process.poll() is None, "The server has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(listening)


@contextmanager
def started(*command, env=None, **options):
    """A process in a group of its own, killed with its children: a clean stop takes seconds."""
    process = subprocess.Popen(
        [str(part) for part in command],
        env=os.environ | (env or {}),
        start_new_session=True,
        **{"cwd": ROOT, **options},
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def celery(*arguments, env, app="tests.integrations.celery_tasks:app"):
    return started(sys.executable, "-m", "celery", "-q", "-A", app, *arguments, env=env)


@contextmanager
def throwaway_redis():
    """Run a server from the installed program, and yield its URL."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        missing("Redis is not installed. Install it or Valkey, or set RINGFENCE_TEST_REDIS.")
    port = free_port()
    with (
        tempfile.TemporaryDirectory(prefix="ringfence-redis-") as folder,
        started(
            *(program, "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder),
            stdout=subprocess.DEVNULL,
        ) as server,
    ):
        wait_for_port(port, server)
        yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture(scope="session")
def redis_url():
    if url := os.environ.get("RINGFENCE_TEST_REDIS"):
        yield url
    else:
        with throwaway_redis() as url:
            yield url


@contextmanager
def key_prefix(url):
    """A prefix of one test's own, whose keys are removed afterwards."""
    import redis

    prefix = f"ringfence-{uuid.uuid4().hex}:"
    try:
        yield prefix
    finally:
        with redis.Redis.from_url(url) as client:
            if keys := list(client.scan_iter(f"{prefix}*", 1000)):
                client.delete(*keys)
