"""The official client, and raw JSON-RPC, against a real server."""

import asyncio
import json

import pytest
from a2a import types as wire
from a2a.types import Part, TaskState
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.routing import Mount

from ringfence import Agent, Budget, Conversation, Message, RequestContext, RunRegistry, ToolCall
from ringfence.a2a import A2aApp, A2aLocalFacade
from ringfence.errors import UsageError
from ringfence.models import ModelReply, ScriptedModel
from ringfence.store import open_store
from tests.a2a.wire import JSON, bearer, client, http, message, request, send, served
from tests.memory.locks import watch

AT_ONCE = wire.SendMessageConfiguration(return_immediately=True)
PNG = b"\x89PNG\r\n\x1a\n"


class Chat:
    """Streams back all its prompts, a word at a time. Told to "wait", it first waits in a tool."""

    def __init__(self, **options):
        self.entered, self.go = asyncio.Event(), asyncio.Event()
        agent = Agent(tools=[self.wait], model=self, name="parrot")
        self.app = A2aApp(agent, authenticate=bearer, **options)

    async def wait(self) -> None:
        self.entered.set()
        await self.go.wait()

    async def respond(self, request):
        if (said := request.messages[-1].content) == "wait":
            return ModelReply(Message("assistant", "One moment.", (ToolCall("wait"),)))
        if said == "fail":
            raise KeyError("secret")
        words = [m.content + "." + "*" * len(m.images) for m in request.messages if m.is_prompt]
        for word in words:
            await request.emit("reasoning", "secret")
            await request.emit("text", word)
        return ModelReply(Message("assistant", "".join(words)))


def text(task):
    return task.artifacts[0].parts[0].text


def rebuilt(replies):
    """The answer as a client puts it together, and the last state."""
    answer = ""
    for update in (r.artifact_update for r in replies if r.HasField("artifact_update")):
        answer = answer * update.append + update.artifact.parts[0].text
    return answer, replies[-1].status_update.status.state


async def test_a_context_is_one_owners_conversation():
    async with served(Chat().app) as url, client(url, "ada") as ada, client(url, "bob") as bob:
        first = await send(ada, "one")
        assert (first.status.state, text(first)) == (TaskState.TASK_STATE_COMPLETED, "one.")
        assert first.history[0].task_id == first.id
        assert text(await send(ada, "two", context_id=first.context_id)) == "one.two."
        assert text(await send(bob, "mine", context_id=first.context_id)) == "mine."
        assert text(await send(ada, "new")) == "new."
        assert await ada.get_task(wire.GetTaskRequest(id=first.id)) == first
        assert not (await ada.get_task(wire.GetTaskRequest(id=first.id, history_length=0))).history


async def test_a_stored_conversation_outlives_the_server_and_is_its_own(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/a.db") as store:
        private = Conversation(store, "c")
        await Agent(model=ScriptedModel(["x"])).run(
            "private", ctx=RequestContext(owner="ada"), conversation=private
        )
        for said, heard in [("one", "one."), ("two", "one.two.")]:
            async with served(Chat(store=store).app) as url, client(url, "ada") as ada:
                assert text(await send(ada, said, context_id="c")) == heard


async def test_a_stream_shows_text_as_it_comes_and_ends_on_the_answer_alone():
    chat = Chat()
    async with served(chat.app) as url, client(url, "ada", streaming=True) as ada:
        stream = ada.send_message(message("wait", context_id="c"))
        task = (await anext(stream)).task
        assert task.status.state == TaskState.TASK_STATE_WORKING
        early = await anext(stream)
        assert early.artifact_update.artifact.parts[0].text == "One moment."
        late = ada.subscribe(wire.SubscribeToTaskRequest(id=task.id))
        assert (await anext(late)).task.id == task.id
        chat.go.set()
        for replies in ([early] + [r async for r in stream], [r async for r in late]):
            assert rebuilt(replies) == ("wait.", TaskState.TASK_STATE_COMPLETED)
        replies = [r async for r in ada.send_message(message("two", context_id="c"))]
        updates = [r.artifact_update for r in replies[1:-1]]
        assert [(u.artifact.parts[0].text, u.append, u.last_chunk) for u in updates] == [
            ("wait.", False, False),
            ("two.", True, False),
            ("", True, True),
        ]


async def test_a_subscriber_who_missed_events_gets_the_whole_answer():
    chat = Chat()
    chat.app._runs._max_events = 1
    async with served(chat.app) as url, client(url, "ada", streaming=True) as ada:
        stream = ada.send_message(message("wait"))
        task = (await anext(stream)).task
        await stream.aclose()  # The task goes on without its caller.
        await chat.entered.wait()
        late = ada.subscribe(wire.SubscribeToTaskRequest(id=task.id))
        await anext(late)
        chat.go.set()
        assert rebuilt([r async for r in late]) == ("wait.", TaskState.TASK_STATE_COMPLETED)


async def test_only_its_owner_sees_or_cancels_a_task():
    chat = Chat()
    async with served(chat.app) as url, client(url, "ada") as ada:
        task = await send(ada, "wait", AT_ONCE)
        get, cancel = wire.GetTaskRequest(id=task.id), wire.CancelTaskRequest(id=task.id)
        subscribe = wire.SubscribeToTaskRequest(id=task.id)
        await chat.entered.wait()
        async with client(url, "bob", streaming=True) as bob:
            for call in (
                bob.get_task(get),
                bob.cancel_task(cancel),
                anext(bob.subscribe(subscribe)),
                send(bob, "more", task_id=task.id),
            ):
                with pytest.raises(errors.TaskNotFoundError):
                    await call
            assert (await bob.list_tasks(wire.ListTasksRequest())).total_size == 0
        assert await ada.get_task(get) == task
        second = await send(ada, "too", context_id=task.context_id)
        assert second.status.state == TaskState.TASK_STATE_REJECTED
        assert (await ada.cancel_task(cancel)).status.state == TaskState.TASK_STATE_CANCELED
        with pytest.raises(errors.TaskNotCancelableError):
            await ada.cancel_task(cancel)
        async with client(url, "ada", streaming=True) as again:
            for call in (anext(again.subscribe(subscribe)), send(ada, "more", task_id=task.id)):
                with pytest.raises(errors.UnsupportedOperationError):
                    await call


async def test_tasks_are_listed_newest_first_with_filters_and_pages():
    async with served(Chat().app) as url, client(url, "ada") as ada:
        tasks = [await send(ada, said, context_id=said) for said in ("a", "fail", "c")]

        async def listed(**fields):
            page = await ada.list_tasks(wire.ListTasksRequest(**fields))
            return [task.context_id for task in page.tasks], page.next_page_token

        first, token = await listed(page_size=2)
        assert (first, await listed(page_token=token)) == (["c", "fail"], (["a"], ""))
        assert await listed(context_id="a") == (["a"], "")
        assert await listed(status=TaskState.TASK_STATE_FAILED) == (["fail"], "")
        assert await listed(status_timestamp_after=tasks[2].status.timestamp) == (["c"], "")
        with pytest.raises(errors.InvalidParamsError):
            await listed(page_token="nonsense")


async def test_tasks_and_conversations_are_bounded_and_shutdown_cancels():
    chat = Chat(max_tasks=2)
    async with served(chat.app) as url, client(url, "ada") as ada, http("ada") as raw:
        tasks = [await send(ada, "one", context_id=name) for name in "abc"]
        with pytest.raises(errors.TaskNotFoundError):
            await ada.get_task(wire.GetTaskRequest(id=tasks[0].id))
        assert text(await send(ada, "two", context_id="a")) == "two."
        assert len(chat.app._guarded._app._dispatcher.request_handler._keeper._openings) == 2
        live = [await send(ada, "wait", AT_ONCE) for _ in range(2)]
        for method in ("SendMessage", "SendStreamingMessage"):
            answer = await raw.post(url, json=request(method, **MessageToDict(message("more"))))
            assert answer.json()["error"]["code"] == -31029
    assert all(chat.app._runs.get(RequestContext(owner="ada"), task.id).done for task in live)


async def test_one_owners_flood_takes_no_other_owners_conversation():
    async with served(Chat(max_tasks=4).app) as url, client(url, "bo") as bo:
        await send(bo, "one", context_id="mine")
        async with client(url, "ada") as ada:
            for _ in range(6):
                await send(ada, "more")
        assert "one" in text(await send(bo, "two", context_id="mine"))


async def test_a_failure_shows_no_detail(monkeypatch, caplog):
    def broken(*args, **kwargs):
        raise KeyError("secret")

    async with served(Chat().app) as url, client(url, "ada") as ada, http("ada") as raw:
        task = await send(ada, "fail")
        assert (task.status.state, "secret" in str(task)) == (TaskState.TASK_STATE_FAILED, False)
        assert "secret" in caplog.text
        for name in ("events", "start"):
            monkeypatch.setattr(RunRegistry, name, broken)
            body = request("SendStreamingMessage", **MessageToDict(message("hi")))
            answer = (await raw.post(url, json=body)).text
            assert ("-32603" in answer, "secret" in answer) == (True, False)


async def test_each_call_has_its_own_context_and_budget():
    async def look(ctx: RequestContext) -> str:
        return f"{ctx.owner} {ctx.document}"

    def allowing(turns):
        return lambda owner: RequestContext(
            owner=owner, document="d0", budget=Budget(max_turns=turns)
        )

    steps = [ToolCall("look"), lambda request: request.messages[-1].content]
    facade, seen = A2aLocalFacade(), []
    facade.register_service("s", {"me": lambda ctx, params: seen.append(ctx) or params})
    agent = Agent(tools=[look], model=ScriptedModel(steps))
    app = A2aApp(agent, facade=facade, context=allowing(2))
    async with served(app) as url, client(url) as caller, http() as raw:
        assert text(await send(caller, "go", metadata={"document": "d1"})) == "local d1"
        assert text(await send(caller, "go")) == "local d0"
        for _ in range(2):
            answer = await raw.post(url, json=request("me", n=2**70))
            assert answer.json()["result"] == {"n": 2**70}
    assert seen[0] is not seen[1]
    assert all(ctx.closed for ctx in seen)
    async with served(A2aApp(agent, context=allowing(1))) as url, client(url) as caller:
        task = await send(caller, "go")
    assert (task.status.state, list(task.artifacts)) == (TaskState.TASK_STATE_FAILED, [])
    assert "budget" in task.status.message.parts[0].text


async def test_a_context_of_another_owner_is_refused():
    chat = Chat(context=lambda owner: RequestContext(owner="bob"))
    async with served(chat.app) as url, http("ada") as ada:
        assert (await ada.post(url, json=request("ListTasks"))).status_code == 500


async def test_typed_output_comes_as_text_and_as_data():
    class Count(BaseModel):
        n: int

    def echo(request):
        return request.messages[-1].content

    app = A2aApp(Agent(model=ScriptedModel([echo]), output=Count))
    async with served(app) as url, client(url, streaming=True) as caller:
        replies = [r async for r in caller.send_message(message('{"n": 7}'))]
        parts = replies[-2].artifact_update.artifact.parts
        assert (parts[0].text, MessageToDict(parts[1].data)) == ('{"n": 7}', {"n": 7})
        huge = json.dumps({"n": 10**400})
        replies = [r async for r in caller.send_message(message(huge))]
        assert rebuilt(replies) == (huge, TaskState.TASK_STATE_COMPLETED)


async def test_data_files_and_images_reach_the_model_and_urls_do_not():
    data = ParseDict({"data": {"n": [7, 1.5, "é"]}}, Part())
    parts = [data, Part(raw=b"file", media_type="text/plain"), Part(raw=PNG)]
    async with served(Chat().app) as url, client(url, "ada") as ada:
        assert text(await send(ada, "", parts=parts)) == '{"n": [7, 1.5, "é"]}\n\nfile.*'
        for part in (Part(url=url), Part(raw=b"%PDF"), Part(raw=b"\xff", media_type="text/plain")):
            with pytest.raises(errors.ContentTypeNotSupportedError):
                await send(ada, "", parts=[part])


def said(**fields):
    base = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
    return request("SendMessage", message=base | fields)


async def test_bad_requests_get_their_codes():
    push = said()
    push["params"]["configuration"] = {"taskPushNotificationConfig": {"url": "http://localhost/"}}
    deep = json.loads("[" * 60 + "]" * 60)
    cases = [
        *((body, -32700) for body in (b"", b"\xff", b"[" * 100_000, b'"\\ud800"', b"NaN")),
        ([said()], -32600),
        (request("absent"), -32601),
        (request("GetTask") | {"params": []}, -32602),
        (request("SendMessage"), -32602),
        (said(role="ROLE_AGENT"), -32602),
        (said(parts=[]), -32602),
        (said(contextId="c" * 129), -32602),
        (said(metadata={"document": 7}), -32602),
        (said(metadata={"deep": deep}), -32602),
        (json.dumps(said(metadata={"n": 77})).replace("77", "1e999").encode(), -32602),
        (push, -32003),
        (request("GetTaskPushNotificationConfig"), -32003),
        (request("GetExtendedAgentCard"), -32004),
    ]
    async with served(Chat().app) as url, http("ada") as raw:
        for body, code in cases:
            content = body if isinstance(body, bytes) else json.dumps(body)
            assert (await raw.post(url, content=content)).json()["error"]["code"] == code, body
        assert (await raw.post(url, json=request("ListTasks"))).json()["result"]["tasks"] == []
        old = await raw.post(url, json=said(), headers={"A2A-Version": "0.3"})
        assert old.json()["error"]["code"] == -32009


async def test_an_old_client_and_a_wrong_content_type_are_told_so():
    facade = A2aLocalFacade()
    facade.register_service("mine", {"tasks/mine": lambda ctx, params: "ours"})
    async with served(Chat(facade=facade).app) as url, http("ada") as raw:

        async def answer(body, version="1.0", kind="application/json"):
            content = body if isinstance(body, str) else json.dumps(body)
            headers = {"A2A-Version": version, "Content-Type": kind}
            reply = (await raw.post(url, content=content, headers=headers)).json()
            return reply["error"]["code"] if "error" in reply else reply["result"]

        for method in ("message/send", "message/stream", "tasks/get"):
            codes = [await answer(request(method), version) for version in ("", "0.3", "1.0")]
            assert codes == [-32009, -32009, -32601]
        assert await answer(request("tasks/mine"), "") == "ours"
        assert await answer("{'a': 1}", kind="text/plain") == -32005
        assert await answer("{'a': 1}", kind="application/a2a+JSON; charset=utf-8") == -32700
        assert "task" in await answer(said(), kind="application/x-www-form-urlencoded")  # curl -d


async def test_json_bytes_and_a_pdf_reach_the_model():
    def seen(request):
        return repr([getattr(part, "name", part) for part in request.messages[-1].parts])

    parts = [
        Part(raw=b'\xef\xbb\xbf{"n": 7}', media_type="application/json"),
        Part(raw=b"%PDF-1.7", filename="a.pdf"),
        Part(raw=b"a,b", filename="b.csv"),
    ]
    async with served(A2aApp(Agent(model=ScriptedModel([seen])))) as url, client(url) as caller:
        assert text(await send(caller, "", parts=parts)) == repr(['{"n": 7}', "a.pdf", "a,b"])


async def test_a_context_that_another_call_has_is_refused():
    shared = RequestContext(owner="ada")
    chat = Chat(context=lambda owner: shared)
    async with served(chat.app) as url, client(url, "ada") as ada, http("ada") as raw:
        first = asyncio.create_task(send(ada, "wait"))
        await chat.entered.wait()
        assert (await raw.post(url, json=request("ListTasks"))).status_code == 500
        assert not shared.closed
        chat.go.set()
        assert text(await first) == "wait."


async def test_the_guard_stands_before_everything_but_the_card():
    card = "/.well-known/agent-card.json"
    app = Chat(max_body=500, origins=["https://app.example"], card={"description": "Mine"}).app
    async with served(app) as url, http() as nobody, http("ada") as ada:
        shown = (await nobody.get(url + card)).json()
        assert (shown["name"], shown["description"]) == ("parrot", "Mine")
        assert "bearer" in shown["securitySchemes"]
        headers = (await nobody.get(url + card)).headers
        for tag, status in ((headers["etag"], 304), ('"old"', 200)):
            again = await nobody.get(url + card, headers={"If-None-Match": tag})
            assert (again.status_code, "max-age" in again.headers["cache-control"]) == (
                status,
                True,
            )
        answers = [
            await nobody.post(url, json=said()),
            await nobody.post(url + card, json=said()),
            await ada.post(url, json=said(metadata={"pad": "x" * 500})),
            await ada.post(url, json=said(), headers={"Origin": "https://other.example"}),
            await ada.post(url, json=said(), headers={"Origin": "https://app.example"}),
        ]
        assert [answer.status_code for answer in answers] == [401, 404, 413, 403, 200]


async def test_it_works_under_a_mount():
    proxied = Chat(url="https://agent.example/").app
    site = Starlette(routes=[Mount("/agents/one", Chat().app), Mount("/two", proxied)])
    async with served(site) as url, client(f"{url}/agents/one", "ada") as ada, http() as raw:
        assert text(await send(ada, "hi")) == "hi."
        card = (await raw.get(f"{url}/two/.well-known/agent-card.json")).json()
        assert card["supportedInterfaces"][0]["url"] == "https://agent.example/"


def fields(*names, **known):
    return st.fixed_dictionaries({}, optional=dict.fromkeys(names, JSON) | known)


PART = fields("text", "raw", "data", "mediaType", "metadata") | st.just({"text": "hi"})
MESSAGE = st.builds(
    lambda parts, more: said(parts=parts, **more)["params"]["message"],
    st.lists(PART, min_size=1, max_size=2),
    fields("contextId", "metadata") | fields("taskId", "role", "extensions"),
)
BODY = st.one_of(
    st.tuples(st.sampled_from(["SendMessage", "SendStreamingMessage"]), fields(message=MESSAGE)),
    st.tuples(st.just("SendMessage"), fields("message", "configuration", "tenant")),
    st.tuples(st.sampled_from(["GetTask", "CancelTask", "SubscribeToTask"]), fields("id")),
    st.tuples(st.just("ListTasks"), fields("pageSize", "pageToken", "statusTimestampAfter")),
    st.tuples(JSON, JSON),
).map(lambda call: json.dumps(request(call[0]) | {"params": call[1]}).encode())


async def test_no_input_causes_an_internal_error():
    loop = asyncio.get_running_loop()
    async with served(Chat().app) as url, http("ada") as raw:

        @settings(max_examples=60)
        @given(BODY | st.binary(max_size=20))
        def fuzz(body):
            answer = asyncio.run_coroutine_threadsafe(raw.post(url, content=body), loop).result()
            assert (answer.status_code, "-32603" in answer.text) == (200, False)

        await asyncio.to_thread(fuzz)


@pytest.mark.parametrize(
    "options",
    [
        {"agent": "agent"},
        {"store": "memory:"},
        {"facade": {}},
        {"context": RequestContext()},
        {"max_tasks": 0},
        {"max_body": None},
        {"card": {"descripton": "misspelt"}},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        A2aApp(**{"agent": Agent()} | options)


async def test_shared_state_is_touched_only_under_its_lock():
    app = Chat().app
    unlocked = watch(
        app._guarded._app._dispatcher.request_handler._keeper,
        "_openings",
        "_conversations",
        "_latest",
    )
    async with served(app) as url, client(url, "ada") as ada:
        await send(ada, "hi")
        assert (await ada.list_tasks(wire.ListTasksRequest())).total_size == 1
    assert unlocked == []
