import asyncio
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ringfence import Agent, Budget, RequestContext, RequestVar, ToolCall, current_context
from ringfence.documents import Documents, draft
from ringfence.errors import (
    BusinessRuleViolation,
    ConflictError,
    ContextClosedError,
    InvalidPhaseTransitionError,
    LimitError,
    NotFoundError,
    StoreError,
    UsageError,
)
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle, records
from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Key, journals
from ringfence.store.journal import in_memory
from tests.clock import steady
from tests.services import until
from tests.store.racing import meeting, together

FIX = ToolCall("edit_document", {"find": "teh", "replace": "the"})


class Desk:
    """Ada's request, with one document."""

    def __init__(self, store):
        self.store, self.documents = store, Documents(store)
        self.ctx = RequestContext(owner="ada")
        self.id = self.ctx.document = self.documents.create(self.ctx, "note", "teh cat\n").id
        self.working, self.stopped = threading.Event(), threading.Event()

    def plan(self, *steps, tools=(), **options):
        agent = Agent(tools=[self.documents, *tools], model=ScriptedModel([*steps, "Done."]))
        self.plans = PlanLifecycle(self.store, self.documents, agent, **options)
        return self.plans.create(self.ctx, "Fix it").id

    def doing(self, work):
        """Execute a plan whose one tool call is `work(ctx)`."""
        faults = []

        def act(ctx: RequestContext) -> None:
            try:
                work(ctx)
            except BaseException as error:
                faults.append(error)

        plan = self.plan(ToolCall("act"), tools=[act])
        executed = self.plans.execute(self.ctx, plan)
        if faults:
            raise faults[0]
        return executed.id

    async def hang(self, request):
        self.working.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.stopped.set()

    def elsewhere(self):
        """Another worker's view, which shares only the store."""
        return PlanLifecycle(self.store, Documents(self.store), Agent())

    def contents(self):
        found = self.documents.list(self.ctx)
        return [(self.documents.get(self.ctx, d.id).content, d.versions[-1]) for d in found]


@pytest.fixture
def desk():
    with open_store("memory:") as store:
        yield Desk(store)


@pytest.fixture
def any_desk(store):
    return Desk(store)


@pytest.fixture
def pool():
    executor = ThreadPoolExecutor(1)
    yield executor
    executor.shutdown(cancel_futures=True)


def before_next_write(store, action):
    """Let `action` in between somebody's read and their write."""

    def write(*args):
        del store.write
        action()
        store.write(*args)

    store.write = write


@pytest.mark.parametrize("end", ["apply", "cancel"])
def test_every_write_of_the_run_goes_to_the_draft(any_desk, end):
    desk, ctx = any_desk, any_desk.ctx
    other = desk.documents.create(ctx, "other", "old").id
    helper = Agent(
        tools=[Documents(desk.store)],
        model=ScriptedModel([ToolCall("update_document", {"content": "new"}), "Done."]),
        name="helper",
    )
    plan = desk.plan(
        [FIX, ToolCall("edit_document", {"find": "cat", "replace": "dog"})],
        ToolCall("open_document", {"id": other}),
        ToolCall("helper", {"prompt": "Rewrite"}),
        ToolCall("create_document", {"title": "third", "content": "teh end"}),
        FIX,
        tools=[helper.as_tool()],
    )
    untouched = desk.contents()
    assert desk.plans.execute(ctx, plan).summary == "Done."
    assert (desk.contents(), ctx.document) == (untouched, desk.id)
    assert desk.plans.diff(ctx, plan).count("\n+++ ") == 3
    getattr(desk.plans, end)(ctx, plan)
    changed = [("the dog\n", 2), ("new", 2), ("the end", 1)]
    assert desk.contents() == (changed if end == "apply" else untouched)
    assert bool(desk.plans.diff(ctx, plan)) == (end == "apply")
    desk.plans.delete(ctx, plan)
    assert desk.store.list("ada", "plan") == desk.store.list("ada", "plan-draft") == []


def test_the_run_reads_its_own_draft(desk):
    documents = desk.documents
    second, third = (documents.create(desk.ctx, title, "text").id for title in "bc")

    def work(ctx):
        documents.delete(ctx, desk.id, version=1)
        documents.update(ctx, second, "two", version=1)
        documents.update(ctx, second, "three", version=2)
        new = documents.create(ctx, "new").id
        documents.delete(ctx, documents.create(ctx, "fleeting").id, version=1)
        assert [d.id for d in documents.list(ctx)] == [second, third, new]
        assert [d.id for d in documents.list(ctx, limit=2)] == [second, third]
        assert [d.id for d in documents.list(ctx, after=third)] == [new]
        assert documents.get(ctx, second, version=1).content == "text"
        assert documents.get(ctx, second, version=3).content == "three"
        for gone, version in [(desk.id, None), (second, 2)]:
            with pytest.raises(NotFoundError):
                documents.get(ctx, gone, version=version)
        with pytest.raises(ConflictError):
            documents.update(ctx, second, "stale", version=2)

    plan = desk.doing(work)
    desk.plans.apply(desk.ctx, plan)
    assert desk.contents() == [("three", 2), ("text", 1), ("", 1)]


def test_a_write_that_would_miss_the_draft_is_refused(desk):
    plan = desk.plan(FIX)
    ready = desk.plans.execute(desk.ctx, plan)
    foreign = Documents(open_store("memory:"))
    theirs = foreign.create(desk.ctx, "theirs", "text")

    def work(ctx):
        assert foreign.get(ctx, theirs.id) == theirs
        for documents, where in [
            (foreign, ctx),
            (desk.documents, ctx.fork()),
            (desk.documents, RequestContext.restore(ctx.snapshot())),
        ]:
            with pytest.raises(BusinessRuleViolation, match="draft"):
                documents.create(where, "escaped")
        with pytest.raises(BusinessRuleViolation, match="afterwards"):
            desk.plans.apply(ctx, ready.id)

    desk.doing(work)
    assert desk.contents() == [("teh cat\n", 1)]


def test_two_threads_cannot_both_replace_one_draft_version(desk, monkeypatch):
    def work(ctx):
        monkeypatch.setattr(draft, "Change", meeting(draft.Change))
        together(lambda word: desk.documents.edit(ctx, desk.id, word, "x"), "teh", "cat")

    plan = desk.doing(work)
    assert "\n+x x\n" in desk.plans.diff(desk.ctx, plan)


@pytest.mark.parametrize(("limit", "value"), [("MAX_DOCUMENTS", 2), ("MAX_CHARS", 25)])
def test_a_draft_is_bounded(desk, monkeypatch, limit, value):
    def work(ctx):
        desk.documents.create(ctx, "fits", "12345")
        with pytest.raises(LimitError):
            desk.documents.create(ctx, "does not", "12345")

    monkeypatch.setattr(draft, limit, value)
    plan = desk.doing(work)
    desk.plans.apply(desk.ctx, plan)
    assert len(desk.contents()) == 2


@pytest.mark.parametrize("when", ["running", "ready", "applying", "deleted"])
def test_a_changed_document_is_a_conflict_and_nothing_is_written(any_desk, when):
    desk, ctx = any_desk, any_desk.ctx

    def change(moment):
        if moment == when:
            desk.documents.update(ctx, desk.id, "teh dog", version=1)
        return FIX

    plan = desk.plan(lambda _: change("running"), ToolCall("create_document", {"title": "new"}))
    desk.plans.execute(ctx, plan)
    change("ready")
    if when == "deleted":
        desk.documents.delete(ctx, desk.id, version=1)
    before_next_write(desk.store, lambda: change("applying"))
    with pytest.raises(ConflictError, match="nothing was applied"):
        desk.plans.apply(ctx, plan)
    assert desk.contents() == ([] if when == "deleted" else [("teh dog", 2)])
    assert desk.plans.get(ctx, plan).status == "apply"
    assert "-teh cat\n+the cat\n" in desk.plans.diff(ctx, plan)


def test_a_draft_made_from_a_document_that_has_since_changed_is_a_conflict(desk):
    plan = desk.plan(ToolCall("create_document", {"title": "summary", "content": "A cat."}))
    desk.plans.execute(desk.ctx, plan)
    desk.documents.update(desk.ctx, desk.id, "teh dog", version=1)
    with pytest.raises(ConflictError, match="nothing was applied"):
        desk.plans.apply(desk.ctx, plan)
    assert desk.contents() == [("teh dog", 2)]


def test_a_bad_executor_is_refused_before_it_can_cost_a_plan(desk):
    with pytest.raises(UsageError, match="ThreadPoolExecutor"):
        desk.plan(executor=8)


def test_the_loser_of_each_race_sees_the_winners_move(any_desk):
    desk, ctx, runs = any_desk, any_desk.ctx, []

    def race(winner, loser, plan):
        before_next_write(desk.store, lambda: winner(ctx, plan))
        return loser(ctx, plan).status

    first = desk.plan(lambda _: runs.append(1) or FIX, max_running=1)
    plans = desk.plans
    second, third = (plans.create(ctx, "Again").id for _ in range(2))
    assert (race(plans.execute, plans.execute, first), runs) == ("apply", [1])
    plans.execute(ctx, second)
    with pytest.raises(InvalidPhaseTransitionError):
        race(plans.cancel, plans.apply, second)
    assert race(plans.execute, plans.cancel, third) == "cancelled"
    assert desk.contents() == [("teh cat\n", 1)]
    assert race(plans.apply, plans.apply, first) == "applied"
    assert desk.contents() == [("the cat\n", 2)]


@pytest.mark.parametrize("race", ["cancel", "heartbeat"])
def test_a_move_just_before_the_draft_is_saved(desk, race):
    def interfere():
        if race == "cancel":
            desk.elsewhere().cancel(desk.ctx, plan)
        else:
            desk.store.write("ada", Write("plan", plan, desk.store.get("ada", "plan", plan).data))

    plan = desk.plan(FIX, lambda _: interfere() or "Done.")
    status = desk.plans.execute(desk.ctx, plan).status
    expected = ("cancelled", False) if race == "cancel" else ("apply", True)
    assert (status, bool(desk.plans.diff(desk.ctx, plan))) == expected


@pytest.mark.parametrize(
    ("status", "allowed"),
    [
        ("strategize", {"cancel"}),
        ("execute", {"cancel"}),
        ("apply", {"apply", "cancel"}),
        ("applied", {"apply", "delete"}),
        ("cancelled", {"cancel", "delete"}),
        ("failed", {"delete"}),
        ("error", {"delete"}),
    ],
)
def test_the_moves_from_each_status(desk, status, allowed):
    for move, outcome in [("apply", "applied"), ("cancel", "cancelled"), ("delete", None)]:
        plan = desk.plan()
        data = desk.store.get("ada", "plan", plan).data | {"status": status, "expires": 1e12}
        desk.store.write("ada", Write("plan", plan, data))
        if move in allowed:
            assert getattr(getattr(desk.plans, move)(desk.ctx, plan), "status", None) == outcome
        else:
            with pytest.raises(InvalidPhaseTransitionError, match=f"status is {status}"):
                getattr(desk.plans, move)(desk.ctx, plan)
            assert desk.plans.get(desk.ctx, plan).status == status


def test_cancel_here_stops_the_run_before_its_next_step(desk):
    def cancel(request):
        desk.plans.cancel(desk.ctx, plan)
        return ToolCall("effect")

    def effect() -> None:
        desk.working.set()

    plan = desk.plan(cancel, tools=[effect])
    assert desk.plans.execute(desk.ctx, plan).status == "cancelled"
    assert not desk.working.is_set()


@pytest.mark.parametrize("delete", [False, True])
def test_cancel_elsewhere_stops_the_run(desk, pool, delete):
    plan = desk.plan(FIX, desk.hang, executor=pool)
    assert desk.plans.execute(desk.ctx, plan).status == "execute"
    assert desk.working.wait(30)
    desk.elsewhere().cancel(desk.ctx, plan)
    if delete:
        desk.elsewhere().delete(desk.ctx, plan)
    assert desk.stopped.wait(30)
    pool.shutdown()
    assert [p.status for p in desk.plans.list(desk.ctx)] == ([] if delete else ["cancelled"])


@steady
def test_queued_plans_keep_their_leases_with_no_thread_or_read_each(desk, pool, monkeypatch):
    gate, reads, threads = threading.Event(), [], threading.active_count()
    pool.submit(gate.wait, 30)
    ids = [desk.plan(FIX, executor=pool, lease=1.5)]
    ids += [desk.plans.create(desk.ctx, "Again").id for _ in range(29)]
    with RequestContext(owner="ada") as ctx:
        for plan in ids:
            desk.plans.execute(ctx, plan)
    with monkeypatch.context() as patch:
        patch.setattr(desk.store, "get", lambda *name: reads.append(name))
        first = max(record.data["expires"] for record in desk.store.list("ada", "plan"))
        until(lambda: all(r.data["expires"] > first + 0.6 for r in desk.store.list("ada", "plan")))
    assert not reads
    assert threading.active_count() <= threads + 2  # the executor's, and the heartbeat
    gate.set()
    pool.shutdown()
    assert {plan.status for plan in desk.plans.list(desk.ctx)} == {"apply"}


@pytest.mark.parametrize("when", ["running", "queued", "next in line"])
@steady
def test_a_move_that_ignores_the_lease_stops_the_worker(desk, pool, when):
    gate = threading.Event()
    if when != "running":
        pool.submit(gate.wait, 30)
    plan = desk.plan(desk.hang, executor=pool, lease=1 if when == "queued" else 300)
    desk.plans.execute(desk.ctx, plan)
    assert when != "running" or desk.working.wait(30)
    data = desk.store.get("ada", "plan", plan).data | {"status": "cancelled"}
    desk.store.write("ada", Write("plan", plan, data))  # as the first release cancels
    if when == "next in line":
        gate.set()
    until(lambda: not desk.plans._workers)
    gate.set()
    pool.shutdown()
    assert desk.stopped.is_set() == desk.working.is_set() == (when == "running")
    assert desk.store.export("ada")["journals"] == []


def test_an_erase_stops_the_plan_and_leaves_nothing(any_desk, pool):
    desk = any_desk
    plan = desk.plan(FIX, desk.hang, executor=pool)
    desk.plans.execute(desk.ctx, plan)
    assert desk.working.wait(30)
    desk.store.erase("ada")
    pool.shutdown()
    left = desk.store.export("ada")
    assert (left["records"], left["journals"]) == ([], [])


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("failing", range(3))
def test_an_outage_at_any_write_of_the_worker_loses_nothing(own_store, failing, landed):
    desk, write, count = Desk(own_store), own_store._write, itertools.count()
    plan = desk.plan(FIX)

    def flaky(*args):
        if next(count) != failing:
            return write(*args)
        if landed:
            write(*args)
        raise StoreError("down")

    own_store._write = flaky
    assert desk.plans.execute(desk.ctx, plan).status == "apply"
    assert next(count) > failing + 1 - landed
    desk.plans.apply(desk.ctx, plan)
    assert desk.contents() == [("the cat\n", 2)]
    assert own_store.list("ada", "ringfence.lease") == []


def test_a_plan_that_ends_while_postgresql_restarts_is_kept(fragile_postgres, pool):
    back = threading.Event()
    with open_store(fragile_postgres.url) as store:
        desk = Desk(store)

        def answer(request):
            desk.working.set()
            back.wait(30)
            return "Done."

        plan = desk.plan(FIX, answer, executor=pool)
        desk.plans.execute(desk.ctx, plan)
        assert desk.working.wait(30)
        with fragile_postgres.down():
            back.set()
            until(lambda: journals(store)._committers.get()._busy)
        pool.shutdown()
        assert desk.plans.get(desk.ctx, plan).status == "apply"


def test_a_worker_that_is_given_up_on_cannot_come_back(desk, monkeypatch):
    def stall(request):
        monkeypatch.setattr(records, "time", lambda: 1e12)
        seen.append(desk.elsewhere().list(desk.ctx)[0].status)
        monkeypatch.setattr(in_memory, "monotonic", lambda: 1e12)
        seen.append(desk.elsewhere().list(desk.ctx)[0].status)
        return "Done."

    plan, seen = desk.plan(FIX, stall), []
    assert "lease ran out" in desk.plans.execute(desk.ctx, plan).reason
    assert seen == ["execute", "error"]  # One worker's wrong clock is no reason.
    assert desk.plans.diff(desk.ctx, plan) == ""


def test_a_worker_that_has_lost_its_lease_writes_nothing(desk):
    def lose(request):
        journals(desk.store).commit_sync(Change(key=Key("ada", "plan", plan), force=True))
        return "Done."

    plan = desk.plan(FIX, lose)
    assert desk.plans.execute(desk.ctx, plan).status == "execute"
    assert desk.plans.diff(desk.ctx, plan) == ""


def test_cancel_takes_the_lease_of_a_worker_that_has_not_noticed(desk, pool):
    pool.submit((gate := threading.Event()).wait, 30)
    plan = desk.plan(executor=pool)
    desk.plans.execute(desk.ctx, plan)
    desk.elsewhere().cancel(desk.ctx, plan)
    left = desk.store.export("ada")["journals"]
    gate.set()
    assert left == []


def test_a_slow_look_at_the_plan_has_no_others_queued_behind_it(desk, pool, monkeypatch):
    plan, held = desk.plan(desk.hang, executor=pool), []
    desk.plans.execute(desk.ctx, plan)
    assert desk.working.wait(30)
    ((worker,),) = desk.plans._workers.values()
    monkeypatch.setattr(worker, "_working", lambda: held.append(worker._lease.on_tick()))
    until(lambda: held)
    assert held[0] is True  # and not a new job


@steady
def test_a_worker_that_cannot_renew_its_lease_stops(desk, pool, caplog, monkeypatch):
    def down(*args, **kwargs):
        raise StoreError("down")

    plan = desk.plan(desk.hang, executor=pool, lease=0.5)
    desk.plans.execute(desk.ctx, plan)
    assert desk.working.wait(30)
    monkeypatch.setattr(in_memory.InMemory, "renew", down)
    assert desk.stopped.wait(30)
    assert "Could not renew" in caplog.text


def test_max_running_refuses_and_frees_its_slots(desk, pool):
    first = desk.plan(desk.hang, executor=pool, max_running=2)
    plans, ctx = desk.plans, desk.ctx
    second, third = (plans.create(ctx, "Again").id for _ in range(2))
    for plan in (first, second):
        plans.execute(ctx, plan)
    with pytest.raises(LimitError, match="max_running"):
        plans.execute(ctx, third)
    plans.cancel(ctx, second)
    assert plans.execute(ctx, third).status == "execute"
    for plan in (third, first):
        plans.cancel(ctx, plan)
    pool.shutdown()
    assert [plan.status for plan in plans.list(ctx)] == ["cancelled"] * 3


def test_two_callers_cannot_both_take_the_last_slot(desk, pool):
    class Slots(dict):
        __len__ = meeting(dict.__len__)

    first = desk.plan(desk.hang, executor=pool, max_running=1)
    plans, ctx = desk.plans, desk.ctx
    ids, plans._workers = (first, plans.create(ctx, "Again").id), Slots()
    outcomes = together(lambda plan: plans.execute(ctx, plan), *ids)
    for plan in ids:
        plans.cancel(ctx, plan)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["LimitError", "Plan"]


def test_racers_who_leave_together_free_their_shared_slot(desk):
    class Slots(dict):
        pop = meeting(dict.pop)

    plans = desk.elsewhere()
    plans._workers = Slots(plan=frozenset("ab"))
    together(lambda worker: plans._release("plan", worker), *"ab")
    assert plans._workers == {}


def test_an_executor_that_drops_or_refuses_a_plan_leaves_it_in_error(desk, pool):
    gate = threading.Event()
    pool.submit(gate.wait, 30)
    plan = desk.plan(executor=pool)
    desk.plans.execute(desk.ctx, plan)
    pool.shutdown(wait=False, cancel_futures=True)
    gate.set()
    with pytest.raises(RuntimeError):
        desk.plans.execute(desk.ctx, desk.plans.create(desk.ctx, "Again").id)
    assert [plan.status for plan in desk.plans.list(desk.ctx)] == ["error", "error"]


def test_a_fault_is_logged_whole_and_stored_by_type(desk, caplog):
    def fault(request):
        raise OSError("s3cret")

    plan = desk.plan(FIX, fault)
    ended = desk.plans.execute(desk.ctx, plan)
    assert (ended.status, "OSError" in ended.reason) == ("error", True)
    assert "s3cret" in caplog.text
    assert "s3cret" not in repr(ended)


def test_an_interrupt_passes_through_and_ends_the_plan(desk):
    def interrupt(request):
        raise KeyboardInterrupt

    plan = desk.plan(interrupt)
    with pytest.raises(KeyboardInterrupt):
        desk.plans.execute(desk.ctx, plan)
    assert desk.plans.get(desk.ctx, plan).status == "error"


def test_a_failing_close_callback_does_not_undo_the_work(desk, caplog):
    def opened():
        current_context().on_close(lambda: 1 / 0)

    handle = RequestVar("handle", factory=opened, shared=True)
    plan = desk.doing(lambda ctx: handle.get(ctx=ctx))
    assert desk.plans.get(desk.ctx, plan).status == "apply"
    assert "ZeroDivisionError" in caplog.text


async def test_the_run_has_the_callers_limits_and_values_even_under_a_running_loop(desk):
    tenant, key, seen = RequestVar("tenant", portable=True), RequestVar("key"), []
    plan = desk.plan(lambda _: seen.append((tenant.get(), key.get())) or FIX)
    with RequestContext(owner="ada", budget=Budget(max_turns=1), values={tenant: "acme"}) as ctx:
        ended = desk.plans.execute(ctx, plan, values={key: "k"})
    assert (ended.status, "budget" in ended.reason, seen) == ("failed", True, [("acme", "k")])
    assert desk.plans.diff(desk.ctx, plan) == ""


def test_plans_are_listed_in_pages_and_only_for_their_owner(any_desk):
    desk, bob = any_desk, RequestContext(owner="bob", document=any_desk.id)
    ids = sorted(desk.plan() for _ in range(3))
    plans = desk.plans
    ready = plans.execute(desk.ctx, ids[1])
    assert plans.list(desk.ctx, after=ids[0], limit=1) == [ready]
    assert plans.list(bob) == []
    for move in (plans.get, plans.execute, plans.diff, plans.apply, plans.cancel, plans.delete):
        with pytest.raises(NotFoundError, match="no plan"):
            move(bob, ids[1])
    with pytest.raises(NotFoundError):
        plans.create(bob, "Take it")
    assert plans.apply(desk.ctx, ids[1]) == replace(ready, status="applied")
    assert desk.contents() == [("teh cat\n", 1)]  # nothing changed, so no new version


def test_bad_calls(desk):
    plan, ctx, store, documents = desk.plan(), desk.ctx, desk.store, desk.documents
    for call in [
        lambda: PlanLifecycle(open_store("memory:"), documents, Agent()),
        lambda: PlanLifecycle(store, documents, None),
        lambda: PlanLifecycle(store, documents, Agent(), lease=0),
        lambda: PlanLifecycle(store, documents, Agent(), max_running=0),
        lambda: desk.plans.create(ctx, " "),
        lambda: desk.plans.create(ctx.child(document=None), "Fix it"),
        lambda: desk.plans.get(RequestContext(), plan),
        lambda: desk.plans.get(ctx, 7),
    ]:
        with pytest.raises(UsageError):
            call()
    with pytest.raises(LimitError):
        desk.plans.create(ctx, "x" * 100_001)
    store.write("ada", Write("plan", plan, {"format": 2}))
    with pytest.raises(StoreError, match="Upgrade"):
        desk.plans.list(ctx)
    ctx.close()
    with pytest.raises(ContextClosedError):
        desk.plans.get(ctx, plan)


@pytest.mark.parametrize("move", ["claim", "give up"])
def test_the_loser_of_a_race_for_the_lease_sees_the_winners_move(any_desk, move):
    desk, runs, log = any_desk, [], journals(any_desk.store)
    plan = desk.plan(lambda _: runs.append(1) or FIX)
    if move == "give up":
        data = desk.store.get("ada", "plan", plan).data | {"status": "execute"}
        desk.store.write("ada", Write("plan", plan, data))

    def second(*changes):
        del log.commit_sync
        desk.plans.execute(desk.ctx, plan)
        log.commit_sync(*changes)

    log.commit_sync = second
    ended = desk.plans.execute(desk.ctx, plan)
    assert (ended.status, runs) == (("apply", [1]) if move == "claim" else ("error", []))
    assert not desk.plans._workers
