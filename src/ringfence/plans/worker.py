"""One execution of a plan: the agent's run, under a lease."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from threading import Lock
from time import time
from typing import Any

from ringfence._runtime.pool import FairPool
from ringfence._runtime.substitute import empty_context, substitute
from ringfence.agent import Agent
from ringfence.context import RequestContext
from ringfence.documents.draft import Draft
from ringfence.documents.shelf import FORMAT
from ringfence.errors import ConflictError, NotFoundError, StoreError
from ringfence.plans.records import DRAFT, MAX_TEXT_CHARS, Records, as_plan, moved
from ringfence.store import Record, Write
from ringfence.store.inner import Change, LeaseLost, journals

log = logging.getLogger("ringfence")


class Worker:
    """Carries one plan from `execute` to its next status. It calls `release` when it is done.

    The heartbeat serves every lease of the store, so what could hold it up goes to `chores`.
    """

    def __init__(
        self,
        records: Records,
        record: Record,
        request: RequestContext,
        draft: Draft,
        seconds: float,
        chores: FairPool,
        release: Callable[[Worker], None],
    ) -> None:
        self._records = records
        self._record = record  # as last seen
        self._plan = as_plan(record)
        self._request = request
        self._draft = draft
        self._chore: Callable[[Callable[[], None]], object] = partial(chores.submit, records.owner)
        self._release = release
        self._journals = journals(records.store)
        self._key = records.key(record.id)
        self._lease = self._journals.lease(self._key, seconds, lambda: self._chore(self.stop))
        self._looking = Lock()

    def claim(self) -> Record | None:
        """Take the plan, unless another caller has."""
        self._lease.on_renewed = self._show_alive
        record, write = moved(self._record, status="execute", expires=self._expiry())
        self._record = record
        with suppress(ConflictError):
            self._journals.commit_sync(self._change(write, take=True))
            return record
        return None

    def start(self, agent: Agent[Any], executor: Executor | None) -> None:
        """Run the agent here, or hand it to the executor."""
        work: Callable[[], None] = partial(self._work, agent)
        try:
            if executor is None:
                work()
            else:
                work = partial(empty_context().run, work) if substitute.get() else work
                executor.submit(work).add_done_callback(self._after)
        except BaseException as error:
            self._abandon(error)
            raise

    def stop(self) -> None:
        """Cancel the run, if there is one, and end the heartbeat. Any thread may call it."""
        self._lease.drop()
        try:
            self._request.close()
        except Exception:
            log.exception("An on_close callback of %s failed", self._plan.id)
        finally:
            self._release(self)

    def _work(self, agent: Agent[Any]) -> None:
        plan, draft = self._plan, self._draft
        try:
            # It may have been cancelled in the queue. This write also waits out a short outage.
            if not self._move(expires=self._expiry()):
                self.stop()
                return
            self._lease.on_tick = lambda: self._looking.locked() or self._chore(self._look)
            base = draft.pin(self._records.owner, plan.document)
            result = agent.run_sync(plan.goal, ctx=self._request)
        except Exception as error:
            if not self._lease.dropped:
                log.exception("The run of %s failed", plan.id)
            self._abandon(error)
            return
        summary, why = result.text[:MAX_TEXT_CHARS], result.stop_reason
        if why == "done":
            data = {"format": FORMAT, "base": base, "changes": _changes(draft)}
            self._move(Write(DRAFT, plan.id, data), status="apply", summary=summary)
        else:
            # After `cancel` this changes nothing. Otherwise a cancelled run has lost its lease.
            status = "error" if why == "cancelled" else "failed"
            reason = f"The agent stopped short ({why})."
            self._move(status=status, summary=summary, reason=reason)
        self.stop()

    def _after(self, future: Future[None]) -> None:
        try:
            future.result()
        except BaseException as error:  # Also a job that the executor dropped from its queue.
            log.exception("The executor did not finish %s", self._plan.id)
            self._abandon(error)

    def _abandon(self, error: BaseException) -> None:
        # The type alone: the message may hold a secret, and the plan's owner reads this.
        reason = f"The run ended with {type(error).__name__}. The worker's log has the details."
        try:
            self._move(status="error", reason=reason)
        except StoreError:
            log.exception("Could not record the end of %s", self._plan.id)
        finally:
            self.stop()

    def _move(self, *also: Write, **fields: object) -> bool:
        """The worker's move. A plan that has left `execute` meanwhile stays as it is."""
        while True:
            record, write = moved(self._record, **fields)
            try:
                self._journals.commit_sync(self._change(write, *also, delete="status" in fields))
            except LeaseLost:
                return False
            except ConflictError:
                if not self._working():
                    return False
            else:
                self._saw(record)
                return True

    def _working(self) -> bool:
        """Read the plan. An earlier release moves it on without a word to the lease."""
        with suppress(NotFoundError):
            if (record := self._records.read(self._plan.id)).data["status"] == "execute":
                self._saw(record)
                return True
        self._journals.commit_soon(self._change(delete=True))
        return False

    def _look(self) -> None:
        with self._looking, suppress(StoreError):  # In a long outage the lease is lost.
            if not self._working():
                self.stop()

    def _show_alive(self) -> None:
        """Copy a renewal into the plan, which is all that an earlier release reads."""
        record, write = moved(self._record, expires=self._expiry())

        def settled(outcome: Future[BaseException | None]) -> None:
            if outcome.result() is None:
                self._saw(record)
            elif not self._lease.dropped:
                self._chore(self._look)

        self._journals.commit_soon(self._change(write)).add_done_callback(settled)

    def _saw(self, record: Record) -> None:
        # A race that leaves an older one here only costs the next write a conflict and a read.
        if record.version >= self._record.version and record.data["status"] == "execute":
            self._record = record

    def _change(self, *writes: Write, take: bool = False, delete: bool = False) -> Change:
        return Change(key=self._key, lease=self._lease, writes=writes, take=take, delete=delete)

    def _expiry(self) -> float:
        return time() + self._lease.seconds


def _changes(draft: Draft) -> list[dict[str, Any]]:
    changes = []
    for key, (before, after) in sorted(draft.changes.items()):
        old, new = before and before.content, after and after.content
        if old != new and (document := before or after):
            version = before.version if before else 0
            changes.append(
                {"id": key, "title": document.title, "version": version, "old": old, "new": new}
            )
    return changes
