"""Reads a file, and replaces it whole or not at all."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress

from ringfence.cli.files.text import NotTextError, decode
from ringfence.errors import ConflictError, LimitError, UsageError

MAX_BYTES = 16 << 20


def read(path: str) -> bytes:
    """The bytes of a regular file within the size limit."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
        raise NotTextError("It is not a regular file. Save its text in one.")
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        over = f"over the limit of {MAX_BYTES >> 20} MiB"
        try:
            decode(data[: 1 << 16])
        except NotTextError:  # So that a film in a folder is skipped, as a picture is.
            raise NotTextError(f"It is a binary file, and {over}. Name a text file.") from None
        raise LimitError(f"It is {over}. Split it.")
    return data


def check_writable(path: str) -> None:
    """Refuse a read-only file, which a rename, or root, could replace all the same."""
    if not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UsageError("It is read-only. Make it writable, or leave out --write.")
    if not os.access(os.path.dirname(path), os.W_OK):
        raise UsageError("Its folder is read-only. Make that writable, or leave out --write.")


def replace(path: str, old: bytes, new: bytes) -> None:
    """Put `new` in the file at this real path, if it still holds `old`."""
    _check_unchanged(path, old)
    check_writable(path)
    before = os.stat(path)
    handle, spare = tempfile.mkstemp(".tmp", ".ringfence-", os.path.dirname(path))
    try:
        with open(handle, "wb") as file:
            file.write(new)
            file.flush()
            os.fsync(handle)
        renames = before.st_nlink == 1 and _give(spare, before)
        if renames:
            shutil.copystat(path, spare)  # The mode, and extended attributes such as ACLs.
            os.utime(spare)
        _check_unchanged(path, old)  # Again, since the disk may have taken a while.
        if renames:
            os.replace(spare, path)
        else:
            # A rename would cut the file off from its other names, or take it from its owner.
            # Should the power fail here, the spare file has the whole text.
            _overwrite(path, old, new, spare)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(spare)


def _check_unchanged(path: str, old: bytes) -> None:
    with suppress(FileNotFoundError, UsageError, LimitError):
        if not os.path.islink(path) and read(path) == old:
            return
    raise ConflictError("It changed on disk during the run, so it was not overwritten. Run again.")


def _give(path: str, like: os.stat_result) -> bool:
    """Give a file another's owner and group, if we may."""
    now = os.stat(path)
    try:
        if (now.st_uid, now.st_gid) != (like.st_uid, like.st_gid):
            os.chown(path, like.st_uid, like.st_gid)
    except OSError:
        return False
    return True


def _overwrite(path: str, old: bytes, new: bytes, spare: str) -> None:
    def put(data: bytes) -> None:
        with open(path, "r+b") as file:
            file.write(data)
            file.truncate()
            os.fsync(file.fileno())

    try:
        put(new)
    except OSError:
        try:
            put(old)  # On most full disks this works, as it needs no new space.
        except OSError as error:
            os.replace(spare, kept := f"{spare}.kept")
            raise UsageError(f"It was left half written. Restore it from {kept}.") from error
        raise
