import errno
import os
from pathlib import Path

import pytest

from ringfence.cli.files import disk
from ringfence.errors import ConflictError, LimitError, UsageError


@pytest.fixture
def note(tmp_path):
    path = tmp_path / "note.md"
    path.write_bytes(b"old text")
    return path


def save(path):
    disk.replace(str(path), b"old text", b"new")


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_reader_sees_the_old_file_or_the_new(note):
    note.chmod(0o751)
    os.utime(note, (1, 1))
    with note.open("rb") as reader:
        save(note)
        assert reader.read() == b"old text"
    assert (note.read_bytes(), note.stat().st_mode & 0o7777) == (b"new", 0o751)
    assert note.stat().st_mtime > 1
    assert os.listdir(note.parent) == ["note.md"]


def test_the_owner_is_kept(note):
    groups = [54321] if os.geteuid() == 0 else sorted(set(os.getgroups()) - {note.stat().st_gid})
    if not groups:
        pytest.skip("This user cannot give a file away.")
    owner = (os.geteuid() or 12345, groups[0])
    os.chown(note, *owner)
    save(note)
    assert (note.stat().st_uid, note.stat().st_gid, note.read_bytes()) == (*owner, b"new")


@pytest.mark.skipif(os.geteuid() != 0, reason="Only root can make another user's file.")
def test_a_file_that_we_cannot_give_back_is_written_in_place(note, monkeypatch):
    os.chown(note, 12345, 54321)
    monkeypatch.setattr(os, "chown", failing(errno.EPERM))
    save(note)
    assert (note.stat().st_uid, note.read_bytes()) == (12345, b"new")


def test_hard_links_stay_one_file(note):
    os.link(note, other := note.with_name("other.md"))
    save(note)
    assert (other.read_bytes(), other.samefile(note)) == (b"new", True)
    assert len(os.listdir(note.parent)) == 2


@pytest.mark.parametrize(("linked", "fails_at"), [(False, {1}), (True, {2}), (True, {2, 3})])
def test_a_full_disk_loses_nothing(note, monkeypatch, linked, fails_at):
    if linked:
        os.link(note, note.with_name("other.md"))
    calls = iter(range(1, 9))
    monkeypatch.setattr(os, "fsync", lambda _: next(calls) in fails_at and failing(errno.ENOSPC)())
    with pytest.raises((OSError, UsageError)) as caught:
        save(note)
    spares = list(note.parent.glob(".*"))
    if 3 in fails_at:
        assert [spare.read_bytes() for spare in spares] == [b"new"]
        assert str(spares[0]) in str(caught.value)
    else:
        assert (note.read_bytes(), spares) == (b"old text", [])


def test_a_change_while_the_copy_is_written_is_not_overwritten(note, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: note.write_bytes(b"odd text"))
    with pytest.raises(ConflictError):
        save(note)
    assert (note.read_bytes(), os.listdir(note.parent)) == (b"odd text", ["note.md"])


@pytest.mark.parametrize("becomes", ["nothing", "link", "folder"])
def test_a_file_that_was_moved_away_is_not_brought_back(note, becomes):
    moved = note.rename(note.with_name("moved.md"))
    {"nothing": str, "link": lambda path: path.symlink_to(moved), "folder": Path.mkdir}[becomes](
        note
    )
    with pytest.raises(ConflictError):
        save(note)
    assert moved.read_bytes() == b"old text"


def test_a_file_made_read_only_meanwhile_is_left(note):
    note.chmod(0o444)
    with pytest.raises(UsageError, match="It is read-only"):
        save(note)


def test_a_read_only_folder_is_named(note, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.isdir(path))
    with pytest.raises(UsageError, match="folder is read-only"):
        save(note)


def test_the_size_limit(note):
    note.write_bytes(b"text\n" * 20_000)
    os.truncate(note, disk.MAX_BYTES)
    assert len(disk.read(note)) == 16 << 20
    os.truncate(note, disk.MAX_BYTES + 1)
    with pytest.raises(LimitError, match="16 MiB"):
        disk.read(note)


def test_two_commands_never_write_one_file_at_once(note, monkeypatch):
    def meanwhile(_):
        monkeypatch.undo()
        disk.clear_spares(str(note.parent))
        with pytest.raises(UsageError, match="Another command"):
            disk.replace(str(note), b"old text", b"theirs")

    monkeypatch.setattr(os, "fsync", meanwhile)
    save(note)
    assert (note.read_bytes(), os.listdir(note.parent)) == (b"new", ["note.md"])


def test_a_lock_on_a_file_that_was_just_replaced_is_no_lock(note, monkeypatch):
    def meanwhile(*_):
        note.with_name("theirs").write_bytes(b"old text")
        note.with_name("theirs").replace(note)

    monkeypatch.setattr("fcntl.flock", meanwhile)
    with pytest.raises(UsageError, match="Another command"):
        save(note)


def test_a_drive_without_locks_is_still_written(note, monkeypatch):
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOLCK))
    save(note)
    assert note.read_bytes() == b"new"


@pytest.mark.parametrize(("text", "stays"), [(b"new", False), (b"ne text", True)])
def test_the_whole_copy_of_a_half_written_file_is_not_cleared(note, text, stays):
    (whole := Path(disk._spare_for(str(note), disk._WHOLE))).write_bytes(b"new")
    (orphan := Path(disk._spare_for(str(note.with_name("deleted.md"))))).touch()
    note.write_bytes(text)
    disk.clear_spares(str(note.parent))
    assert (whole.exists(), orphan.exists()) == (stays, False)


def test_running_out_of_descriptors_is_not_blamed_on_the_disk():
    assert "ulimit -n" in disk.explained(OSError(errno.EMFILE, "Too many open files"))
