"""Takes each file of a run from the disk, through its loop, to the record and back to the disk."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile

from ringfence import RequestContext, fan_out
from ringfence.cli.edit.limits import DISK_THREADS, SpentError
from ringfence.cli.edit.loop import Editor
from ringfence.cli.files import disk
from ringfence.cli.files.text import NotTextError, Text, decode, unified
from ringfence.cli.record.database import Record
from ringfence.cli.record.values import Edit, Job, Order
from ringfence.errors import ConflictError


class Batch:
    """Carries out one order on many files. A file is in memory only while its job runs."""

    def __init__(self, order: Order, editor: Editor, record: Record | None) -> None:
        self._order, self._editor, self._record = order, editor, record
        self._threads = ThreadPoolExecutor(DISK_THREADS)

    async def run(self, jobs: Sequence[Job], at_once: int, on_end: Callable[[Job], None]) -> None:
        """Fill in each job's outcome."""
        waiting = takewhile(lambda _: not self._editor.stopped, jobs)
        with self._threads:
            async with fan_out(self._attempt, waiting, concurrency=at_once) as batch:
                async for done in batch:
                    if done.error:
                        raise done.error
                    on_end(done.item)

    async def _attempt(self, _: RequestContext, job: Job) -> None:
        on_disk = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        started, job.doing = time.monotonic(), "reading"
        try:
            if loaded := await on_disk(self._load, job):
                edited = await self._editor.edit(job, loaded[1])
                if edited is not None:
                    job.doing = "writing" if self._order.write else "comparing"
                    await on_disk(self._finish, job, *loaded, edited)
        except SpentError as error:
            job.fail(str(error))
            job.problem = "budget"
            job.advice = "To go on, resume the run: --max-cost counts from zero again."
        except Exception as error:  # Whatever it is, the other files go on.
            job.fail(disk.explained(error))
            if isinstance(error, NotTextError) and not job.target.named:
                job.status = "skipped"
        job.doing, job.seconds = None, job.seconds + time.monotonic() - started
        await on_disk(self._keep, job)

    def _load(self, job: Job) -> tuple[bytes, Text] | None:
        """The file's bytes and text, if it needs the model."""
        if self._finish_kept(job):
            return None
        job.restart()
        if job.target.error:
            job.fail(job.target.error)
            return None
        job.path = os.path.realpath(job.target.name)
        data = disk.read(job.path)
        text = decode(data, self._order.encoding)
        job.encoding = text.encoding
        if text.guessed:
            job.notes.append(f"Read as {text.encoding}. If that is wrong, pass --encoding.")
        if self._order.write:
            disk.check_writable(job.path)  # Now, before the model is paid.
        return data, text

    def _finish_kept(self, job: Job) -> bool:
        """An earlier attempt may have got as far as an edit, which is not paid for twice."""
        edit = self._record.edit(job) if self._record and job.diff else None
        if edit and disk.holds(job.path, edit.old):
            self._save(job, edit)
        elif job.status != "writing":
            return False
        elif edit and disk.holds(job.path, edit.new):
            job.status = "written"
        else:
            raise ConflictError("The run stopped while writing it, and it has changed since.")
        return True

    def _finish(self, job: Job, data: bytes, text: Text, edited: str) -> None:
        job.diff = unified(job.target.name, text.plain, edited)
        if job.diff:
            self._save(job, Edit(data, text.encode(edited)))
        else:
            job.status = "unchanged"

    def _save(self, job: Job, edit: Edit) -> None:
        job.status, job.error = "writing" if self._order.write else "changed", None
        self._keep(job, edit)  # First, so that a file that was written can always be undone.
        if self._order.write:
            disk.replace(job.path, *edit)
            job.status = "written"

    def _keep(self, job: Job, edit: Edit | None = None) -> None:
        if self._record:
            self._record.save(job, edit)
