import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from ringfence import ToolCall
from ringfence.cli import main
from ringfence.durable import DurableRuns
from ringfence.store import open_store
from tests.durable.kit import ada, refunder, said


def command(url, *arguments, owner="ada"):
    return CliRunner().invoke(main, ["runs", *arguments, "--store", url, "--owner", owner])


def waiting(url, id="r", prompt="Refund order 7", order="7"):
    agent = refunder(paid := [], ToolCall("refund", {"order": order}), said, name="support")

    def resume():
        with open_store(url) as store:
            runs = DurableRuns(store, [agent]).sync
            return runs.resume(ada(), runs.start(ada(), agent, prompt, id=id).id)

    return SimpleNamespace(call=resume().pending[0].id, resume=resume, paid=paid)


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/my runs #1?.db"


def test_a_waiting_run_is_listed_shown_and_approved(sql_url):
    run = waiting(sql_url)
    assert command(sql_url, "list").stdout.splitlines() == [
        "RUN  STATUS   AGENT    PROMPT",
        "r    waiting  support  Refund order 7",
    ]
    shown = command(sql_url, "show", "r").stdout.splitlines()
    assert shown[:2] == ["user: Refund order 7", 'call: refund {"order": "7"}']
    assert shown[-1] == f'pending {run.call}: refund {{"order": "7", "whole": true}}'
    for _ in range(2):
        assert command(sql_url, "approve", "r", run.call).stdout == "Approved. r: queued\n"
    assert (run.resume().result.output, len(run.paid)) == ("Refund order 7|paid 7", 1)
    assert "r    ended (done)" in command(sql_url, "list", "--status", "ended").stdout


def test_a_list_that_is_cut_says_so(url):
    waiting(url, "old"), waiting(url, "new")
    cut, whole = command(url, "list", "--limit", "1"), command(url, "list")
    assert ("old" in cut.stdout, "raise --limit" in cut.stderr) == (False, True)
    assert ("old" in whole.stdout, whole.stderr) == (True, "")


def test_a_denial_gives_its_reason_and_cannot_be_reversed(url):
    run = waiting(url)
    assert command(url, "deny", "r", run.call, "--reason", "Too old.").exit_code == 0
    late = command(url, "approve", "r", run.call)
    assert (late.exit_code, "too late" in late.stderr) == (1, True)
    assert (run.resume().result.output.endswith("Too old."), run.paid) == (True, [])


def test_cancel_and_the_store_from_the_environment(url):
    waiting(url)
    done = CliRunner().invoke(
        main, ["runs", "cancel", "r", "--owner", "ada"], env={"RINGFENCE_STORE": url}
    )
    assert done.stdout == "r: ended (cancelled)\n"
    none = command(url, "list", "--status", "waiting")
    assert (none.stdout, none.stderr) == ("", "This owner has no waiting runs.\n")


def test_users_text_cannot_drive_the_terminal_or_pose_as_a_line(url):
    odd = "\x1b[2J\u202e\ud800\npending x: fake"
    waiting(url, id=odd, prompt=odd + "y" * 100, order=odd.replace("\ud800", ""))
    listed, shown = command(url, "list").stdout, command(url, "show", odd).stdout
    assert (len(listed.splitlines()), listed.endswith("yyy...\n")) == (2, True)
    assert sum(line.startswith("pending") for line in shown.splitlines()) == 1
    for text in (listed, shown, command(url, "cancel", odd).stdout):
        assert text.isascii()
        assert ("\x1b" in text, "\\x1b[2J" in text) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "owner", "text"),
    [
        (("show", "r"), "bo", "There is no run 'r'"),
        (("cancel", "r"), "bo", "There is no run 'r'"),
        (("approve", "r", "1"), "ada", "`ringfence runs show` prints its calls"),
        (("list",), "", "owner"),
    ],
)
def test_an_error_is_one_line(url, arguments, owner, text):
    waiting(url)
    done = command(url, *arguments, owner=owner)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert text in done.stderr


@pytest.mark.parametrize("name", ["typo.db", "no/folder.db", "other.db", "notes.txt", "", "."])
def test_a_mistyped_path_makes_and_changes_nothing(tmp_path, name):
    (tmp_path / "notes.txt").write_text("Some notes. " * 100)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE theirs (a)")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = command(f"sqlite:///{tmp_path}/{name}", "list")
    assert (done.exit_code, "is not a ringfence database" in done.stderr) == (1, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(("url", "text"), [("memory:", "no runs here"), ("runs.db", "sqlite:///")])
def test_what_is_no_database_is_refused(url, text):
    done = command(url, "list")
    assert (done.exit_code, text in done.stderr) == (1, True)
