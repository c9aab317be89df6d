"""One execution of a plan: the agent's run, and the heartbeat that holds its lease."""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Executor, Future
from threading import Event, Thread
from time import monotonic, time
from typing import Any

from ringfence.agent import Agent
from ringfence.context import RequestContext
from ringfence.documents.draft import Draft
from ringfence.documents.shelf import FORMAT
from ringfence.errors import NotFoundError, StoreError
from ringfence.plans.records import DRAFT, MAX_TEXT_CHARS, Plan, Records
from ringfence.store import Record, Write

log = logging.getLogger("ringfence")
POLL_SECONDS = 0.25  # how soon a worker sees a cancel from another process


class Worker:
    """Carries one plan from `execute` to its next status. It calls `release` when it is done."""

    def __init__(
        self,
        records: Records,
        plan: Plan,
        request: RequestContext,
        draft: Draft,
        lease: float,
        release: Callable[[Worker], None],
    ) -> None:
        self._records = records
        self._plan = plan
        self._request = request
        self._draft = draft
        self._lease = lease
        self._release = release
        self._over = Event()

    def claim(self, record: Record) -> Record | None:
        """Take the plan, unless another caller has."""
        return self._records.move(record, status="execute", expires=time() + self._lease)

    def start(self, agent: Agent[Any], executor: Executor | None) -> None:
        """Run the agent here, or hand it to the executor."""
        try:
            # A thread of its own, so that the lease holds in a queue, or while a tool blocks.
            Thread(target=self._beat, name="ringfence-plan", daemon=True).start()
            if executor is None:
                self._work(agent)
            else:
                executor.submit(self._work, agent).add_done_callback(self._after)
        except BaseException as error:
            self._abandon(error)
            raise

    def stop(self) -> None:
        """Cancel the run, if there is one, and end the heartbeat. Any thread may call it."""
        self._over.set()
        try:
            self._request.close()
        except Exception:
            log.exception("An on_close callback of %s failed", self._plan.id)
        finally:
            self._release(self)

    def _work(self, agent: Agent[Any]) -> None:
        plan, draft = self._plan, self._draft
        try:
            base = draft.pin(self._records.owner, plan.document)
            result = agent.run_sync(plan.goal, ctx=self._request)
        except Exception as error:
            if not self._over.is_set():
                log.exception("The run of %s failed", plan.id)
            self._abandon(error)
            return
        summary, why = result.text[:MAX_TEXT_CHARS], result.stop_reason
        if why == "done":
            data = {"format": FORMAT, "base": base, "changes": _changes(draft)}
            ready = Write(DRAFT, plan.id, data)
            self._records.move_working(plan.id, ready, status="apply", summary=summary)
        else:
            # After `cancel` this changes nothing. Otherwise a cancelled run has lost its lease.
            status = "error" if why == "cancelled" else "failed"
            reason = f"The agent stopped short ({why})."
            self._records.move_working(plan.id, status=status, summary=summary, reason=reason)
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
            self._records.move_working(self._plan.id, status="error", reason=reason)
        except (StoreError, NotFoundError):
            log.exception("Could not record the end of %s", self._plan.id)
        finally:
            self.stop()

    def _beat(self) -> None:
        renewed = monotonic()
        while not self._over.wait(min(POLL_SECONDS, self._lease / 3)):
            now = monotonic()
            try:
                if now - renewed < self._lease / 3:
                    record = self._records.read(self._plan.id)
                else:
                    record = self._records.move_working(self._plan.id, expires=time() + self._lease)
                    renewed = now
                if record.data["status"] != "execute":
                    break
            except NotFoundError:
                break
            except StoreError:
                if now - renewed > self._lease:
                    log.exception("Could not renew the lease of %s", self._plan.id)
                    break
        self.stop()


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
