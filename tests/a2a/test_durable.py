"""Tasks as durable runs, through the official client."""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import pytest
from a2a import types as wire
from a2a.types import Part, TaskState
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import given
from hypothesis import strategies as st

from ringfence import Agent, RequestContext, ToolCall
from ringfence.a2a import A2aApp
from ringfence.a2a.tasks import approval, durable
from ringfence.durable import DurableRuns
from ringfence.durable.inner import Served
from ringfence.errors import UsageError
from ringfence.models import File, Image, ScriptedModel
from ringfence.store import open_store
from tests.a2a.test_http import AT_ONCE, PNG, rebuilt, text
from tests.a2a.wire import JSON, bearer, client, http, message, request, send, served
from tests.durable.kit import REFUND, Gate, agent_of, refunder, said

WORKING, WAITING = TaskState.TASK_STATE_WORKING, TaskState.TASK_STATE_INPUT_REQUIRED
DONE, CANCELED = TaskState.TASK_STATE_COMPLETED, TaskState.TASK_STATE_CANCELED
OTHER = ToolCall("refund", {"order": "8"})


def app_of(agent, store=None):
    runs = DurableRuns(store or open_store("memory:"), [agent])
    return A2aApp(agent, authenticate=bearer, runs=runs)


@asynccontextmanager
async def clients(agent, store=None):
    """A plain client and a streaming one."""
    async with (
        served(app_of(agent, store)) as url,
        client(url, "ada") as plain,
        client(url, "ada", streaming=True) as streaming,
    ):
        yield plain, streaming


def data(value):
    return ParseDict({"data": value}, Part())


def pending(task):
    return MessageToDict(task.status.message.parts[1].data)["pending"]


def get(caller, task):
    return caller.get_task(wire.GetTaskRequest(id=task.id))


APP = """
from ringfence import Agent, ToolCall, tool
from ringfence.models import ScriptedModel

@tool(needs_approval=True)
def refund(order: str) -> str:
    with open("paid", "a") as file:
        file.write(order)
    return "Refunded."

steps = [ToolCall("refund", {"order": "7"}), lambda request: request.messages[-1].content]
agent = Agent(tools=[refund], model=ScriptedModel(steps))
"""


@contextmanager
def process(folder):
    """A server that is killed at the end."""
    command = [sys.executable, "-c", "from ringfence.cli import main; main()", "serve", "a2a"]
    command += ["app:agent", "--port", "0", "--store", "sqlite:///a.db", "--durable"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server.stderr.readline().split()[-1]
        finally:
            server.kill()


async def test_an_answer_completes_a_task_whose_server_was_killed(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with process(tmp_path) as url:
        async with client(url) as caller:
            task = await send(caller, "Refund order 7")
    assert (task.status.state, (tmp_path / "paid").exists()) == (WAITING, False)
    with process(tmp_path) as url:
        async with client(url) as caller:
            assert await get(caller, task) == task
            ended = await send(caller, "yes", task_id=task.id)
    assert (ended.id, ended.status.state, text(ended)) == (task.id, DONE, "Refunded.")
    assert (tmp_path / "paid").read_text() == "7"


async def test_any_worker_reads_lists_and_answers_a_task(store):
    agent = refunder(paid := [])
    async with clients(agent, store) as (one, _), clients(agent, store) as (two, _):
        tasks = [await send(one, name, context_id=name) for name in "abc"]
        assert pending(tasks[0])[0]["arguments"] == {"order": "7", "whole": True}
        assert 'refund {"order": "7"' in tasks[0].status.message.parts[0].text
        ended = await send(two, "Yes, go ahead.", task_id=tasks[0].id)
        assert (text(ended), len(paid), await get(one, ended)) == ("a|paid 7", 1, ended)
        assert [m.parts[0].text[:3] for m in ended.history] == ["a", "Do ", "Yes"]
        assert {m.context_id for m in ended.history} == {"a"}

        async def listed(**fields):
            page = await two.list_tasks(wire.ListTasksRequest(**fields))
            return "".join(task.context_id for task in page.tasks), page.next_page_token

        first, token = await listed(page_size=2)
        assert (first, await listed(page_token=token)) == ("ac", ("b", ""))
        assert await listed(status=WAITING) == ("cb", "")
        assert await listed(context_id="b") == ("b", "")
        assert await listed(status_timestamp_after=ended.status.timestamp) == ("a", "")
        with pytest.raises(errors.UnsupportedOperationError):
            await send(one, "yes", task_id=ended.id)
        with pytest.raises(errors.InvalidParamsError):
            await send(one, "yes", task_id=tasks[1].id, context_id="c")


async def test_a_caller_sees_only_its_own_tasks_of_this_agent():
    store, agent = open_store("memory:"), refunder([])
    own = await DurableRuns(store, [agent]).start(RequestContext(owner="ada"), agent, "private")
    async with (
        served(app_of(agent, store)) as url,
        client(url, "ada") as ada,
        client(url, "bob") as bob,
        clients(agent.replace(name="other"), store) as (elsewhere, _),
    ):
        task = await send(ada, "go")
        for caller, id in [(bob, task.id), (elsewhere, task.id), (ada, own.id), (ada, "x" * 300)]:
            with pytest.raises(errors.TaskNotFoundError):
                await send(caller, "yes", task_id=id)
        pages = [await each.list_tasks(wire.ListTasksRequest()) for each in (ada, bob, elsewhere)]
        assert [page.total_size for page in pages] == [1, 0, 0]
        store.erase("ada")
        with pytest.raises(errors.TaskNotFoundError):
            await get(ada, task)


async def test_only_a_clear_answer_decides(monkeypatch):
    async with clients(refunder(paid := [])) as (ada, _):
        task = await send(ada, "go")
        for unclear in ("yes, but only half", "what is it?", "nothing", "yes?"):
            assert (await send(ada, unclear, task_id=task.id)).status.state == WAITING
        wrong = [{"approve": "no"}, {"approve": True, "Id": "x"}, {"approve": True, "id": "x"}, 7]
        for parts in [*([data(each)] for each in wrong), [data({"approve": True})] * 2]:
            with pytest.raises(errors.InvalidParamsError):
                await send(ada, "", task_id=task.id, parts=parts)
        with monkeypatch.context() as patch:
            patch.setattr(durable, "MAX_MESSAGES", 9)
            with pytest.raises(Exception, match="9 messages"):
                await send(ada, "hm", task_id=task.id)
            assert "too dear" in text(await send(ada, "No, too dear.", task_id=task.id))
    assert paid == []


@given(st.text(max_size=12), JSON)
def test_no_stray_answer_approves(words, value):
    for part in (Part(text=f"{words} if"), *map(data, [value] * (type(value) in (str, bool)))):
        try:
            decided = approval.decisions(wire.Message(parts=[part]), [REFUND])
        except errors.InvalidParamsError:
            decided = []
        assert not any(each.approve for each in decided)


async def test_calls_are_decided_one_by_one():
    async with clients(refunder(paid := [], [REFUND, OTHER], said)) as (ada, _):
        task = await send(ada, "go")
        first, second = pending(task)
        answer = data({"approve": False, "id": first["id"], "reason": "paid before"})
        task = await send(ada, "", task_id=task.id, parts=[answer])
        assert pending(task) == [second]
        task = await send(ada, "", task_id=task.id, parts=[data({"approve": True})])
    assert ("paid before" in text(task), [order for _, order, _ in paid]) == (True, ["8"])


async def test_a_yes_that_is_sent_again_does_not_approve_the_next_call():
    async with clients(refunder(paid := [], REFUND, OTHER, said)) as (ada, _):
        yes = message("yes", task_id=(await send(ada, "go")).id)
        for _ in range(2):
            (reply,) = [reply async for reply in ada.send_message(yes)]
            assert (pending(reply.task)[0]["arguments"]["order"], len(paid)) == ("8", 1)


async def test_an_answer_that_comes_too_late_is_refused_and_a_follow_up_is_not():
    gate = Gate(needs_approval=True)
    async with clients(agent_of(ToolCall("gate"), said, said, tools=[gate.tool])) as (ada, _):
        task = await send(ada, "go")
        call = pending(task)[0]["id"]
        await send(ada, "yes", AT_ONCE, task_id=task.id)
        for late in (Part(text="yes"), Part(text="no"), data({"approve": False, "id": call})):
            with pytest.raises(errors.UnsupportedOperationError, match="answered already"):
                await send(ada, "", AT_ONCE, task_id=task.id, parts=[late])
        task = await send(ada, "", AT_ONCE, task_id=task.id, parts=[data(7)])
        gate.open.set()
    assert len(task.history) == 4


async def test_a_yes_that_another_overtook_does_not_approve_the_next_call(monkeypatch):
    answer = Served.answer

    async def overtaken(self, story, note, given):
        monkeypatch.undo()
        await send(ada, "yes", task_id=task.id)
        await answer(self, story, note, given)

    async with clients(refunder(paid := [], REFUND, OTHER, said)) as (ada, _):
        task = await send(ada, "go")
        monkeypatch.setattr(Served, "answer", overtaken)
        with pytest.raises(errors.UnsupportedOperationError, match="answered already"):
            await send(ada, "yes", task_id=task.id)
    assert [order for _, order, _ in paid] == ["7"]


async def test_a_stream_ends_at_a_wait_and_a_subscriber_stays_for_what_follows():
    gate = Gate(needs_approval=True)
    agent = agent_of(ToolCall("gate"), said, tools=[gate.tool])
    async with clients(agent) as (_, ada):
        first, last = [reply async for reply in ada.send_message(message("go"))]
        assert (first.task.status.state, last.status_update.status.state) == (WORKING, WAITING)
        replies = [r async for r in ada.send_message(message("eh?", task_id=first.task.id))]
        assert rebuilt(replies) == ("", WAITING)
        late = ada.subscribe(wire.SubscribeToTaskRequest(id=first.task.id))
        assert (await anext(late)).task.status.state == WAITING
        answering = ada.send_message(message("yes", task_id=first.task.id))
        await anext(answering)
        assert (await anext(late)).status_update.status.state == WORKING
        gate.open.set()
        for stream in (late, answering):
            assert rebuilt([reply async for reply in stream]) == ("go|through", DONE)


def gated():
    gate = Gate()

    def step(request):
        return ToolCall("gate") if request.messages[-1].content == "go" else said(request)

    return gate, agent_of(step, step, tools=[gate.tool])


async def test_a_follow_up_to_a_working_task_is_its_next_turn(store):
    gate, agent = gated()
    async with clients(agent, store) as (ada, streaming):
        stream = streaming.send_message(message("go"))
        task = (await anext(stream)).task
        await gate.entered.wait()
        for more in ("two", "three"):
            later = await send(ada, more, AT_ONCE, task_id=task.id)
            assert (later.id, later.status.state) == (task.id, WORKING)
        with pytest.raises(errors.TaskNotFoundError):
            await ada.get_task(wire.GetTaskRequest(id=f"{task.id}.1"))
        rejected = await send(ada, "new", context_id=task.context_id)
        assert rejected.status.state == TaskState.TASK_STATE_REJECTED
        assert await get(ada, rejected) == rejected
        gate.open.set()
        assert rebuilt([reply async for reply in stream]) == ("go|through|two|three", DONE)
        page = await ada.list_tasks(wire.ListTasksRequest(status=DONE))
        assert [[m.parts[0].text for m in t.history] for t in page.tasks] == [
            ["go", "two", "three"]
        ]


async def test_a_follow_up_that_loses_the_race_with_the_end_is_refused(monkeypatch):
    gate, agent = gated()
    start = Served.start

    async def slow(self, ctx, id, prompt, conversation, note, behind=None):
        if behind is not None:
            gate.open.set()
            await self.runs.wait(ctx, behind.key.id)
        await start(self, ctx, id, prompt, conversation, note, behind)

    monkeypatch.setattr(Served, "start", slow)
    async with clients(agent) as (ada, _):
        task = await send(ada, "go", AT_ONCE)
        await gate.entered.wait()
        with pytest.raises(errors.UnsupportedOperationError):
            await send(ada, "late", task_id=task.id)
        assert text(await get(ada, task)) == "go|through"


async def test_cancelling_ends_a_task_with_its_follow_ups():
    gate, agent = gated()
    async with clients(agent) as (ada, _):
        task = await send(ada, "go", AT_ONCE)
        await gate.entered.wait()
        await send(ada, "two", AT_ONCE, task_id=task.id)
        ended = await ada.cancel_task(wire.CancelTaskRequest(id=task.id))
        assert ended.status.state == CANCELED
        assert "two" not in text(await send(ada, "next", context_id=task.context_id))


async def test_an_erase_ends_the_calls_that_wait_for_a_task():
    (gate, agent), store = gated(), open_store("memory:")
    async with clients(agent, store) as (ada, streaming):
        waiting = asyncio.create_task(send(ada, "go"))
        await gate.entered.wait()
        (task,) = (await ada.list_tasks(wire.ListTasksRequest())).tasks
        stream = streaming.subscribe(wire.SubscribeToTaskRequest(id=task.id))
        await anext(stream)
        store.erase("ada")
        for call in (waiting, anext(stream)):
            with pytest.raises(errors.TaskNotFoundError):
                await call


async def test_what_tools_made_comes_as_files_and_typed_output_as_data():
    async def draw(ctx: RequestContext):
        link = File("https://files.example/b.pdf")
        return [ctx.document, File.load(b"%PDF-1.7", "a.pdf"), Image.load(PNG), link]

    def answer(request):
        return f'{{"{request.messages[-1].content}": 7}}'

    agent = agent_of(ToolCall("draw"), answer, tools=[draw], output=dict[str, int])
    async with clients(agent) as (ada, streaming):
        sent = [Part(raw=b"%PDF-in")]
        task = await send(ada, "", parts=sent, metadata={"document": "d1"})
        first, *files = task.artifacts
        assert MessageToDict(first.parts[1].data) == {"d1": 7}
        assert [file.parts[0] for file in files] == [
            Part(raw=b"%PDF-1.7", filename="a.pdf", media_type="application/pdf"),
            Part(raw=PNG, media_type="image/png"),
            Part(url="https://files.example/b.pdf"),
        ]
        again = message("again", context_id=task.context_id)
        replies = [reply async for reply in streaming.send_message(again)]
        assert [reply.artifact_update.artifact for reply in replies[-4:-1]] == files


async def test_a_failure_shows_no_detail():
    def fail(request):
        raise KeyError("secret")

    async with served(app_of(agent_of(fail))) as url, http("ada") as raw:
        answer = await raw.post(url, json=request("SendMessage", **MessageToDict(message("go"))))
    assert ("TASK_STATE_FAILED" in answer.text, "secret" in answer.text) == (True, False)


async def test_runs_that_work_already_are_left_working():
    agent, ctx = agent_of("Hello."), RequestContext(owner="ada")
    async with DurableRuns(open_store("memory:"), [agent]) as runs:
        async with served(A2aApp(agent, runs=runs)) as url, client(url) as caller:
            task = await send(caller, "go")
        assert (await runs.get(RequestContext(owner="local"), task.id)).result.text == "Hello."
        run = await runs.start(ctx, agent, "go")
        assert (await asyncio.wait_for(runs.wait(ctx, run.id), 20)).status == "ended"


def test_runs_must_know_the_agent_and_have_the_store():
    agent = Agent(model=ScriptedModel([]))
    runs = DurableRuns(open_store("memory:"), [agent])
    with pytest.raises(UsageError, match="agents="):
        A2aApp(Agent(), runs=runs)
    with pytest.raises(UsageError, match="store="):
        A2aApp(agent, runs=runs, store=open_store("memory:"))


async def test_a_yes_that_comes_after_the_waits_end_approves_nothing():
    agent, ctx = refunder(paid := []), RequestContext(owner="ada")
    runs = DurableRuns(open_store("memory:"), [agent], keep=0)
    keeper, opening = durable.DurableKeeper(Served(runs, agent)), message("go").message
    await keeper.start(ctx, opening)
    await runs.resume(ctx, opening.task_id)
    await (await keeper.find(ctx, opening.task_id)).take(message("yes").message)
    assert ("in time" in (await runs.resume(ctx, opening.task_id)).result.text, paid) == (True, [])
