"""`apply`, `undo` and `history`."""

import os
import signal
import threading
from pathlib import Path

import pytest

from ringfence.cli.files import disk
from tests.cli.harness import command, editing, invoke

OLD, NEW = b"teh cat\n", b"the cat\n"


def texts(*names):
    return [Path(name).read_bytes() for name in names]


def test_apply_undo_and_apply_again_need_no_model(model_server, make):
    make("a.md", "b.md")
    run = invoke(model_server, ".").stdout.split("ringfence apply ")[1].strip()
    model_server.requests.clear()
    for verb, text, says in [
        ("undo", OLD, "no written edits"),
        ("apply", NEW, f"2 files: 2 written\nTo take the edits back: ringfence undo {run}\n"),
        ("apply", NEW, "no edits to write"),
        ("undo", OLD, "2 files: 2 undone"),
        ("undo", OLD, "no written edits"),
        ("apply", NEW, "a.md  written\nb.md  written\n"),
    ]:
        result = command(model_server, verb, RINGFENCE_MODEL=None)
        assert (result.exit_code, texts("a.md", "b.md")) == (0, [text, text])
        assert says in result.stdout
    assert (model_server.requests, sorted(os.listdir())) == ([], ["a.md", "b.md"])


@pytest.mark.parametrize("becomes", ["edited", "deleted", "a link", "a folder"])
@pytest.mark.parametrize(("flags", "verb"), [([], "apply"), (["--write"], "undo")])
def test_a_file_that_has_changed_is_named_and_the_rest_go_on(
    model_server, make, flags, verb, becomes
):
    path = make("a.md", "b.md")
    invoke(model_server, ".", *flags)
    before = path.rename("moved").read_bytes()
    {
        "edited": lambda: path.write_bytes(b"mine"),
        "deleted": str,
        "a link": lambda: path.symlink_to("moved"),
        "a folder": path.mkdir,
    }[becomes]()
    result = command(model_server, verb)
    assert (result.exit_code, "a.md  failed\n  It has changed since" in result.stdout) == (1, True)
    assert texts("b.md", "moved") == [OLD if flags else NEW, before]
    assert becomes != "edited" or path.read_bytes() == b"mine"
    os.rmdir(path) if becomes == "a folder" else path.unlink(missing_ok=True)
    os.rename("moved", path)
    assert (command(model_server, verb).exit_code, texts(path)) == (0, texts("b.md"))


def test_the_same_edit_by_hand_is_not_the_runs_to_undo(model_server, make):
    path = make("a.md")
    invoke(model_server, path)
    path.write_bytes(NEW)
    assert "a.md  unchanged" in command(model_server, "apply").stdout
    assert (command(model_server, "undo").exit_code, texts(path)) == (0, [NEW])


def test_a_file_put_back_by_hand_counts_as_undone(model_server, make):
    path = make("a.md")
    invoke(model_server, path, "--write")
    path.write_bytes(OLD)
    assert command(model_server, "undo").exit_code == 0
    assert (command(model_server, "apply").exit_code, texts(path)) == (0, [NEW])


def test_a_file_that_cannot_be_written_can_be_applied_later(model_server, make):
    make("a.md").chmod(0o444)
    invoke(model_server, ".", "missing.md")
    result = command(model_server, "apply")
    assert (result.exit_code, "read-only" in result.stdout) == (1, True)
    assert "ringfence resume" in result.stdout
    assert "1 changed" in command(model_server, "history").stdout
    Path("a.md").chmod(0o644)
    assert (command(model_server, "apply").exit_code, texts("a.md")) == (0, [NEW])


@pytest.mark.parametrize(
    ("typed", "written", "questions", "status"),
    [
        ("y\nn\nYES\r\n", "ac", 3, 0),
        ("\nmaybe\nn\na\n", "bc", 4, 0),
        ("y\nq\n", "a", 2, 0),
        ("y\n", "a", 2, 1),
    ],
)
def test_review_asks_file_by_file(model_server, make, typed, written, questions, status):
    make(*"abc")
    invoke(model_server, ".")
    result = command(model_server, "apply", "--review", typed=typed)
    assert texts(*"abc") == [NEW if name in written else OLD for name in "abc"]
    assert (result.exit_code, result.stdout.count("[q]uit")) == (status, questions)
    assert "-teh cat\n+the cat\n  > Done.\nWrite a?" in result.stdout


def test_review_does_not_ask_about_a_file_that_has_changed(model_server, make):
    invoke(model_server, path := make("a.md"))
    path.write_bytes(b"mine")
    result = command(model_server, "apply", "--review", typed="y\n")
    assert (result.exit_code, "[q]uit" in result.stdout, path.read_bytes()) == (1, False, b"mine")


def test_a_change_made_during_the_question_is_not_overwritten(model_server, make, monkeypatch):
    path = make("a.md")
    invoke(model_server, path)
    monkeypatch.setattr(
        "ringfence.cli.edit.replay.Replay._answer", lambda *_: path.write_bytes(b"mine") and "y"
    )
    result = command(model_server, "apply", "--review")
    assert (result.exit_code, texts(path)) == (1, [b"mine"])
    assert "It has changed since the run" in result.stdout


@pytest.mark.parametrize(
    ("flags", "after"),
    [([], NEW), (["--review"], OLD)],
)
def test_a_signal_stops_between_files(model_server, make, monkeypatch, flags, after):
    make(*"ab")
    invoke(model_server, ".")
    replace = disk.replace

    def interrupted(*args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        return replace(*args)

    monkeypatch.setattr(disk, "replace", interrupted)
    monkeypatch.setattr("ringfence.cli.edit.replay.Replay._answer", interrupted)
    result = command(model_server, "apply", *flags)
    assert (result.exit_code, texts(*"ab")) == (1, [after, OLD])
    assert "cancelled" in result.stdout


def test_no_id_means_the_last_run_of_this_folder(model_server, make, monkeypatch):
    make("here/a.md", "there/b.md")
    for folder, word in [("here", "one"), ("../here", "two"), ("../there", "three")]:
        monkeypatch.chdir(folder)
        model_server.play(editing("teh", word))
        invoke(model_server, ".", prompt=f"Say\n{word}\x1b")
    lines = command(model_server, "history").stdout.splitlines()
    assert [line.split("  ")[2] for line in lines[::2]] == [
        rf"Say {word}\x1b" for word in ("three", "two", "one")
    ]
    assert lines[1] == f"  1 file: 1 changed, in {os.getcwd()}"
    monkeypatch.chdir("../here")
    command(model_server, "apply")
    assert texts("a.md", "../there/b.md") == [b"two cat\n", OLD]
    command(model_server, "apply", lines[0].split()[0])
    assert texts("../there/b.md") == [b"three cat\n"]


@pytest.mark.parametrize("verb", ["apply", "undo", "resume"])
@pytest.mark.parametrize("id", [[], ["../runs"], [""]])
def test_a_run_that_does_not_exist(model_server, make, verb, id):
    invoke(model_server, make("a.md"), *([] if id else ["--no-record"]))
    result = command(model_server, verb, *id)
    assert (result.exit_code, "ringfence history" in result.stderr) == (2, True)


def test_an_empty_history_makes_no_folder(model_server, home):
    assert "No runs are kept" in command(model_server, "history").stdout
    assert not home.exists()
