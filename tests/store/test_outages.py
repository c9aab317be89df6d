"""A database that is frozen, restarted, pooled, demoted or out of reach."""

import asyncio
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import pytest

from ringfence.errors import StoreError
from ringfence.store import Write, open_store, postgres
from ringfence.store.inner import Change, Key, journals
from ringfence.store.journal import backend
from tests.clock import steady
from tests.services import until
from tests.store.test_sql import raw
from tests.support import in_threads

KEY = Key("ada", "run", "1")


async def test_deadlines_hold_while_postgresql_is_frozen(fragile_postgres, monkeypatch):
    lost = threading.Event()
    with open_store(fragile_postgres.url) as store:
        log = journals(store)
        await log.commit(Change(key=KEY, lease=log.lease(KEY, 1, lost.set), take=True))
        with fragile_postgres.frozen():
            # A commit that is still queued when its caller leaves is withdrawn, and this is not.
            sent = asyncio.create_task(log.commit(Change(key=KEY, entries=["1"])))
            await asyncio.to_thread(until, lambda: log._committers.get()._busy)
            # More than there are connections, so some wait for one, and some to connect.
            uses = [store.call(store.write, "ada", Write("k", "x", {})) for _ in range(30)]
            uses += [sent, log.read(KEY)]
            limited = asyncio.gather(
                *(asyncio.wait_for(u, 0.2) for u in uses), return_exceptions=True
            )
            done, _ = await asyncio.wait([limited], timeout=8)
            assert done
            assert {type(outcome) for outcome in limited.result()} == {TimeoutError}
            assert lost.wait(8)
        await log.commit(Change(key=KEY, entries=["2"]))
        assert log.read_sync(KEY)[1] == ["1", "2"]
        assert store.get("ada", "k", "x") is None
        monkeypatch.setattr(postgres, "SILENT_SECONDS", 0.2)
        with fragile_postgres.frozen(), pytest.raises(StoreError, match="no answer"):
            store.get("ada", "k", "x")


async def test_a_deadline_holds_while_sqlite_is_locked(tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    with open_store(url) as store, raw(url) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = journals(store).commit_soon(Change(key=KEY, entries=["1"]))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(store.call(store.write, "ada", Write("k", "x", {})), 0.1)
        other.execute("COMMIT")
        assert waiting.result() is None
        assert store.get("ada", "k", "x") is None


def test_commits_wait_out_a_restart_but_not_for_ever(fragile_postgres, monkeypatch):
    with open_store(fragile_postgres.url) as store:
        log = journals(store)
        lease = log.lease(KEY, 60)
        log.commit_sync(Change(key=KEY, lease=lease, take=True, entries=["0"]))
        with fragile_postgres.down():
            with monkeypatch.context() as patch:
                patch.setattr(backend, "RETRY_SECONDS", 0.1)
                with pytest.raises(StoreError, match="reachable"):
                    log.commit_sync(Change(key=KEY, entries=["9"]))
            waiting = log.commit_soon(Change(key=KEY, lease=lease, at=1, entries=["1"]))
        assert waiting.result() is None
        assert log.read_sync(KEY)[1] == ["0", "1"]


@contextmanager
def cutting(url):
    """A proxy to the server. For each item put in `cuts`, it drops one connection at its commit."""
    parts, cuts = urlsplit(url), []

    def pump(source, target):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if cuts and data.endswith(
                    b"COMMIT\0" if cuts[0] == "request" else b"COMMIT\0Z\0\0\0\5I"
                ):
                    cuts.pop(0)
                    break
                target.sendall(data)
            for end in (source, target):
                end.shutdown(socket.SHUT_RDWR)

    def serve():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection((parts.hostname, parts.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield url.replace(f":{parts.port}/", f":{listener.getsockname()[1]}/"), cuts
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("lost", ["request", "answer"])
def test_a_commit_in_doubt_is_made_exactly_once(fragile_postgres, lost):
    with cutting(fragile_postgres.url) as (url, cuts), open_store(url) as store:
        log = journals(store)
        lease = log.lease(KEY, 300)
        for change in [
            Change(key=KEY, lease=lease, take=True, at=0, entries=["0"]),
            Change(key=KEY, entries=["1"]),
            Change(key=KEY, writes=[Write("k", "x", {})]),
            Change(key=KEY, lease=lease, release=True, writes=[Write("k", "x", {}, 1)]),
        ]:
            cuts += [lost, lost]
            log.commit_sync(change)
            assert not cuts
        head, entries = log.read_sync(KEY)
        assert (head.held, entries, store.get("ada", "k", "x").version) == (False, ["0", "1"], 2)
        with raw(url) as db:
            assert db.execute("SELECT count(*) FROM ringfence_receipts").fetchone()[0] <= 4


def test_a_worker_that_freezes_in_a_transaction_does_not_hold_the_others(postgres_url):
    with open_store(postgres_url) as stuck, open_store(postgres_url) as other:
        change, outcomes = stuck._change, []

        def freeze(*args):
            stuck._change = change
            outcomes.append(journals(other).commit_soon(Change(key=KEY, entries=["0"])).result(20))
            return change(*args)

        stuck._change = freeze
        journals(stuck).commit_sync(Change(key=KEY, entries=["1"], writes=[Write("k", "x", {})]))
        assert (outcomes, journals(other).read_sync(KEY)[1]) == ([None], ["0", "1"])


@steady
def test_behind_pgbouncer(pgbouncer_url):
    def rounds(owner):
        key = Key(owner, "run", "1")
        lease, renewed = log.lease(key, 3), threading.Event()
        lease.on_renewed = renewed.set
        for n in range(12):  # The driver would prepare a statement at its fifth use.
            store.write(owner, Write("k", "x", {}, n))
            log.commit_sync(Change(key=key, lease=lease, take=not n, at=n, entries=["0"]))
            assert store.get(owner, "k", "x").version == log.read_sync(key)[0].length == n + 1
        assert renewed.wait(30)
        store.erase(owner)
        return store.export(owner)["records"]

    with open_store(pgbouncer_url) as store:
        log = journals(store)
        assert in_threads(*(partial(rounds, owner) for owner in "abcdef")) == [[]] * 6


def test_a_read_only_connection_is_dropped(postgres_url):
    with open_store(postgres_url) as store, raw(postgres_url) as admin:
        store._run(lambda db: db.execute("SET default_transaction_read_only = on"))
        store.write("ada", Write("k", "x", {}))
        admin.execute(f"ALTER DATABASE {admin.info.dbname} SET default_transaction_read_only = on")
        with open_store(postgres_url) as standby:
            assert standby.get("ada", "k", "x")
            with pytest.raises(StoreError, match="read-only"):
                standby.write("ada", Write("k", "y", {}))
            admin.execute(f"ALTER DATABASE {admin.info.dbname} RESET ALL")
            standby.write("ada", Write("k", "y", {}))


STARVED = """
import os, resource, sys
from ringfence.store import open_store
open_store(sys.argv[1]).close()
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
files = []
try:
    while True:
        files.append(os.open(os.devnull, os.O_RDONLY))
except OSError:
    pass
for _ in range(2):
    try:
        open_store(sys.argv[1]).close()
    except Exception as error:
        print(type(error).__name__, error)
    os.close(files.pop())
for file in files:
    os.close(file)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="this system has no such limit")
def test_running_out_of_descriptors_is_named(sql_url):
    said = subprocess.check_output([sys.executable, "-c", STARVED, sql_url], text=True)
    assert said
    assert all(line.startswith("StoreError") and "ulimit" in line for line in said.splitlines())
