"""Fixtures for the store's back ends, with a real PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from glob import glob
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from ringfence.store import Store, open_store
from tests.support import free_port, missing


@contextmanager
def throwaway_postgres():
    """Run a server from the installed binaries, and yield its URL."""
    with own_postgres() as server:
        yield server.url


@contextmanager
def own_postgres():
    """A server with a `url`, which is `down()` or `frozen()` for the length of a `with`."""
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
        start = partial(run, "pg_ctl", "start", "-w", "-l", f"{folder}/log", "-o", options)
        stop = partial(run, "pg_ctl", "stop", "-w", "-m", "immediate")

        @contextmanager
        def down():
            stop()
            try:
                yield
            finally:
                start()

        @contextmanager
        def frozen():
            import psutil

            first = psutil.Process(int(Path(folder, "data/postmaster.pid").read_text().split()[0]))
            with ExitStack() as thaw:
                first.suspend()  # before its children are listed, so that it starts no more
                thaw.callback(first.resume)
                for process in first.children():
                    with suppress(psutil.NoSuchProcess):
                        process.suspend()
                        thaw.callback(process.resume)
                yield

        start()
        try:
            url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
            yield SimpleNamespace(url=url, down=down, frozen=frozen)
        finally:
            stop()


@pytest.fixture(scope="session")
def _fragile_server(_psycopg):
    with own_postgres() as server:
        yield server


@pytest.fixture
def fragile_postgres(_fragile_server):
    """An empty database, on a server that the test may stop or freeze."""
    with _database(_fragile_server.url) as url:
        yield SimpleNamespace(**vars(_fragile_server) | {"url": url})


@pytest.fixture
def pgbouncer_url(fragile_postgres):
    """An empty database behind PgBouncer in transaction mode, with two server connections."""
    if not (program := shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")):
        missing("PgBouncer is not installed. Install it.")
    parts, port = urlsplit(fragile_postgres.url), free_port()
    with tempfile.TemporaryDirectory(prefix="ringfence-pg-") as folder:
        os.chmod(folder, 0o755)
        settings = Path(folder, "pgbouncer.ini")
        settings.write_text(
            f"[databases]\napp = host=127.0.0.1 port={parts.port} dbname={parts.path[1:]} "
            f"user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n"
        )
        settings.chmod(0o644)
        user = "nobody" if os.geteuid() == 0 else None
        with subprocess.Popen([program, "-q", settings], user=user) as bouncer:
            try:
                until(lambda: bouncer.poll() is not None or _listening(port))
                yield f"postgresql://postgres@127.0.0.1:{port}/app"
            finally:
                bouncer.kill()


def _listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def until(condition, seconds=30):
    """Wait for something that another thread or process brings about, and return it."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "It never happened."
        time.sleep(0.005)
    return value


@pytest.fixture(scope="session")
def _psycopg():
    try:
        import psycopg  # noqa: F401
    except ImportError:
        missing("psycopg is not installed. Install the `postgres` extra.")


@pytest.fixture(scope="session")
def postgres_server(_psycopg):
    """The URL of a server on which the tests may create databases."""
    if url := os.environ.get("RINGFENCE_TEST_POSTGRES"):
        yield url
    else:
        with throwaway_postgres() as url:
            yield url


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of an empty database of this test's own."""
    with _database(postgres_server) as url:
        yield url


@contextmanager
def _database(postgres_server):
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
