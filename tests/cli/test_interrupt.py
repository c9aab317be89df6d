"""The command as a process: signals, and a real terminal."""

import json
import os
import pty
import re
import signal
import termios
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from ringfence.cli.edit import loop
from ringfence.cli.files import disk
from tests.cli.harness import editing, has_acted, invoke, shown, start
from tests.models.server import Raw


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_finished_work_and_drops_the_rest(model_server, make, number):
    make("1-quick", "2-slow", "3-never")
    stuck = threading.Event()

    def step(request):
        if shown(request)[0] == "2-slow" and has_acted(request):
            stuck.set()
            return Raw(end="hang")
        return editing()(request)

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job starts out ignoring it.

    model_server.play(step)
    args = (".", "--write", "--jobs", "1", "--json")
    with start(model_server, *args, text=True, preexec_fn=interruptible) as process:
        assert stuck.wait(60)
        process.send_signal(number)
        out, err = process.communicate()
    statuses = [entry["status"] for entry in json.loads(out)["files"]]
    assert (process.returncode, statuses) == (1, ["written", "cancelled", "cancelled"])
    assert err == "[1/3] 1-quick: written\n[2/3] 2-slow: cancelled\n"
    texts = [Path(name).read_text() for name in sorted(os.listdir())]
    assert texts == ["the cat\n", "teh cat\n", "teh cat\n"]


@pytest.mark.parametrize(
    ("during", "summary", "text"),
    [("replace", "1 written, 1 cancelled", "the cat\n"), ("read", "2 cancelled", "teh cat\n")],
)
def test_a_signal_during_file_work(model_server, make, monkeypatch, during, summary, text):
    path = make("a.md", "b.md")
    work, stop, stopped = getattr(disk, during), loop.Editor.stop, threading.Event()
    before = signal.getsignal(signal.SIGTERM)

    def interrupted(*args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        assert stopped.wait(30)
        return work(*args)

    monkeypatch.setattr(disk, during, interrupted)
    monkeypatch.setattr(loop.Editor, "stop", lambda self: (stop(self), stopped.set()))
    result = invoke(model_server, ".", "--write", "--jobs", "1")
    assert (f"2 files: {summary}\n" in result.stdout, path.read_text()) == (True, text)
    assert bool(model_server.requests) == (during == "replace")
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_narrow_ascii_terminal_shows_live_progress(model_server, make):
    make(*(f"a folder with a long name/café {n}.md" for n in range(9)))
    seen = threading.Event()
    model_server.play(lambda request: seen.wait(60) and editing()(request))
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (8, 40))
    env = {"TERM": "xterm", "PYTHONIOENCODING": "ascii"}
    output = b""
    with start(model_server, ".", env=env, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(screen, 4096):
                output += chunk
                if b"and 4 more" in output and b"turn 1" in output:
                    seen.set()
    os.close(screen)
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", output.decode("ascii"))
    assert process.returncode == 0
    assert "0/9 done, 9 running" in text
    assert "9 files: 9 changed" in text
    assert "[1/9]" not in text
    assert max(len(line) for line in text.splitlines() if "caf" not in line) <= 40
    assert b"\x1b[?25h" in output.rpartition(b"\x1b[?25l")[2]  # The cursor is back.
