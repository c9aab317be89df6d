"""A record of `ringfence run` opens in every later release. Never change the file that it reads."""

import os
import shutil
import sqlite3
from contextlib import closing
from hashlib import sha256
from pathlib import Path

from tests.cli.harness import asked_about, command, editing
from tests.models.server import FakeServer

TABLE = "name;town\r\nteh café;Köln\r\n".encode("cp1252")


def test_a_run_of_format_1(tmp_path, monkeypatch):
    """It has a written file, an edit that is not applied, and a file that failed."""
    place = sha256(os.fsencode(notes := tmp_path.resolve())).hexdigest()[:16]
    (folder := notes / ".state" / "runs" / f"1798218420000000000-{place}-4bf2d2d8").mkdir(
        parents=True
    )
    record = shutil.copy(Path(__file__).with_name("cli-run-1.sqlite"), folder / "record.sqlite")
    with closing(sqlite3.connect(record)) as db, db:
        db.execute("UPDATE run SET arguments = replace(arguments, '/notes', ?)", [str(notes)])
        db.execute("UPDATE files SET outcome = replace(outcome, '/notes', ?)", [str(notes)])
    monkeypatch.chdir(notes)
    monkeypatch.setenv("RINGFENCE_HOME", ".state")
    files = {"b.md": b"the b\n", "c.md": b"teh c\n", "café.csv": TABLE}
    for name, data in files.items():
        Path(name).write_bytes(data)

    with FakeServer(editing()) as server:
        assert "1 written, 1 changed, 1 failed" in command(server, "history").stdout
        assert command(server, "resume").exit_code == command(server, "apply").exit_code == 0
        assert asked_about(server) == ["c.md"]
        assert Path("café.csv").read_bytes() == TABLE.replace(b"teh", b"the")
        assert command(server, "undo", "4bf2d2d8").exit_code == 0
    assert [Path(name).read_bytes() for name in files] == [b"teh b\n", b"teh c\n", TABLE]
