"""The folder that holds the records: finding a run, adding one, and dropping old ones."""

import os
import re
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import platformdirs

from ringfence.cli.record import database
from ringfence.cli.record.values import Job, Order
from ringfence.errors import RingfenceError, StoreError, UsageError

MAX_RUNS = 100
MAX_DAYS = 30
MAX_BYTES = 1 << 30
# The name says when and where a run started, so that even one that cannot be read is not passed
# over for an older one.
_NAME = re.compile(r"(\d{1,19})-([0-9a-f]{16})-([0-9a-f]{8})")


class Run(NamedTuple):
    """A kept run. `started` is in nanoseconds, and `place` stands for the folder it ran in."""

    started: int
    place: str
    id: str
    path: Path


def root() -> Path:
    """The folder of all records."""
    home = os.environ.get("RINGFENCE_HOME") or platformdirs.user_state_dir("ringfence", False)
    return Path(os.path.realpath(os.path.expanduser(home)), "runs")


def runs() -> list[Run]:
    """The kept runs, newest first. Those past a limit are deleted, unless they are in use."""
    kept, size = list[Run](), 0
    for run in _listed():
        with suppress(OSError, RingfenceError):
            sizes = {file.name: file.stat() for file in run.path.iterdir()}
            size += sum(each.st_size for each in sizes.values())
            age = time.time() - (sizes.get(database.FILE) or run.path.stat()).st_mtime
            if age > MAX_DAYS * 86400 or len(kept) >= MAX_RUNS or (kept and size > MAX_BYTES):
                with database.locked(run.path, run.id, wait=False):
                    (run.path / database.FILE).unlink(missing_ok=True)
                shutil.rmtree(run.path, ignore_errors=True)
                continue
        kept.append(run)
    return kept


@contextmanager
def begin(order: Order, jobs: Sequence[Job]) -> Iterator[database.Record]:
    """A new run's record."""
    run, top = secrets.token_hex(4), root()
    path = top / f"{time.time_ns()}-{_place(order.folder)}-{run}"
    with ExitStack() as stack:
        try:
            top.parent.mkdir(0o700, parents=True, exist_ok=True)
            top.mkdir(0o700, exist_ok=True)
            path.mkdir(0o700)
            stack.enter_context(database.locked(path, run))
            database.create(path, order, jobs)
        except (OSError, sqlite3.Error) as error:
            shutil.rmtree(path, ignore_errors=True)
            cause = getattr(error, "strerror", None) or error
            raise StoreError(f"Cannot write in {top.parent}: {cause}.") from None
        runs()
        yield stack.enter_context(database.opened(path, run))


@contextmanager
def take(id: str | None) -> Iterator[database.Record]:
    """The record of the run with this id, or else of the last one started in the current folder."""
    here = _place(current_folder()) if id is None else None
    found = next((run for run in runs() if run.id == id or run.place == here), None)
    if found is None:
        missing = "No run of this folder is kept" if id is None else f"There is no run {id!r:.40}"
        raise UsageError(f"{missing}. `ringfence history` lists the runs and their ids.")
    with database.locked(found.path, found.id), database.opened(found.path, found.id) as record:
        yield record


def current_folder() -> str:
    """Where the command was started."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("The current folder has been deleted. Change to another.") from None


def _place(folder: str) -> str:
    return sha256(os.fsencode(os.path.normcase(folder))).hexdigest()[:16]


def _listed() -> list[Run]:
    try:
        names = os.listdir(top := root())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StoreError(f"Cannot read {top}: {error.strerror}. Check its permissions.") from None
    found = filter(None, map(_NAME.fullmatch, names))
    return sorted((Run(int(m[1]), m[2], m[3], top / m[0]) for m in found), reverse=True)
