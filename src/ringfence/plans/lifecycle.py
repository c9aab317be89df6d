"""The moves of a plan."""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any

from ringfence._runtime.checks import check_limit
from ringfence._runtime.pool import FairPool
from ringfence.agent import Agent
from ringfence.context import RequestContext, RequestVar, active_document
from ringfence.context.inner import owner_of
from ringfence.documents import Documents
from ringfence.documents.draft import Draft, active_draft, in_plan
from ringfence.documents.inner import shelf_of
from ringfence.documents.shelf import readable, stale
from ringfence.errors import (
    BusinessRuleViolation,
    ConflictError,
    InvalidPhaseTransitionError,
    LimitError,
    NotFoundError,
    UsageError,
)
from ringfence.plans.diff import unified
from ringfence.plans.records import DRAFT, MAX_TEXT_CHARS, PLAN, Plan, Records, as_plan
from ringfence.plans.worker import Worker
from ringfence.store import Record, Store, Write


class PlanLifecycle:
    """Creates plans and moves them on. Any number of threads and processes may share its store.

    Every method sees only the plans of the context's owner.

    Args:
        store: Where plans are kept: the same object that `documents` uses.
        documents: What the plans change.
        agent: Carries out each goal. Give it `documents` as a tool.
        executor: A thread pool. With one, `execute` starts the agent there and returns at once.
        lease: Seconds without a heartbeat after which a working plan becomes `error`.
        max_running: The most plans that this object has working or queued at once.
    """

    def __init__(
        self,
        store: Store,
        documents: Documents,
        agent: Agent[Any],
        executor: Executor | None = None,
        *,
        lease: float = 30.0,
        max_running: int = 1000,
    ) -> None:
        if not isinstance(documents, Documents) or shelf_of(documents).store is not store:
            raise UsageError(
                "A plan and its documents change in one transaction, so they need one store. "
                "Write PlanLifecycle(store, Documents(store), agent)."
            )
        if not isinstance(agent, Agent):
            raise UsageError(f"agent is {agent!r:.40}. Pass an Agent.")
        if not isinstance(executor, Executor | None):
            raise UsageError(f"executor is {executor!r:.40}. Pass a ThreadPoolExecutor.")
        check_limit("lease", lease, whole=False, required=True, zero=False)
        check_limit("max_running", max_running, least=1, required=True)
        self._store = store
        self._documents = documents
        self._shelf = shelf_of(documents)
        self._agent = agent
        self._executor = executor
        self._lease = lease
        self._max_running = max_running
        self._chores = FairPool(4, "ringfence-plan", idle=1)
        self._lock = Lock()
        # Callers who race for one plan share its slot, so that the losers are not refused.
        self._workers: dict[tuple[str, str], frozenset[Worker]] = {}

    def create(self, ctx: RequestContext, goal: str) -> Plan:
        """Make a plan for `ctx.document`, with a goal of up to 100,000 characters."""
        records, document = self._records(ctx), ctx.document
        if not isinstance(goal, str) or not goal.strip():
            raise UsageError(f"The goal is {goal!r:.40}. Say in words what the agent should do.")
        if len(goal) > MAX_TEXT_CHARS:
            raise LimitError(f"The goal is over {MAX_TEXT_CHARS:,} characters. Shorten it.")
        if document is None:
            raise UsageError("A plan is for the active document. Set ctx.document first.")
        with ctx.bind():  # The store refuses a request from before its owner's erase.
            return as_plan(records.add(goal, self._documents.get(ctx, document).id))

    def get(self, ctx: RequestContext, id: str) -> Plan:
        """The plan as it stands."""
        return as_plan(self._records(ctx).load(id))

    def list(
        self, ctx: RequestContext, *, after: str = "", limit: int = 100
    ) -> builtins.list[Plan]:
        """One page of plans, oldest first. Pass the last id as `after` for the next page."""
        records = self._records(ctx)
        page = self._store.list(records.owner, PLAN, after=after, limit=limit)
        return [as_plan(records.settled(record)) for record in page]

    def execute(
        self, ctx: RequestContext, id: str, *, values: Mapping[RequestVar[Any], Any] | None = None
    ) -> Plan:
        """Run the agent on a draft. A plan that is past `strategize` is returned unchanged.

        The run is in a fork of `ctx`, which also gets `values`. A fault in the run is not raised:
        it is logged, and the plan's status becomes `error`.
        """
        records = self._records(ctx)
        record = records.load(id)
        if record.data["status"] != "strategize":
            return as_plan(record)
        plan, draft, key = as_plan(record), Draft(self._shelf), (records.owner, id)
        request = ctx.fork(
            values={
                **(values or {}),
                active_document: plan.document,
                active_draft: draft,
                in_plan: True,
            }
        )
        release = partial(self._release, key)
        worker = Worker(records, record, request, draft, self._lease, self._chores, release)
        claimed = None
        try:
            self._reserve(key, worker)
            claimed = worker.claim()
        finally:
            if claimed is None:
                worker.stop()
        if claimed:
            worker.start(self._agent, self._executor)
        return as_plan(claimed if claimed and self._executor else records.load(id))

    def diff(self, ctx: RequestContext, id: str) -> str:
        """The draft's changes as a unified diff. It is empty unless `apply` or `applied`."""
        records = self._records(ctx)
        records.read(id)
        return "".join(
            line
            for change in self._draft(records, id)["changes"]
            for line in unified(change["id"], change["title"], change["old"], change["new"])
        )

    def apply(self, ctx: RequestContext, id: str) -> Plan:
        """Write the draft and the status `applied` in one transaction. A repeat changes nothing.

        Raises:
            ConflictError: One of its documents has changed since. The plan keeps its draft.
            InvalidPhaseTransitionError: The plan has no draft.
        """
        records = self._records(ctx)
        if in_plan.get(ctx=ctx):
            raise BusinessRuleViolation("A plan's run cannot apply a plan. Apply it afterwards.")
        record = records.load(id)
        if record.data["status"] == "apply":
            with suppress(ConflictError, NotFoundError):
                if moved := records.move(record, *self._writes(records, record), status="applied"):
                    return as_plan(moved)
            # Either a document has moved on, or another caller has applied or cancelled the plan.
            record = records.read(id)
        if record.data["status"] == "apply":
            raise ConflictError(
                f"A document has changed since {id} ran, so nothing was applied. Its diff is kept: "
                "merge that by hand, or cancel the plan and create another."
            )
        if record.data["status"] != "applied":
            _require(record, "applied", "apply")
        return as_plan(record)

    def cancel(self, ctx: RequestContext, id: str) -> Plan:
        """Stop the agent, in whichever process, and drop the draft. A repeat changes nothing.

        Raises:
            InvalidPhaseTransitionError: The plan has ended in another way.
        """
        records = self._records(ctx)
        while (record := records.load(id)).data["status"] != "cancelled":
            _require(record, "cancelled", "strategize", "execute", "apply")
            records.move(record, Write(DRAFT, id, None), status="cancelled")
        with self._lock:
            workers = self._workers.get((records.owner, id), frozenset())
        for worker in workers:
            worker.stop()
        return as_plan(record)

    def delete(self, ctx: RequestContext, id: str) -> None:
        """Remove a plan that has ended, and its diff. Its documents are not touched."""
        records = self._records(ctx)
        _require(records.load(id), "deleted", "applied", "cancelled", "failed", "error")
        records.revoke(id, Write(PLAN, id, None), Write(DRAFT, id, None))

    def _records(self, ctx: RequestContext) -> Records:
        return Records(self._store, owner_of(ctx))

    def _draft(self, records: Records, id: str) -> dict[str, Any]:
        draft = self._store.get(records.owner, DRAFT, id)
        return readable(draft) if draft else {"base": None, "changes": []}

    def _writes(self, records: Records, plan: Record) -> builtins.list[Write]:
        shelf, draft, writes = self._shelf, self._draft(records, plan.id), []
        # Even if the run only read it: what it wrote elsewhere was made from that version.
        own = shelf.load(records.owner, plan.data["document"])
        if draft["base"] not in (None, own.version):
            raise stale(own.id, own.version, draft["base"])
        for c in draft["changes"]:
            writes += shelf.writes(records.owner, c["id"], c["new"], c["version"], c["title"])[1]
        return writes

    def _reserve(self, key: tuple[str, str], worker: Worker) -> None:
        with self._lock:
            if key not in self._workers and len(self._workers) >= self._max_running:
                raise LimitError(
                    f"{self._max_running} plans are running here, so this one was not started. "
                    "Try again later, or raise max_running."
                )
            self._workers[key] = self._workers.get(key, frozenset()) | {worker}

    def _release(self, key: tuple[str, str], worker: Worker) -> None:
        with self._lock:
            if others := self._workers.pop(key, frozenset()) - {worker}:
                self._workers[key] = others


def _require(record: Record, done: str, *statuses: str) -> None:
    if (status := record.data["status"]) not in statuses:
        needed = " or ".join(statuses)
        raise InvalidPhaseTransitionError(
            f"{record.id} cannot be {done} while its status is {status}. It must be {needed}."
        )
