import asyncio
import contextlib
import contextvars
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import partial

import pytest
from apscheduler.schedulers.background import BackgroundScheduler

from ringfence import Agent, Hook, RequestContext, RunRegistry, ToolCall, detach
from ringfence.documents import Documents
from ringfence.errors import UsageError
from ringfence.integrations import job
from ringfence.mcp import McpServer
from ringfence.models import ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import MemoryStore
from ringfence.testing import override_model
from tests.mcp.support import official_client, on_loopback
from tests.models.server import FakeServer, Turn
from tests.support import in_threads

REAL = ScriptedModel(["real"])
AGENT = Agent(model=REAL)


def answer(agent=AGENT):
    return agent.run_sync("Hi").output


@job
def nightly(ctx, answers):
    answers.put(answer())


class Reroute(Hook):
    async def on_model(self, ctx, request, proceed):
        return await proceed(replace(request, model=REAL))


@pytest.mark.parametrize(
    "agent",
    [
        AGENT,
        Agent(),
        Agent(model="openai:x"),
        Agent(model=lambda _: REAL),
        Agent(hooks=[Reroute()]),
    ],
    ids=["object", "none", "name", "function", "hook"],
)
@pytest.mark.parametrize("in_context", [None, REAL])
def test_it_beats_every_other_choice(agent, in_context):
    script = ScriptedModel(["scripted"])
    with override_model(script) as seen, RequestContext(model=in_context):
        assert answer(agent) == "scripted"
    [request] = seen.requests
    assert (request.messages[0].content, request.model) == ("Hi", script)
    assert (seen.name, repr(seen)) == ("scripted", repr(script))
    assert answer() == "real"


def test_it_can_name_one_agent_and_the_inner_one_wins():
    helper, twin = Agent(model=REAL, name="helper"), Agent(model=REAL)
    boss = Agent(tools=[helper.as_tool()], name="boss")
    steps = [ToolCall("helper", {"prompt": "Help"}), lambda request: request.messages[-1].content]
    with override_model(steps, agent="boss"):
        assert answer(boss) == "real"
        with override_model(["one"], agent=helper), override_model(["two"], agent=AGENT):
            assert (answer(boss), answer(AGENT), answer(twin)) == ("one", "two", "real")
            with override_model(["all"]):
                assert answer(boss) == "all"


async def test_it_reaches_detached_work_and_a_registry_run_that_outlives_it():
    async with RunRegistry() as runs:
        with override_model(["scripted"]):
            assert (await detach(AGENT.run)("Hi")).output == "scripted"
            run = runs.start(AGENT, "Hi")
        assert (await run.result()).output == "scripted"


def test_it_reaches_a_job_also_on_a_schedulers_own_threads():
    answers, scheduler = queue.Queue(), BackgroundScheduler()
    snapshot = RequestContext(owner="ada").snapshot()
    now = {"next_run_time": datetime.now(), "misfire_grace_time": None}
    with override_model(["scripted"]):
        nightly(snapshot, answers)
        scheduler.add_job(nightly, "interval", [snapshot, answers], days=1, **now)
        scheduler.start()
        try:
            assert [answers.get(timeout=30), answers.get(timeout=30)] == ["scripted"] * 2
        finally:
            scheduler.shutdown()


def test_threads_that_it_started_do_not_keep_it_for_later_tests():
    answers, ended = queue.Queue(), threading.Event()

    def worker():
        answers.put(answer())
        ended.wait(30)
        answers.put(answer())

    with ThreadPoolExecutor(1) as pool:
        with override_model(["scripted"]):
            threading.Thread(target=worker).start()
            assert answers.get(timeout=30) == pool.submit(answer).result() == "scripted"
            assert elsewhere(pool.submit, answer).result() == "real"
        ended.set()
        assert answers.get(timeout=30) == pool.submit(answer).result() == "real"


def elsewhere(fn, *args):
    return contextvars.Context().run(fn, *args)


def test_tests_on_other_threads_and_tasks_do_not_see_it():
    def on_thread(name):
        with override_model([name]) if name else contextlib.nullcontext():
            meeting.wait(30)
            said = answer()
            meeting.wait(30)
            return said

    async def on_task(name, meeting):
        with override_model([name]) if name else contextlib.nullcontext():
            await meeting.wait()
            said = (await AGENT.run("Hi")).output
            await meeting.wait()
            return said

    async def on_tasks(meeting):
        return await asyncio.gather(*(on_task(name, meeting) for name in names))

    meeting, names = threading.Barrier(3), ("a", "b", None)
    assert in_threads(*(partial(on_thread, name) for name in names)) == ["a", "b", "real"]
    assert asyncio.run(on_tasks(asyncio.Barrier(3))) == ["a", "b", "real"]


def test_it_takes_a_name(monkeypatch):
    with FakeServer(Turn("served")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        with override_model("openai:m"):
            assert answer() == "served"


def swallowing():
    with contextlib.suppress(Exception):
        answer()


@pytest.mark.parametrize(
    ("steps", "work", "why"),
    [(["Never."], int, "not used: 'Never.'"), ([ToolCall("x")], detach(swallowing), "calls 'x'")],
)
def test_its_end_reports_what_a_strict_script_found(steps, work, why):
    def test():  # In an empty Context, as under plain unittest.
        with override_model(ScriptedModel(steps, strict=True)):
            work()

    with pytest.raises(AssertionError, match=why):
        elsewhere(test)


def test_an_error_in_the_block_is_not_hidden_by_an_unused_step():
    script = elsewhere(partial(ScriptedModel, ["Never."], strict=True))
    with pytest.raises(KeyError), override_model(script):
        raise KeyError


@pytest.mark.parametrize("arguments", [(None,), ("nobody:x",), (REAL, 7)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(UsageError):
        override_model(*arguments)


@pytest.mark.parametrize("pooled", [False, True])
def test_it_reaches_a_plan_also_on_an_older_pool(pooled):
    store = MemoryStore()
    documents = Documents(store)
    with RequestContext(owner="ada") as ctx, ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        plans = PlanLifecycle(store, documents, AGENT, executor=pool if pooled else None)
        ctx.document = documents.create(ctx, "note", "Text").id
        plan = plans.create(ctx, "Look")
        with override_model(["scripted"]):
            plans.execute(ctx, plan.id)
            pool.shutdown()
        assert plans.get(ctx, plan.id).summary == "scripted"


def test_it_reaches_a_registry_run_and_an_own_loop_that_sync_code_starts():
    async def own(ctx, prompt):
        yield (await AGENT.run(prompt)).output

    runs = RunRegistry()
    with override_model(["scripted"]):
        started = [runs.start(each, "Hi") for each in (AGENT, own)]
    assert [asyncio.run(run.result()).output for run in started] == ["scripted"] * 2


async def test_it_reaches_the_calls_of_an_mcp_server_that_it_started():
    with override_model(["scripted"]):
        app = McpServer([AGENT.as_tool()]).http_app(authenticate=lambda headers: "ada")
        with on_loopback(app) as url:
            async with official_client(url, "ada") as client:
                result = await client.call_tool("agent", {"prompt": "Hi"})
    assert result.content[0].text == "scripted"
