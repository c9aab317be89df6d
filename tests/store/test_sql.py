"""What only the SQL back ends face: other processes, restarts and damage."""

import asyncio
import gc
import os
import sqlite3
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from ringfence.errors import MissingExtraError, StoreError, UsageError
from ringfence.store import Record, Write, open_store
from tests.support import free_port


@contextmanager
def raw(url):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        yield connection


def test_many_may_open_a_new_database_at_once(sql_url):
    start = threading.Barrier(8)

    def work(number):
        start.wait()
        with open_store(sql_url) as store:
            store.write("ada", Write("k", str(number), {}))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    with open_store(sql_url) as store:
        assert len(store.list("ada", "k")) == 8


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        ("UPDATE ringfence_schema SET version = 2", "Upgrade ringfence"),
        ("DELETE FROM ringfence_schema", "damaged"),
        ("DROP TABLE ringfence_schema", "damaged"),
    ],
)
def test_a_newer_or_damaged_schema_is_refused_and_left(sql_url, harm, message):
    with open_store(sql_url) as store:
        store.write("ada", Write("k", "x", {}))
    with raw(sql_url) as connection:
        connection.execute(harm)
        for _ in range(2):  # the first try repaired nothing
            with pytest.raises(StoreError, match=message):
                open_store(sql_url)
        assert connection.execute("SELECT count(*) FROM ringfence_records").fetchall() == [(1,)]


@pytest.mark.parametrize(("version", "message"), [(1, "damaged"), (2, "Upgrade ringfence")])
def test_other_tables_are_damage_unless_the_schema_is_newer(sql_url, version, message):
    open_store(sql_url).close()
    with raw(sql_url) as connection:
        connection.execute(f"UPDATE ringfence_schema SET version = {version}")
        connection.execute("ALTER TABLE ringfence_records RENAME TO ringfence_rows")
    with pytest.raises(StoreError, match=message):
        open_store(sql_url)


@pytest.mark.parametrize("data", ["{", "[]"])
def test_a_damaged_record_or_a_lost_table_is_a_store_error(sql_url, data):
    with open_store(sql_url) as store, raw(sql_url) as connection:
        store.write("ada", Write("k", "x", {}))
        blob = "BLOB" if sql_url.startswith("sqlite") else "BYTEA"
        connection.execute(f"UPDATE ringfence_records SET data = CAST('{data}' AS {blob})")
        with pytest.raises(StoreError, match="damaged"):
            store.get("ada", "k", "x")
        connection.execute("DROP TABLE ringfence_records")
        with pytest.raises(StoreError, match="ringfence_records"):
            store.write("ada", Write("k", "x", {}))


@pytest.mark.parametrize("harm", ["text", "cut", "newer"])
def test_a_refused_file_keeps_every_byte(tmp_path, harm):
    path = tmp_path / "state.db"
    open_store(f"sqlite:///{path}").close()
    with raw(f"sqlite:///{path}") as connection:
        assert connection.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
        connection.execute("PRAGMA journal_mode = DELETE")
        if harm == "newer":
            connection.execute("UPDATE ringfence_schema SET version = 9")
    whole = path.read_bytes()
    content = {"text": b"Dear diary\n" * 99, "cut": whole[:5000], "newer": whole}[harm]
    path.write_bytes(content)
    with pytest.raises(StoreError):
        open_store(f"sqlite:///{path}")
    assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path]


def test_a_relative_path_is_fixed_when_the_store_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="four slashes"):
        open_store("sqlite:///absent/state.db")
    open_store("sqlite:///my state?.db").close()
    assert (tmp_path / "my state?.db").exists()


def test_opening_waits_for_a_process_that_holds_the_file(tmp_path, monkeypatch):
    url, path = f"sqlite:///{tmp_path}/state.db", tmp_path / "state.db"
    connect = sqlite3.connect
    other = connect(path, isolation_level=None)

    def spied(*args, **kwargs):
        connection = connect(*args, **kwargs)

        def trace(statement):
            if "WAL" in statement:
                other.execute("COMMIT" if other.in_transaction else "BEGIN IMMEDIATE")

        connection.set_trace_callback(trace)
        return connection

    monkeypatch.setattr(sqlite3, "connect", spied)
    with closing(other), open_store(url):
        assert path.read_bytes()[18] == 2  # the header's mark for WAL


def test_a_page_is_an_index_search(tmp_path):
    url, statements = f"sqlite:///{tmp_path}/state.db", []
    with open_store(url) as store, raw(url) as connection:
        store._run(lambda own: own.set_trace_callback(statements.append))
        store.get("ada", "k", "x")
        store.list("ada", "k", prefix="p", after="pa")
        assert len(statements) == 2
        for statement in statements:
            [(*_, plan)] = connection.execute(f"EXPLAIN QUERY PLAN {statement}")
            assert "owner=? AND kind=? AND id" in plan


DROP_OTHERS = (
    "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity"
    " WHERE datname = current_database() AND pid <> pg_backend_pid()"
)


def test_dropped_connections_are_replaced(postgres_url):
    with open_store(postgres_url) as store, raw(postgres_url) as admin:
        admin.execute(DROP_OTHERS)
        store.write("ada", Write("k", "x", {}))
        admin.execute(DROP_OTHERS)
        assert store.get("ada", "k", "x") == Record("x", 1, {})


def test_a_write_whose_commit_is_not_confirmed_is_not_repeated(postgres_url):
    with open_store(postgres_url) as store, raw(postgres_url) as admin:
        admin.execute(
            """CREATE SEQUENCE tries;
            CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
              PERFORM nextval('tries'), pg_terminate_backend(pg_backend_pid()), pg_sleep(5);
              RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER die AFTER INSERT ON ringfence_records
              INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION die()"""
        )
        with pytest.raises(StoreError, match="did not confirm"):
            store.write("ada", Write("k", "x", {}))
        assert admin.execute("SELECT last_value FROM tries").fetchall() == [(1,)]
        assert store.get("ada", "k", "x") is None


@pytest.mark.parametrize("password", ["s3cret", "s3cret/s3cret", "s3cret%zz", "s3cret\ud800"])
def test_no_error_holds_the_password(postgres_server, password):
    with pytest.raises((StoreError, UsageError)) as caught:
        open_store(f"postgresql://127.0.0.1:{password}@127.0.0.1:{free_port()}/db")
    assert "s3cret" not in f"{caught.value} {caught.value.__context__}"


def test_the_missing_driver_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    monkeypatch.delitem(sys.modules, "ringfence.store.postgres", raising=False)
    with pytest.raises(MissingExtraError, match=r"ringfence\[postgres\]"):
        open_store("postgresql://127.0.0.1/db")


def test_no_driver_loads_until_it_is_needed():
    code = (
        "import sys; sys.modules.pop('sqlite3', None)\n"  # coverage loads it
        "import ringfence.plans, ringfence.store as s; s.open_store('memory:'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sqlite3", "psycopg"} & set(loaded)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_inherits_no_connection(sql_url):
    def held():
        process = psutil.Process()
        files = [file for file in process.open_files() if file.path in sql_url]
        return files + [c for c in process.net_connections() if c.raddr and c.laddr not in before]

    before = [connection.laddr for connection in psutil.Process().net_connections()]
    with open_store(sql_url) as store:
        asyncio.run(store.call(store.write, "ada", Write("k", "x", {})))
        assert held()
        if not (child := os.fork()):
            status = 1
            try:
                assert not held()
                asyncio.run(store.call(store.write, "ada", Write("k", "x", {}, 1)))
                store.close()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert store.get("ada", "k", "x").version == 2
    reference = weakref.ref(store)
    del store
    gc.collect()
    assert reference() is None


WRITER = """
import itertools, sys
from ringfence.store import Write, open_store
store = open_store(sys.argv[1])
for n in itertools.count(int(sys.argv[2]) + 1):
    store.write("ada", *(Write("k", id, {"n": n, "pad": "x" * 9000}, n - 1) for id in "abc"))
    print(n, flush=True)
"""


def test_sigkill_loses_no_acknowledged_write_and_leaves_no_half(sql_url):
    version = 0
    for lines in (1, 3, 10, 30):
        command = [sys.executable, "-c", WRITER, sql_url, str(version)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            acknowledged = [writer.stdout.readline() for _ in range(lines)]
            writer.kill()
            last = int([*acknowledged, *writer.stdout][-1])
        with open_store(sql_url) as store:
            records = store.list("ada", "k")
        version = records[0].version
        assert version in (last, last + 1)
        assert [(record.version, record.data["n"]) for record in records] == [(version,) * 2] * 3
