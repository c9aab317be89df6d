"""One run's record: an SQLite file, and a lock that admits one command at a time."""

import json
import logging
import os
import sqlite3
import threading
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ringfence import Usage
from ringfence.cli.files.targets import Target
from ringfence.cli.record.values import Edit, Job, Order, usage_json
from ringfence.errors import ConflictError, StoreError

FORMAT = 1
FILE = "record.sqlite"
MAX_EDIT_BYTES = 256 << 20
WAIT = 3.0
_SCHEMA = """
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE run (arguments TEXT NOT NULL);
CREATE TABLE files (number INTEGER PRIMARY KEY, status TEXT NOT NULL, outcome TEXT NOT NULL);
CREATE TABLE edits (number INTEGER PRIMARY KEY, diff BLOB, old BLOB, new BLOB);
"""
_OUTCOME = ("path", "error", "problem", "notes", "encoding", "answer", "stop_reason", "seconds")
_log = logging.getLogger("ringfence.cli")


class Record:
    """An open record, which any thread may use. A failed write gives one warning, and no error."""

    def __init__(self, id: str, db: sqlite3.Connection) -> None:
        self.id, self.order, self._db = id, _order(db), db
        self._lock, self._warned = threading.Lock(), False
        sizes = "SELECT total(length(diff) + length(old) + length(new)) FROM edits"
        self._size: float = db.execute(sizes).fetchone()[0]

    def jobs(self) -> list[Job]:
        """Every file as it was last saved, in the run's order. It is read before work starts."""
        query = "SELECT number, status, outcome, diff FROM files LEFT JOIN edits USING (number)"
        with _reading(self.id):
            return [_job(*row) for row in self._db.execute(f"{query} ORDER BY number")]

    def edit(self, job: Job) -> Edit | None:
        """The file's edit, if one was kept. zlib's checksum refuses a damaged one."""
        with self._lock, _reading(self.id):
            found = self._db.execute("SELECT old, new FROM edits WHERE number = ?", (job.number,))
            return next((Edit(*map(zlib.decompress, row)) for row in found.fetchall()), None)

    def save(self, job: Job, edit: Edit | None = None) -> None:
        """Store the job's outcome, with its edit if that is new. With no diff, it has no edit."""
        parts = [job.diff.encode("utf-8", "surrogatepass"), *edit] if edit else []
        packed = [zlib.compress(part, 1) for part in parts]
        size = sum(map(len, packed))
        with self._lock:
            if self._size + size > MAX_EDIT_BYTES and packed:
                packed, size = [], 0
                self._warn(f"its edits are over the limit of {MAX_EDIT_BYTES >> 20} MiB")
            try:
                with self._db:
                    self._db.execute("REPLACE INTO files VALUES (?, ?, ?)", _row(job))
                    if edit or not job.diff:
                        self._db.execute("DELETE FROM edits WHERE number = ?", (job.number,))
                    if packed:
                        insert = "INSERT INTO edits VALUES (?, ?, ?, ?)"
                        self._db.execute(insert, (job.number, *packed))
                self._size += size
            except sqlite3.Error as error:
                self._warn(str(error))

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            _log.warning(
                f"The record of this run is incomplete: {cause}. "
                "`ringfence apply`, `undo` and `resume` will not know of all its files."
            )


def create(folder: Path, order: Order, jobs: Sequence[Job]) -> None:
    """Write a new record in this folder, which the caller has locked."""
    (folder / FILE).touch(0o600)
    with closing(_connect(folder / FILE)) as db:
        db.executescript(_SCHEMA)
        db.execute("INSERT INTO run VALUES (?)", (json.dumps(asdict(order)),))
        db.executemany("INSERT INTO files VALUES (?, ?, ?)", map(_row, jobs))
        db.execute(f"PRAGMA user_version = {FORMAT}")
        db.commit()


@contextmanager
def opened(folder: Path, id: str) -> Iterator[Record]:
    """The record in this folder, which the caller has locked."""
    with ExitStack() as stack:
        with _reading(id):
            record = Record(id, stack.enter_context(closing(_connect(folder / FILE))))
        yield record


def summary(folder: Path, id: str) -> tuple[Order, Counter[str]]:
    """A run's arguments, and how many files have each status. It needs no lock."""
    with _reading(id), closing(_connect(folder / FILE)) as db:
        order = _order(db)
        return order, Counter(dict(db.execute("SELECT status, count(*) FROM files GROUP BY 1")))


@contextmanager
def locked(folder: Path, id: str, *, wait: bool = True) -> Iterator[None]:
    """SQLite's own file lock, which works on every system and ends with the process."""
    with ExitStack() as stack:
        try:
            if not os.path.exists(folder / "lock"):
                (folder / "lock").touch(0o600)
            db = stack.enter_context(closing(_connect(folder / "lock", WAIT * wait)))
            db.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                busy = f"Another command is at work on run {id}. Wait for it, or stop it."
                raise ConflictError(busy) from None
            raise StoreError(f"Cannot lock {folder}: {error}. Check its permissions.") from None
        yield


def _connect(path: Path, timeout: float = WAIT) -> sqlite3.Connection:
    url = f"{path.as_uri()}?mode=rw"
    return sqlite3.connect(url, timeout=timeout, check_same_thread=False, uri=True)


@contextmanager
def _reading(id: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, zlib.error, ValueError, TypeError, KeyError) as error:
        raise StoreError(f"The record of run {id} cannot be read: {error}. Run again.") from None


def _order(db: sqlite3.Connection) -> Order:
    if db.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
        raise StoreError("A newer ringfence made this run's record. Upgrade, to use it.")
    order: Order = _built(Order, json.loads(db.execute("SELECT * FROM run").fetchone()[0]))
    return order


def _built(kind: Any, saved: dict[str, Any], **more: Any) -> Any:
    """A later release may add keys within one format."""
    known = {each.name: saved[each.name] for each in fields(kind) if each.name in saved}
    return kind(**known | more)


def _row(job: Job) -> tuple[int, str, str]:
    outcome = {name: getattr(job, name) for name in _OUTCOME}
    outcome |= {"target": asdict(job.target), "usage": usage_json(job.usage)}
    return job.number, job.status, json.dumps(outcome)


def _job(number: int, status: str, outcome: str, diff: bytes | None) -> Job:
    saved = json.loads(outcome)
    usage = _built(Usage, saved["usage"], cost=saved["usage"]["cost"])
    saved |= {"target": _built(Target, saved["target"]), "usage": usage}
    text = zlib.decompress(diff).decode("utf-8", "surrogatepass") if diff else ""
    job: Job = _built(Job, saved | {"number": number, "status": status, "diff": text})
    return job
