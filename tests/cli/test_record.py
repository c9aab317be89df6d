"""The record: private, bounded, shared by commands, and never in the run's way."""

import json
import os
import sqlite3
import threading
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence.cli.record import database
from ringfence.cli.record import home as homes
from ringfence.cli.record.values import Edit
from ringfence.errors import StoreError
from tests.cli.harness import command, editing, invoke, outcomes, start
from tests.support import Overlap, in_threads


def run(server, *args):
    return json.loads(invoke(server, *args, "--json").stdout)["id"]


def kept(server):
    return [line.split()[0] for line in command(server, "history").stdout.splitlines()[::2]]


def alter(home, statement):
    with closing(sqlite3.connect(max(home.glob("runs/*/record.sqlite")))) as db, db:
        db.execute(statement)


def test_it_is_private_and_holds_no_key(model_server, make, home):
    make("a.md")
    modes = []

    def step(request):
        modes.extend(path.stat().st_mode & 0o077 for path in (home, *home.rglob("*")))
        return editing()(request)

    model_server.play(step)
    invoke(model_server, ".", OPENAI_API_KEY="sk-very-secret")
    assert set(modes) == {0}
    assert b"very-secret" not in next(home.rglob("record.sqlite")).read_bytes()


def test_by_default_it_is_in_the_users_state_folder(model_server, make, tmp_path):
    state = str(tmp_path / "state")
    invoke(model_server, make("a.md"), RINGFENCE_HOME=None, XDG_STATE_HOME=state, HOME=state)
    assert len([*Path(state).rglob("ringfence/runs/*/record.sqlite")]) == 1


def test_a_walk_does_not_send_the_record_to_the_model(model_server, make):
    make("a.md")
    for _ in range(2):
        assert [*outcomes(model_server, ".", RINGFENCE_HOME="state")] == ["a.md"]


def test_no_record_keeps_nothing(model_server, make, home):
    assert "run again with --write" in invoke(model_server, make("a.md"), "--no-record").stdout
    assert (run(model_server, "a.md", "--no-record"), home.exists()) == (None, False)


def test_a_state_folder_that_cannot_be_written_is_a_warning(model_server, make):
    path = make("a.md", "file")
    result = invoke(model_server, path, "--write", "--quiet", RINGFENCE_HOME="file/state")
    assert (result.exit_code, path.read_bytes()) == (0, b"the cat\n")
    assert result.stderr.startswith("Warning: Cannot write in ")
    assert (result.stderr.count("\n"), "undo" in result.stdout) == (1, False)


def test_a_disk_that_fills_up_during_the_run_is_one_warning(model_server, make, monkeypatch):
    make(*"ab")
    connect = database._connect

    def full(*args):
        db = connect(*args)
        db.execute(f"PRAGMA query_only = {db.execute('PRAGMA user_version').fetchone()[0]}")
        return db

    monkeypatch.setattr(database, "_connect", full)
    result = invoke(model_server, ".", "--write")
    assert (result.exit_code, "2 written" in result.stdout) == (0, True)
    assert result.stderr.count("Warning: The record of this run is incomplete") == 1


def test_edits_past_the_size_limit_are_not_kept_and_not_done_twice(model_server, make, monkeypatch):
    make(*"ab")
    monkeypatch.setattr(database, "MAX_EDIT_BYTES", 120)
    assert "over the limit" in invoke(model_server, ".", "--write", "--jobs", "1").stderr
    assert "nothing left" in command(model_server, "resume").stdout
    result = command(model_server, "undo")
    assert "a  undone\nb  failed\n  Its edit is not in the run's record" in result.stdout


@pytest.mark.parametrize(("limit", "value", "left"), [("MAX_RUNS", 2, 2), ("MAX_BYTES", 1, 1)])
def test_the_oldest_runs_go_first(model_server, make, monkeypatch, home, limit, value, left):
    monkeypatch.setattr(homes, limit, value)
    ids = [run(model_server, make("a.md")) for _ in range(3)]
    assert len(os.listdir(home / "runs")) == left
    assert kept(model_server) == ids[::-1][:left]


def test_old_runs_go_unless_in_use(model_server, make, home):
    old, busy, young = (run(model_server, make("a.md")) for _ in range(3))
    (home / "runs" / "notes.txt").touch()
    with homes.take(busy):
        for each, days in ((old, 31), (busy, 31), (young, 29)):
            then = time.time() - days * 86400
            os.utime(next(home.glob(f"runs/*{each}/record.sqlite")), (then, then))
        assert kept(model_server) == [young, busy]
    assert len(os.listdir(home / "runs")) == 3


def test_one_command_at_a_time_works_on_a_run(model_server, make, monkeypatch):
    path = make("a.md")
    asked, answer = threading.Event(), threading.Event()
    monkeypatch.setattr(database, "WAIT", 0)
    model_server.play(lambda request: asked.set() or (answer.wait(60) and editing()(request)))
    with start(model_server, ".") as process:
        try:
            assert asked.wait(60)
            results = [command(model_server, verb) for verb in ("apply", "undo", "resume")]
            assert len(kept(model_server)) == 1
        finally:
            answer.set()
        process.communicate()
    assert {(r.exit_code, "Another command" in r.stderr) for r in results} == {(1, True)}
    assert (command(model_server, "apply").exit_code, path.read_bytes()) == (0, b"the cat\n")


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        ("PRAGMA user_version = 2", "A newer ringfence"),
        ("DROP TABLE run", "cannot be read"),
        ("DELETE FROM run", "cannot be read"),
    ],
)
def test_a_record_that_cannot_be_read_is_not_passed_over(model_server, make, home, damage, says):
    path = make("a.md")
    run(model_server, path), run(model_server, path)
    alter(home, damage)
    result = command(model_server, "apply")
    assert (result.exit_code, says in result.stderr, path.read_bytes()) == (1, True, b"teh cat\n")
    listed = command(model_server, "history").stdout
    assert (says in listed, "1 changed" in listed) == (True, True)


def test_a_damaged_edit_is_never_written(model_server, make, home):
    run(model_server, path := make("a.md"))
    alter(home, "UPDATE edits SET new = substr(new, 1, length(new) - 1)")
    assert (command(model_server, "apply").exit_code, path.read_bytes()) == (1, b"teh cat\n")


def test_a_state_folder_that_cannot_be_used_is_named(model_server, make, home):
    run(model_server, make("a.md"))
    (lock := next(home.glob("runs/*/lock"))).unlink()
    lock.mkdir()
    assert "Cannot lock" in command(model_server, "apply").stderr
    (home / "runs").rename(home / "moved")
    (home / "runs").symlink_to("runs")
    assert "Cannot read" in command(model_server, "history").stderr


def test_no_thread_reads_or_writes_inside_anothers_transaction(model_server, make):
    class Slow(ExitStack):
        def execute(self, *args):
            overlap.meet()
            return db.execute(*args)

    run(model_server, make("a.md"))
    with homes.take(None) as record:
        (job,), db, overlap = record.jobs(), record._db, Overlap()
        record._db = Slow()
        in_threads(lambda: record.save(job, Edit(b"a", b"b")), lambda: record.edit(job))
    assert not overlap.happened


def test_any_stored_outcome_is_read_or_refused(model_server, make):
    run(model_server, make("a.md"))
    values = st.recursive(
        st.none() | st.integers() | st.text(max_size=3),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("cost"), inner),
        max_leaves=3,
    )
    with homes.take(None) as record:
        saved = json.loads(record._db.execute("SELECT outcome FROM files").fetchone()[0])
        changed = st.dictionaries(st.sampled_from(sorted(saved)), values, max_size=2)

        @given(st.text() | (values | changed.map(saved.__or__)).map(json.dumps))
        def check(outcome):
            record._db.execute("UPDATE files SET outcome = ?", (outcome,))
            with suppress(StoreError):
                assert [job.status for job in record.jobs()] == ["changed"]

        check()
