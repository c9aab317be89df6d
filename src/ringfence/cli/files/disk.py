"""Reads a file, and replaces it whole or not at all."""

import errno
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from hashlib import sha256

from ringfence.cli.files.text import NotTextError, decode
from ringfence.errors import ConflictError, LimitError, RingfenceError, UsageError

MAX_BYTES = 16 << 20
_WHOLE = "-whole"
_SPARE = re.compile(rf"\.ringfence-([0-9a-f]{{16}})({_WHOLE})?\.tmp")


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


def holds(path: str, data: bytes) -> bool:
    """Whether this real path still is a file with these bytes."""
    with suppress(FileNotFoundError, NotADirectoryError, UsageError, LimitError):
        return not os.path.islink(path) and read(path) == data
    return False


def check_writable(path: str) -> None:
    """Refuse a read-only file, which a rename, or root, could replace all the same."""
    if not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        raise UsageError("It is read-only. Make it writable.")
    if not os.access(os.path.dirname(path), os.W_OK):
        raise UsageError("Its folder is read-only. Make that writable.")


def replace(path: str, old: bytes, new: bytes) -> None:
    """Put `new` in the file at this real path, if it still holds `old`."""
    _check_unchanged(path, old)
    check_writable(path)
    with _claimed(path):
        before, spare = os.stat(path), _spare_for(path)
        _remove(spare)
        try:
            with open(spare, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(new)
                file.flush()
                os.fsync(file.fileno())
            renames = before.st_nlink == 1 and _give(spare, before)
            if renames:
                shutil.copystat(path, spare)  # The mode, and extended attributes such as ACLs.
                os.utime(spare)
            _check_unchanged(path, old)  # Again, since the disk may have taken a while.
            os.replace(spare, path if renames else _spare_for(path, _WHOLE))
        except BaseException:
            _remove(spare)
            raise
        if not renames:
            # A rename would cut the file off from its other names, or take it from its owner.
            _overwrite(path, old, new, _spare_for(path, _WHOLE))


def clear_spares(folder: str) -> None:
    """Remove the temporary files that a killed command left in this real folder."""
    with suppress(OSError):
        paths = [os.path.join(folder, name) for name in os.listdir(folder)]
        spares = [found for path in paths if (found := _SPARE.fullmatch(os.path.basename(path)))]
        owners = {_digest(path): path for path in paths} if spares else {}
        for found in spares:
            path, spare = owners.get(found[1]), os.path.join(folder, found[0])
            with suppress(OSError, RingfenceError), _claimed(path) if path else nullcontext():
                # A whole copy stays while it may be all that is left of a half-written file.
                if not found[2] or (path and holds(path, read(spare))):
                    os.unlink(spare)


def explained(error: Exception) -> str:
    """Why one file failed, in a sentence or two."""
    if isinstance(error, RingfenceError):
        return str(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "There is no such file. Check its name."
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return "Too many files are open. Raise the limit with `ulimit -n`."
    if isinstance(error, OSError):
        return f"{error.strerror or error}. Check the file's permissions, and its disk."
    return f"Unexpected {type(error).__name__}: {error}. Please report this."


def _digest(path: str) -> str:
    return sha256(os.fsencode(os.path.basename(path))).hexdigest()[:16]


def _spare_for(path: str, kind: str = "") -> str:
    """The name follows from the file's, so that a later command can tell whose it is."""
    return os.path.join(os.path.dirname(path), f".ringfence-{_digest(path)}{kind}.tmp")


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


@contextmanager
def _claimed(path: str) -> Iterator[None]:
    """Keep other ringfence commands from writing the file. The lock ends with the process."""
    if sys.platform == "win32":  # pragma: no cover - It cannot replace a file that is open.
        yield
        return
    import fcntl

    handle = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(handle), os.stat(path))
        except OSError as error:  # Some network drives have no locks.
            ours = not isinstance(error, BlockingIOError)
        if not ours:
            raise UsageError("Another command is writing it, so it was left alone. Try again.")
        yield
    finally:
        os.close(handle)


def _check_unchanged(path: str, old: bytes) -> None:
    if not holds(path, old):
        raise ConflictError("It changed on disk during the run, so it was not overwritten.")


def _give(path: str, like: os.stat_result) -> bool:
    """Give a file another's owner and group, if we may."""
    now = os.stat(path)
    try:
        if (now.st_uid, now.st_gid) != (like.st_uid, like.st_gid):
            os.chown(path, like.st_uid, like.st_gid)
    except OSError:
        return False
    return True


def _overwrite(path: str, old: bytes, new: bytes, whole: str) -> None:
    """Write in place. Should the power fail, the file at `whole` has the new text."""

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
            raise UsageError(f"It was left half written. Restore it from {whole}.") from error
        os.unlink(whole)
        raise
    os.unlink(whole)
