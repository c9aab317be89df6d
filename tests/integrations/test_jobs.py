import asyncio
import gc
import inspect
import json
import pickle
import queue
import subprocess
import sys
import threading
from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.schedulers.background import BackgroundScheduler

from ringfence import Agent, Budget, PromptCache, RequestContext, ToolCall, current_context, tool
from ringfence.context import active_model
from ringfence.errors import UsageError
from ringfence.integrations import job
from ringfence.models import ScriptedModel
from tests.integrations.scheduled import report, stored_scheduler, tenant
from tests.integrations.servers import ROOT

litter = ContextVar("litter", default=None)


@contextmanager
def running(scheduler, put, **executors):
    scheduler.configure(job_defaults={"misfire_grace_time": None}, executors=executors)
    scheduler.add_listener(put, EVENT_JOB_EXECUTED | EVENT_JOB_ERROR)
    scheduler.start()
    try:
        yield scheduler
    finally:
        scheduler.remove_all_jobs()  # Waits for the current round, which a shutdown would break.
        scheduler.shutdown()


@pytest.fixture
def one_thread():
    scheduler, events = BackgroundScheduler(), queue.Queue()
    with running(scheduler, events.put, default=ThreadPoolExecutor(1)):
        yield scheduler, events


def snapshot(owner):
    return RequestContext(owner=owner, document=f"doc-{owner}").snapshot()


def test_a_threads_next_job_sees_nothing_of_one_that_raised(one_thread):
    scheduler, events = one_thread
    seen = []

    @job
    def messy(ctx):
        seen.append((ctx, current_context().owner, ctx.document, tenant.get(), litter.get()))
        litter.set("left")
        tenant.set("left")
        raise KeyError

    for owner in ("ada", "bob"):
        scheduler.add_job(messy, args=[snapshot(owner)])
        assert isinstance(events.get(timeout=60).exception, KeyError)
    assert [(ctx.closed, *rest) for ctx, *rest in seen] == [
        (True, "ada", "doc-ada", "none", None),
        (True, "bob", "doc-bob", "none", None),
    ]


async def test_overlapping_coroutine_jobs_inherit_nothing_from_whoever_woke_the_scheduler():
    scheduler, events, both = AsyncIOScheduler(), asyncio.Queue(), asyncio.Barrier(2)
    closed = []

    async def close():
        await asyncio.sleep(0)
        closed.append(current_context().owner)

    @job
    async def overlap(ctx, *, suffix):
        ctx.on_close(close)
        ctx.document += suffix
        await both.wait()
        return current_context().document, litter.get()

    with running(scheduler, events.put_nowait), RequestContext(owner="waker"):
        litter.set("waker")
        for owner in ("ada", "bob"):
            scheduler.add_job(overlap, args=[snapshot(owner)], kwargs={"suffix": "!"})
        results = {(await events.get()).retval for _ in range(2)}
    assert results == {("doc-ada!", None), ("doc-bob!", None)}
    assert sorted(closed) == ["ada", "bob"]


@tool(max_calls=1)
def send():
    return "sent"


sender = Agent(
    tools=[send], model=ScriptedModel([ToolCall("send"), lambda r: r.messages[-1].content])
)


def test_a_recurring_job_has_a_fresh_budget_each_time(one_thread):
    scheduler, events = one_thread
    saved = RequestContext(budget=Budget(max_turns=2)).snapshot()
    spend = job(
        lambda ctx: [sender.run_sync("Go.").stop_reason for _ in range(2)] + [ctx.calls[0].status]
    )
    scheduler.add_job(spend, "interval", seconds=0.02, args=[saved])
    assert [events.get(timeout=60).retval for _ in range(3)] == [["done", "budget", "ok"]] * 3


def test_a_jobs_own_budget_replaces_what_the_scheduling_request_had_spent():
    cache = PromptCache()

    def work(ctx):
        return sender.run_sync("Go.").text, ctx.prompt_cache is cache

    with RequestContext(budget=Budget(max_turns=4)) as ctx:
        sender.run_sync("Go.")
        saved = ctx.snapshot()
    assert "used up" in job(work)(saved)[0]
    assert job(budget=Budget(max_turns=2), prompt_cache=cache)(work)(saved) == ("sent", True)
    assert saved["calls"] == {"send": 1}


def test_a_stored_job_runs_as_its_owner_after_a_restart(tmp_path):
    url, out = f"sqlite:///{tmp_path}/jobs.db", tmp_path / "out.json"
    scheduler = stored_scheduler(url)
    scheduler.start()
    with RequestContext(owner="ada", document="doc", values={tenant: "acme"}) as ctx:
        options = {"id": "report", "weeks": 1, "misfire_grace_time": None}
        scheduler.add_job(report, "interval", args=[ctx.snapshot(), str(out)], **options)
    scheduler.shutdown()
    assert not out.exists()
    subprocess.run(
        [sys.executable, "-m", "tests.integrations.scheduled", url], cwd=ROOT, check=True
    )
    assert json.loads(out.read_text()) == ["ada", "doc", "acme"]
    assert pickle.loads(pickle.dumps(report)) is report


@pytest.mark.parametrize("budget", [None, Budget()])
@pytest.mark.parametrize("wrong", [None, "reports", RequestContext()])
def test_a_job_needs_a_snapshot(wrong, budget):
    with pytest.raises(UsageError, match=r"ctx.snapshot\(\)"):
        job(budget=budget)(pytest.fail)(wrong)


def test_work_that_would_run_after_the_request_is_refused():
    def steps(ctx):
        yield

    async def asteps(ctx):
        yield

    for wrong in (steps, asteps, "name"):
        with pytest.raises(UsageError, match="takes a function"):
            job(wrong)


def test_a_job_that_only_makes_a_coroutine_is_no_success(one_thread):
    scheduler, events = one_thread
    scheduler.add_job(job(lambda ctx: sender.run("Go.")), args=[snapshot("ada")])
    assert "returned a coroutine" in str(events.get(timeout=60).exception)


async def report_owner(ctx: RequestContext, folder="inbox"):
    await asyncio.sleep(0)
    return current_context().owner, folder


@pytest.mark.parametrize("work", [report_owner, lambda ctx: report_owner(ctx)])
def test_sync_runs_an_async_job_on_a_scheduler_that_does_not_await(one_thread, work):
    scheduler, events = one_thread
    scheduler.add_job(job(sync=True)(work), args=[snapshot("ada")])
    assert events.get(timeout=60).retval == ("ada", "inbox")


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_an_async_job_that_nobody_awaits_logs_an_error(caplog):
    asyncio.run(job(report_owner)(snapshot("ada")))
    assert not caplog.records
    ran = threading.Event()
    with running(BackgroundScheduler(), lambda _: ran.set()) as scheduler:
        scheduler.add_job(job(report_owner), args=[snapshot("ada")])
        assert ran.wait(60)
    gc.collect()
    [record] = [record for record in caplog.records if record.name == "ringfence"]
    assert (record.levelname, record.args) == ("ERROR", ("report_owner",))
    assert "sync=True" in record.message


class Reports:
    @job
    def method(self, ctx, folder):
        return ctx.owner, folder

    @classmethod
    @job(sync=True)
    async def of_class(cls, ctx: "RequestContext", folder):
        return ctx.owner, folder

    def plain(self, ctx, folder):
        return ctx.owner, folder


@pytest.mark.parametrize("made", [Reports().method, Reports.of_class, job(Reports().plain)])
def test_a_method_is_a_job_and_takes_keywords(one_thread, made):
    scheduler, events = one_thread
    scheduler.add_job(made, args=[snapshot("ada"), "a"])
    assert events.get(timeout=60).retval == ("ada", "a")
    scheduler.add_job(made, kwargs={"snapshot": snapshot("bo"), "folder": "b"})
    assert events.get(timeout=60).retval == ("bo", "b")
    assert list(inspect.signature(made).parameters) == ["snapshot", "folder"]


async def test_a_schedulers_own_first_argument_is_passed_on_or_left_out():
    @job
    async def wanted(ctx: dict, request: RequestContext):
        return ctx, request.owner

    arq, unwanted = {"job_id": "1"}, job(report_owner)
    assert await wanted(arq, snapshot("ada")) == (arq, "ada")
    assert await unwanted(arq, snapshot("ada"), "a") == ("ada", "a")
    assert await unwanted(arq, snapshot=snapshot("ada")) == ("ada", "inbox")
    # A second snapshot is the job's own argument.
    assert await unwanted(snapshot("ada"), snapshot("bo")) == ("ada", snapshot("bo"))
    assert job(lambda ctx, snapshot: snapshot)(snapshot("ada"), snapshot=1) == 1


@pytest.mark.parametrize("fn", [lambda: 1, lambda *, ctx: 1])
def test_a_job_with_no_place_for_its_context_is_refused(fn):
    with pytest.raises(UsageError, match="first parameter"):
        job(fn)


@pytest.mark.parametrize("async_job", [False, True])
@pytest.mark.parametrize("async_context", [False, True])
def test_context_supplies_what_cannot_travel_and_the_options_still_hold(async_job, async_context):
    model, cache, saved = ScriptedModel([]), PromptCache(), snapshot("ada")

    def make(snapshot):
        ctx = RequestContext.restore(snapshot, values={active_model: model})
        snapshot["values"]["spoiled"] = True
        return ctx

    async def amake(snapshot):
        return make(snapshot)

    def work(ctx):
        return ctx.owner, ctx.model, ctx.prompt_cache, ctx.remaining

    async def awork(ctx):
        return work(ctx)

    options = {"budget": Budget(max_turns=2), "prompt_cache": cache}
    got = job(context=amake if async_context else make, **options)(awork if async_job else work)(
        saved
    )
    assert (asyncio.run(got) if async_job else got) == ("ada", model, cache, Budget(max_turns=2))
    assert saved == snapshot("ada")


@pytest.mark.parametrize(
    ("context", "changes", "why"),
    [
        (lambda saved: RequestContext(owner="bo"), {}, "another owner"),
        (lambda saved: RequestContext(), {}, "another owner"),
        (lambda saved: None, {}, "returned a NoneType"),
        (lambda saved: RequestContext(owner="ada"), {"version": 2, "quota": True}, "quota="),
        (lambda saved: RequestContext(owner="ada"), {"version": 99}, "Upgrade"),
        ("restore", {}, "Give a function"),
    ],
)
def test_a_wrong_context_is_refused_before_the_work(context, changes, why):
    with pytest.raises(UsageError, match=why):
        job(context=context)(pytest.fail)(snapshot("ada") | changes)


def test_a_wrong_budget_fails_before_the_job_is_scheduled():
    with pytest.raises(UsageError, match="budget is 5"):
        job(budget=5)


def test_the_package_imports_no_extra():
    extras = "{'apscheduler', 'celery', 'opentelemetry', 'starlette'}"
    code = f"import sys, ringfence.integrations; print({extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
