"""Writes a run's kept edits, or takes them back, with no model."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import click
from rich.console import Console
from rich.text import Text

from ringfence.cli.edit import report
from ringfence.cli.edit.signals import on_interrupt
from ringfence.cli.files import disk
from ringfence.cli.output.console import one_line, open_console, prose, show
from ringfence.cli.record.database import Record
from ringfence.cli.record.values import Edit, Job, Status
from ringfence.errors import ConflictError, UsageError

_CHANGED = "It has changed since the run, so it was not overwritten."


def _move(record: Record, job: Job, edit: Edit, to: Status) -> None:
    """Put the edit's new bytes in the file, with a mark in the record for the time between."""
    before, job.status = job.status, "writing"
    record.save(job)
    try:
        disk.replace(job.path, *edit)
    except Exception as error:
        job.status = before
        raise ConflictError(_CHANGED) if isinstance(error, ConflictError) else error from None
    else:
        job.status, job.error = to, None
    finally:
        record.save(job)


class Replay:
    """One `apply` or `undo`."""

    def __init__(self, record: Record, *, undo: bool, review: bool = False) -> None:
        self._record, self._undo, self._asking = record, undo, review
        self._console: Console = open_console()
        self._stopped = threading.Event()
        self._jobs, self._tally, self._quit = record.jobs(), Counter[str](), False
        self._lines: list[Text] = []

    def run(self) -> None:
        """Go through the files. The report comes after, so that a closed pipe stops no work."""
        record, tally = self._record, self._tally
        due = [job for job in self._jobs if self._is_due(job)]
        for folder in {os.path.dirname(job.path) for job in due}:
            disk.clear_spares(folder)
        self._lines += [Text(f"Run {record.id}: {report.gist(record.order.prompt)}", "dim")]
        with on_interrupt(self._stopped.set):
            for job in due:
                if self._stopped.is_set() or self._quit:
                    tally["declined" if self._quit else "cancelled"] += 1
                    continue
                status, message = self._one(job)
                tally[status] += 1
                self._lines.append(report.heading(job.target.name, status))
                self._lines += prose(self._console, message, "", "  ") if message else []

    def report(self) -> bool:
        """Print the outcome. Returns whether no file failed or was cut short."""
        show(self._console, [*self._lines, *self._ending(self._jobs, self._tally)])
        return not (self._tally["failed"] or self._tally["cancelled"])

    def _is_due(self, job: Job) -> bool:
        if self._undo:
            return job.status in ("written", "writing")
        return job.status in ("changed", "undone", "writing") or (
            job.status == "failed" and bool(job.diff)
        )

    def _one(self, job: Job) -> tuple[str, str]:
        done: Status = "undone" if self._undo else "written"
        try:
            if (edit := self._record.edit(job)) is None:
                raise UsageError("Its edit is not in the run's record, so it was left alone.")
            edit = Edit(edit.new, edit.old) if self._undo else edit
            if disk.holds(job.path, edit.new):
                # An edit that someone else made is not this run's to take back later.
                if self._undo or job.status == "writing":
                    self._record.save(replace(job, status=done))
                return "unchanged", "It has that text already."
            if not disk.holds(job.path, edit.old):
                raise ConflictError(_CHANGED)
            if self._asking and (refusal := self._ask(job)):
                return refusal, ""
            _move(self._record, job, edit, done)
        except Exception as error:  # Whatever it is, the other files go on.
            return "failed", disk.explained(error)
        return done, ""

    def _ask(self, job: Job) -> str | None:
        """The file's status if it is not to be written."""
        name, console = one_line(job.target.name), self._console
        lines, self._lines = self._lines, []
        try:
            with on_interrupt(_abort):
                show(console, [*lines, Text(), Text(name, "bold"), *report.details(console, job)])
                answer = self._answer(f"Write {name}? [y]es, [n]o, [a]ll that are left, [q]uit: ")
        except (click.Abort, OSError):
            self._stopped.set()
            return "cancelled"
        self._asking, self._quit = answer != "a", answer == "q"
        return None if answer in "ya" else "declined"

    def _answer(self, question: str) -> str:
        while True:
            self._console.file.write(question)
            self._console.file.flush()
            if not (line := sys.stdin.readline() if sys.stdin else "") or not sys.stdin.isatty():
                self._console.file.write("\n")  # No terminal has echoed a line end.
            if not line:
                raise click.Abort
            if (word := line.strip().lower()) in ("y", "yes", "n", "no", "a", "all", "q", "quit"):
                return word[0]

    def _ending(self, jobs: list[Job], tally: Counter[str]) -> Iterator[Text]:
        run, console = self._record.id, self._console
        nothing = "It has no written edits to undo." if self._undo else "It has no edits to write."
        yield from prose(console, report.tallied(tally) if tally.total() else nothing, "bold")
        if tally["written"]:
            yield from prose(console, f"To take the edits back: ringfence undo {run}")
        if tally["undone"]:
            yield from prose(console, f"To write the edits again: ringfence apply {run}")
        if not self._undo and any(job.status in ("failed", "cancelled") for job in jobs):
            yield from prose(console, f"To finish the run's other files: ringfence resume {run}")


def _abort() -> None:
    raise click.Abort
