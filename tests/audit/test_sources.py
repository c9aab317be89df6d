"""Which files are read, and in which encodings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ringfence.audit.project import audit
from ringfence.audit.sources import MAX_BYTES, python_files
from tests.audit.support import summary, write

FAULT = "\ncafé = []\nok = []  # ringfence: ignore\ndef f(x):\n    café.append(x), ok.append(x)\n"


def found(root, *paths):
    files = python_files([root / path for path in paths or ["."]], pytest.fail)
    return sorted(file.relative_to(root).as_posix() for file in files)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("first_line", "encoding"),
    [("", "utf-8"), ("", "utf-8-sig"), ("# coding: cp1252", "cp1252"), ("#\f\u2028", "utf-8")],
)
def test_source_is_decoded_as_python_would(tmp_path, first_line, encoding, newline):
    write(tmp_path, {"app.py": (first_line + FAULT).replace("\n", newline).encode(encoding)})
    assert [(each.name, each.line) for each in audit([tmp_path]).findings] == [("app.café", 2)]


@pytest.mark.parametrize(
    ("source", "line", "reason"),
    [
        (b"\n\ndef f(:\n", 3, "invalid syntax"),
        (FAULT.encode("utf-16"), 1, "UTF-16"),
        (FAULT.encode("cp1252"), 1, "save it as UTF-8"),
        (b"# coding: nonesuch\n", 1, "unknown encoding"),
        (b"# coding: hex\n", 1, "save it as UTF-8"),
        (b"x = 1\0", 1, "null bytes"),
        (b"x = a" + b" + a" * 900, 1, "nested too deeply"),
        (b"x = " + b"-" * 100_000 + b"a", 1, "nested too deeply"),
        (b"#" * (MAX_BYTES + 1), 1, "over 10 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_reported_and_the_rest_go_on(tmp_path, source, line, reason):
    result = audit([write(tmp_path, {"bad.py": source, "good.py": FAULT})])
    [unread] = result.unread
    assert (unread.file.name, unread.line) == ("bad.py", line)
    assert reason in unread.reason
    assert [each.name for each in result.findings] == ["good.café"]


def test_what_is_not_a_file_is_reported_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "pipe.py")
    (tmp_path / "link.py").symlink_to("nowhere")
    assert [each.file.name for each in audit([tmp_path]).unread] == ["link.py", "pipe.py"]


def test_a_folder_that_cannot_be_listed_is_reported(tmp_path, monkeypatch):
    def refuse(self):  # Permissions would not stop root.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "iterdir", refuse)
    assert audit([tmp_path]).unread == [(tmp_path, 1, "Permission denied")]


def test_source_is_not_run_and_its_warnings_are_not_shown(tmp_path, recwarn):
    write(tmp_path, {"app.py": f"open({str(tmp_path / 'ran')!r}, 'w'); '\\d'"})
    assert summary(tmp_path) == []
    assert not (tmp_path / "ran").exists()
    assert not recwarn


def test_environments_are_skipped_unless_named(tmp_path):
    names = "a.py notes.txt env/pyvenv.cfg env/b.py conda/conda-meta/x conda/c.py node_modules/d.py"
    write(tmp_path, dict.fromkeys([*names.split(), "venv/mine.py"], ""))
    assert found(tmp_path) == ["a.py", "venv/mine.py"]
    assert found(tmp_path, "env", "notes.txt") == ["env/b.py", "notes.txt"]


def test_git_ignore_rules_apply_from_the_top_of_the_repository(tmp_path):
    names = "a.py gen_a.py mine.py build/lib/b.py pkg/gen_b.py pkg/gen_keep.py pkg/a.py pkg/top.py"
    repo = write(tmp_path / "repo", dict.fromkeys([*names.split(), "top.py"], ""))
    rules = {
        "../.gitignore": "a.py",
        ".gitignore": b"\xef\xbb\xbfgen_*.py\r\n!\r\n[z-a]\r\n\xff\r\nbuild/\r\n/top.py\r\n",
        ".git/info/exclude": "mine.py",
        "pkg/.gitignore": "!gen_keep.py",
    }
    write(repo, rules)
    assert found(repo) == ["a.py", "pkg/a.py", "pkg/gen_keep.py", "pkg/top.py"]
    assert found(repo, "pkg") == ["pkg/a.py", "pkg/gen_keep.py", "pkg/top.py"]
    assert found(repo, "build/lib", "gen_a.py") == ["build/lib/b.py", "gen_a.py"]


def test_a_file_is_read_once_however_it_is_reached(tmp_path):
    write(tmp_path, {"pkg/a.py": ""})
    (tmp_path / "pkg/b.py").symlink_to("a.py")
    (tmp_path / "pkg/loop").symlink_to(tmp_path)
    assert found(tmp_path, ".", "pkg", "pkg/../pkg/a.py") == ["pkg/a.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a limit on memory.")
def test_a_file_that_needs_more_memory_says_so(tmp_path):
    write(tmp_path, {"flat.py": "x = [" + "1," * 1_000_000 + "]", "good.py": FAULT})
    program = (
        "import resource; from ringfence.cli import main\n"
        "resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20)); main()"
    )
    command = [sys.executable, "-c", program, "audit", tmp_path]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    assert "flat.py:1: not read: there is not enough memory" in output
    assert "good.café" in output
