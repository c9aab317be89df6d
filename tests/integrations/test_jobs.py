import asyncio
import json
import pickle
import queue
import subprocess
import sys
from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from apscheduler.events import EVENT_JOB_ERROR, EVENT_JOB_EXECUTED
from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.schedulers.asyncio import AsyncIOScheduler
from apscheduler.schedulers.background import BackgroundScheduler

from ringfence import Agent, Budget, PromptCache, RequestContext, ToolCall, current_context, tool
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


def test_a_wrong_budget_fails_before_the_job_is_scheduled():
    with pytest.raises(UsageError, match="budget is 5"):
        job(budget=5)


def test_the_package_imports_no_extra():
    extras = "{'apscheduler', 'celery', 'opentelemetry', 'starlette'}"
    code = f"import sys, ringfence.integrations; print({extras} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
