"""`resume`, also after a kill at each step of a write."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.cli.harness import asked_about, command, editing, invoke, shown, start
from tests.models.server import error

OLD, NEW = b"teh cat\n", b"the cat\n"
KILLED = """
import os, signal, sys
from ringfence.cli import main
name, when = sys.argv.pop(1), sys.argv.pop(1)
real = getattr(os, name)
def killing(*args):
    if when == "after":
        real(*args)
    os.kill(os.getpid(), signal.SIGKILL)
setattr(os, name, killing)
main()
"""


def killed(server, when, *verb):
    program = (sys.executable, "-c", KILLED, "replace", when)
    with start(server, verb=verb, program=program) as process:
        output = process.communicate()
    assert process.returncode == -signal.SIGKILL, output
    server.requests.clear()


def failing_on(name):
    return lambda request: error(400) if shown(request)[0] == name else editing()(request)


@pytest.mark.parametrize(("flags", "status"), [([], "changed"), (["--write"], "written")])
def test_only_unfinished_files_are_asked_about(model_server, make, monkeypatch, flags, status):
    make("in/a.md", "in/b.md")
    monkeypatch.chdir("in")
    model_server.play(failing_on("b.md"))
    run = invoke(model_server, ".", *flags).stdout.split("ringfence resume ")[1].strip()
    monkeypatch.chdir("..")
    model_server.play(editing())
    model_server.requests.clear()
    result = command(model_server, "resume", run, "--json", "--model", "openai:other")
    report = json.loads(result.stdout)
    assert (result.exit_code, asked_about(model_server)) == (0, ["b.md"])
    assert model_server.requests[0].json["model"] == "other"
    assert [(entry["status"], entry["error"]) for entry in report["files"]] == [(status, None)] * 2
    assert [entry["usage"]["turns"] for entry in report["files"]] == [2, 3]
    assert "+the cat" in report["files"][0]["diff"]
    assert Path("in/b.md").read_bytes() == (NEW if flags else OLD)
    again = command(model_server, "resume", run, OPENAI_BASE_URL=None)
    assert (again.exit_code, "nothing left" in again.stdout) == (0, True)
    command(model_server, "undo" if flags else "apply", run)
    assert {path.read_bytes() for path in Path("in").iterdir()} == {OLD if flags else NEW}


@pytest.mark.parametrize(
    ("when", "verb", "text"),
    [("before", "resume", NEW), ("after", "resume", NEW), ("after", "undo", OLD)],
)
def test_a_kill_in_mid_write_loses_no_edit_and_leaves_no_file(model_server, make, when, verb, text):
    path = make("a.md")
    killed(model_server, when, "run", "Fix it", ".", "--write")
    assert len(os.listdir()) == 1 + (when == "before")
    assert command(model_server, verb).exit_code == 0
    assert (path.read_bytes(), os.listdir(), model_server.requests) == (text, ["a.md"], [])


def test_a_killed_apply_can_be_repeated_and_undone(model_server, make):
    make("a.md", "b.md")
    invoke(model_server, ".")
    killed(model_server, "after", "apply")
    assert command(model_server, "apply").exit_code == 0
    assert "2 undone" in command(model_server, "undo").stdout


def test_a_file_changed_after_a_kill_is_not_edited_twice_unasked(model_server, make):
    path = make("a.md")
    killed(model_server, "after", "run", "Fix it", ".", "--write")
    path.write_bytes(b"teh other\n")
    result = command(model_server, "resume")
    assert (result.exit_code, "has changed since" in result.stdout) == (1, True)
    assert (path.read_bytes(), model_server.requests) == (b"teh other\n", [])


def test_the_next_run_clears_what_an_unrecorded_one_left(model_server, make):
    make("a.md", "b.md", ".ringfence-mine.tmp")
    killed(model_server, "before", "run", "Fix it", "a.md", "--write", "--no-record")
    assert len(os.listdir()) == 4
    invoke(model_server, "b.md")
    assert sorted(os.listdir()) == [".ringfence-mine.tmp", "a.md", "b.md"]


def test_a_file_that_changed_during_the_run_is_read_again(model_server, make):
    path = make("a.md")
    model_server.play(lambda request: path.write_bytes(b"teh dog\n") and editing()(request))
    assert invoke(model_server, path, "--write").exit_code == 1
    model_server.play(editing())
    assert (command(model_server, "resume").exit_code, path.read_bytes()) == (0, b"the dog\n")
    command(model_server, "undo")
    assert path.read_bytes() == b"teh dog\n"


def test_a_run_whose_folder_is_gone(model_server, make, monkeypatch, tmp_path):
    monkeypatch.chdir(make("in/a.md").parent)
    run = json.loads(invoke(model_server, "missing.md", "--json").stdout)["id"]
    shutil.rmtree(tmp_path / "in")
    assert "folder has been deleted" in command(model_server, "resume").stderr
    monkeypatch.chdir(tmp_path)
    assert "Cannot enter" in command(model_server, "resume", run).stderr
