"""An owner's data as a whole."""

import json
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from ringfence import Agent, RequestContext
from ringfence.documents import Documents
from ringfence.errors import StoreError, UsageError
from ringfence.memory import TieredMemory
from ringfence.plans import PlanLifecycle
from ringfence.store import Write, open_store, sql, sqlite
from ringfence.store.inner import CREDENTIALS, Change, Key, LeaseLost, erased_at, journals, on_erase
from tests.services import until
from tests.store.busy import OWNER
from tests.store.test_sql import raw

KEY = Key("ada", "run", "1")
NOTHING = {"format": 1, "owner": "ada", "records": [], "journals": []}


def fill(store, owner, text):
    store.write(owner, Write("z", "1", {"t": text}), Write("a", "\0", {}), Write("a", "\0", {}))
    entries = [json.dumps({"t": text}), "2"]
    change = Change(key=Key(owner, "run", "1"), entries=entries, state="s", data={"t": text})
    journals(store).commit_sync(change)


def test_export_has_all_of_one_owner_and_erase_removes_it(store):
    fill(store, "ada", "hers\ud800")
    fill(store, "adam", "his")
    his, hers = store.export("adam"), {"t": "hers\ud800"}
    assert json.loads(json.dumps(store.export("ada"))) == NOTHING | {
        "records": [
            {"kind": "a", "id": "\0", "version": 2, "data": {}},
            {"kind": "z", "id": "1", "version": 1, "data": hers},
        ],
        "journals": [{"kind": "run", "id": "1", "state": "s", "data": hers, "entries": [hers, 2]}],
    }
    before = time.time()
    store.erase("ada")
    assert before < erased_at(store, "ada") < time.time()
    assert erased_at(store, "adam") == 0
    assert (store.export("ada"), store.export("adam")) == (NOTHING, his)
    for use in (store.erase, store.export):
        with pytest.raises(UsageError, match="owner"):
            use("")


def test_a_damaged_entry_is_exported_as_its_text(store):
    journals(store).commit_sync(Change(key=KEY, entries=["1", '["cut']))
    assert store.export("ada")["journals"][0]["entries"] == [1, '["cut']


def test_work_from_before_cannot_write_and_new_work_can(store):
    log, lost = journals(store), threading.Event()
    lease, old, other = log.lease(KEY, 300, lost.set), RequestContext(owner="ada"), RequestContext()
    log.commit_sync(Change(key=KEY, lease=lease, take=True))
    store.erase("ada")
    assert lost.is_set()
    with pytest.raises(LeaseLost):
        log.commit_sync(Change(key=KEY, lease=lease, entries=["1"]))
    with old, old.fork(), old.child():
        with pytest.raises(StoreError, match="erased"):
            store.write("ada", Write("k", "x", {}))
        with pytest.raises(StoreError, match="erased"):
            log.commit_sync(Change(key=KEY, lease=log.lease(KEY, 5), take=True, entries=["1"]))
        store.write("bob", Write("k", "x", {}))
    assert store.export("ada") == NOTHING
    with RequestContext(owner="ada"):
        fill(store, "ada", "again")
    with other:
        store.write("ada", Write("k", "x", {}))


def test_a_request_from_before_is_refused_when_it_is_only_an_argument(store):
    documents, memory, old = Documents(store), TieredMemory(store), RequestContext(owner="ada")
    plans = PlanLifecycle(store, documents, Agent())
    store.erase("ada")
    old.document = documents.create(RequestContext(owner="ada"), "new").id
    kept = store.export("ada")
    for write in (
        lambda: documents.create(old, "old"),
        lambda: documents.update(old, old.document, "old", version=1),
        lambda: memory.write(old, "key", "old"),
        lambda: memory.delete(old, "key"),
        lambda: plans.create(old, "old"),
    ):
        with pytest.raises(StoreError, match="erased"):
            write()
    assert store.export("ada") == kept


def test_an_erase_elsewhere_is_noticed(sql_url):
    with open_store(sql_url) as here, open_store(sql_url) as there, RequestContext(owner="ada"):
        lease = journals(here).lease(KEY, 300)
        lease.watched = True
        journals(here).commit_sync(Change(key=KEY, lease=lease, take=True))
        there.erase("ada")
        with pytest.raises(StoreError, match="erased"):
            here.write("ada", Write("k", "x", {}))
        until(lambda: lease.lost)


def test_every_kind_of_work_in_another_process_leaves_nothing(sql_url):
    command, pipe = [sys.executable, "-m", "tests.store.busy", sql_url], subprocess.PIPE
    options = {"stdin": pipe, "stdout": pipe, "text": True, "cwd": Path(__file__).parents[2]}
    with open_store(sql_url) as store, subprocess.Popen(command, **options) as worker:
        try:
            assert worker.stdout.readline() == "ready\n"
            export = store.export(OWNER)
            assert {each["kind"].partition("-")[0] for each in export["records"]} == {
                *("conversation", "document", "memory", "plan", "ringfence.quota")
            }
            assert {"queued", "running", "waiting"} <= {run["state"] for run in export["journals"]}
            store.erase(OWNER)
            read = worker.communicate("\n", timeout=60)[0]
        finally:
            worker.kill()
    assert read.endswith("done\n")
    assert "s3cret" not in read
    with raw(sql_url) as db:
        for table in ("records", "heads", "entries"):
            assert db.execute(f"SELECT * FROM ringfence_{table}").fetchall() == []


def test_a_write_that_has_passed_the_check_is_erased_too(sql_url):
    with open_store(sql_url) as here, open_store(sql_url) as there, RequestContext(owner="ada"):
        eraser, change = threading.Thread(target=there.erase, args=["ada"]), here._change

        def slow(*args):
            eraser.start()
            eraser.join(0.3)
            return change(*args)

        here._change = slow
        here.write("ada", Write("k", "x", {}))
        eraser.join()
        assert here.export("ada") == NOTHING


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_the_mark_holds_on_a_machine_with_a_wrong_clock(postgres_url, monkeypatch, skew):
    monkeypatch.setattr(sql, "time", lambda: time.time() + skew)
    with open_store(postgres_url) as store:
        store.erase("ada")
        assert erased_at(store, "ada") == pytest.approx(time.time() + skew, abs=60)


def test_caches_are_told_while_they_live(store):
    class Cache:
        pass

    kept, told = Cache(), []
    for cache in (kept, Cache()):
        on_erase(store, cache, lambda cache, owner: told.append((cache, owner)))
    del cache
    store.erase("ada")
    assert told == [(kept, "ada")]


def test_no_text_stays_in_the_sqlite_files(tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    with open_store(url) as store, open_store(url) as other:
        store._run(lambda db: db.execute("PRAGMA secure_delete = OFF"))
        for number in range(30):
            store.write("s3cret", Write("k", str(number % 7), {"t": "s3cret" * 100 * number}))
            other.write("bob", Write("k", str(number), {}))
        fill(store, "s3cret", "s3cret")
        store.erase("s3cret")
        assert len(files := list(tmp_path.iterdir())) == 3
        assert not any(b"s3cret" in file.read_bytes() for file in files)
        assert len(other.list("bob", "k")) == 30


def test_a_large_file_is_overwritten_in_place_so_that_no_lease_waits_for_a_copy(
    tmp_path, monkeypatch
):
    connect, statements = sqlite3.connect, []

    def as_most_builds_do(*args, **options):
        db = connect(*args, **options)
        db.execute("PRAGMA secure_delete = OFF")
        db.set_trace_callback(statements.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", as_most_builds_do)
    monkeypatch.setattr(sqlite, "MAX_VACUUM_BYTES", 100_000)
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        store.write("bob", Write("k", "x", {"t": "his" * 50_000}))
        for size in (9000, 10):
            store.write("ada", Write("k", "x", {"t": "s3cret" * size}))
        store.erase("ada")
        assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.iterdir())
    assert "VACUUM" not in statements


def test_a_reader_that_pins_the_log_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "WAIT_SECONDS", 0.1)
    with (
        open_store(f"sqlite:///{tmp_path}/db") as store,
        closing(sqlite3.connect(tmp_path / "db")) as reader,
    ):
        fill(store, "ada", "hers")
        reader.execute("BEGIN").execute("SELECT * FROM ringfence_records").fetchall()
        with pytest.raises(StoreError, match="erase again"):
            store.erase("ada")
        assert store.export("ada") == NOTHING


def test_a_subclass_is_told_that_it_cannot(own_store):
    for use in (own_store.export, own_store.erase):
        with pytest.raises(UsageError, match="OwnStore"):
            use("ada")
    assert erased_at(own_store, "ada") == 0


@pytest.mark.parametrize("tables", ["absent", "not granted"])
def test_a_user_with_only_the_first_tables_works_as_before(fragile_postgres, tables):
    url = fragile_postgres.url
    role = urlsplit(url).path[1:]
    open_store(url).close()
    with raw(url) as admin:
        admin.execute(f"CREATE ROLE {role} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        admin.execute(f"GRANT ALL ON ringfence_schema, ringfence_records TO {role}")
        if tables == "absent":
            admin.execute("DROP TABLE ringfence_heads, ringfence_entries, ringfence_erasures")
    with open_store(url.replace("postgres@", f"{role}@")) as store, RequestContext(owner="ada"):
        log = journals(store)
        writes = [Write("k", "x", {})]
        log.commit_sync(Change(key=KEY, lease=log.lease(KEY, 5), take=True, writes=writes))
        assert log.read_sync(KEY)[0].held
        with pytest.raises(UsageError, match="grant"):
            store.erase("ada")


def test_an_export_leaves_out_tokens():
    (store := open_store("memory:")).write("ada", Write(CREDENTIALS, "key", {}))
    assert store.export("ada") == NOTHING


def test_a_request_that_began_before_the_rows_were_gone_is_refused_too(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        execute, requests = store._execute, []

        def opening(db, statement, *values):
            if statement == sql._MARK:
                requests.append(RequestContext(owner="ada"))
            return execute(db, statement, *values)

        store._execute = opening
        store.erase("ada")
        with requests[0], pytest.raises(StoreError, match="erased"):
            store.write("ada", Write("k", "x", {}))
