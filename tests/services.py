"""Fixtures for the store's back ends, with a real PostgreSQL server."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from glob import glob
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ringfence.store import Store, open_store
from tests.support import free_port, missing


@contextmanager
def throwaway_postgres():
    """Run a server from the installed binaries, and yield its URL."""
    found = shutil.which("initdb") or max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None)
    if not found:
        missing("PostgreSQL is not installed. Install it, or set RINGFENCE_TEST_POSTGRES to a URL.")
    binaries = Path(found).resolve().parent
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory(prefix="ringfence-pg-") as folder:

        def run(program, *arguments):
            command = [binaries / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        port = free_port()
        run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -c fsync=off -c max_connections=200"
        run("pg_ctl", "start", "-w", "-l", f"{folder}/log", "-o", options)
        try:
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "stop", "-w", "-m", "immediate")


@pytest.fixture(scope="session")
def postgres_server():
    """The URL of a server on which the tests may create databases."""
    try:
        import psycopg  # noqa: F401
    except ImportError:
        missing("psycopg is not installed. Install the `postgres` extra.")
    if url := os.environ.get("RINGFENCE_TEST_POSTGRES"):
        yield url
    else:
        with throwaway_postgres() as url:
            yield url


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of an empty database of this test's own."""
    import psycopg

    name, parts = f"ringfence_{uuid.uuid4().hex}", urlsplit(postgres_server)
    with psycopg.connect(postgres_server, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    yield f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}".rstrip("?")
    with psycopg.connect(postgres_server, autocommit=True) as admin:
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def _url(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return "memory:" if request.param == "memory" else f"sqlite:///{tmp_path}/store.db"


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store_url(request, tmp_path):
    """An empty store's URL, on each back end in turn."""
    return _url(request, tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def sql_url(request, tmp_path):
    """An empty store's URL, on each back end that processes can share."""
    return _url(request, tmp_path)


@pytest.fixture
def store(store_url):
    with open_store(store_url) as opened:
        yield opened


class OwnStore(Store):
    """A user's subclass, with only the methods that the first release asked for."""

    def __init__(self):
        self.inner = open_store("memory:")

    async def call(self, fn, /, *args, **kwargs):
        return fn(*args, **kwargs)

    def _get(self, owner, kind, id):
        return self.inner._get(owner, kind, id)

    def _write(self, owner, writes):
        self.inner._write(owner, writes)

    def _list(self, owner, kind, prefix, start, limit):
        return self.inner._list(owner, kind, prefix, start, limit)


@pytest.fixture
def own_store():
    with OwnStore() as opened:
        yield opened


@pytest.fixture(params=["memory", "sqlite", "postgres", "own"])
def any_store(request, tmp_path):
    """Each back end in turn, and then a user's subclass."""
    with OwnStore() if request.param == "own" else open_store(_url(request, tmp_path)) as opened:
        yield opened
