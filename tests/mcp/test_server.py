import asyncio
import sys
import threading
from contextlib import nullcontext
from typing import Annotated

import httpx2
import pytest
from mcp import MCPError
from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.routing import Mount

from ringfence import Agent, Budget, RequestContext, Tool, ToolCall, ToolError, tool
from ringfence.documents import Documents
from ringfence.errors import UsageError
from ringfence.mcp import McpManager, McpServer
from ringfence.mcp.server import server as server_module
from ringfence.mcp.server.clients import Clients, Key
from ringfence.models import Image, ScriptedModel
from ringfence.store import open_store
from tests.mcp import served
from tests.mcp.support import HELLO, call, official_client, on_loopback, until

both_revisions = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture(scope="module")
def url():
    with on_loopback(McpServer(served.tools).http_app(authenticate=served.by_token)) as url:
        yield url


async def say(client, name, /, **arguments):
    result = await client.call_tool(name, arguments)
    return "error: " * result.is_error + result.content[0].text


async def swap(client, document):
    return (await client.call_tool("swap", {"document": document})).structured_content


@pytest.mark.parametrize(
    ("max_body", "size", "fits"), [(500, 600, False), (6 << 20, 5 << 20, True)]
)
async def test_the_body_limit_can_be_set(max_body, size, fits):
    async def length(text: str) -> int:
        return len(text)

    with on_loopback(McpServer([length]).http_app(max_body=max_body)) as url:
        async with McpManager({"p": {"url": url}}) as manager, RequestContext() as ctx:
            (found,) = await manager.get_tools(ctx)
            with nullcontext() if fits else pytest.raises(ToolError, match="over 500 bytes"):
                assert await found.invoke(ctx, {"text": "x" * size}) == str(size)


@both_revisions
async def test_a_megabyte_goes_both_ways(url, mode):
    async with official_client(url, "big", mode) as client:
        assert await say(client, "echo", text="x" * 2**20) == "x" * 2**20


async def test_sessions_of_one_owner_are_apart_and_without_one_the_owner_is_the_client(url):
    async with official_client(url, "eve", "legacy") as one:
        await swap(one, "a")
        async with official_client(url, "eve", "legacy") as two:
            assert (await swap(two, "b"))["before"] is None
        for document, before in [("c", None), ("d", "c")]:
            async with official_client(url, "eve") as sessionless:
                assert await swap(sessionless, document) == {"owner": "eve", "before": before}
        async with official_client(url, "bob") as other:
            assert await swap(other, "e") == {"owner": "bob", "before": None}
        assert (await swap(one, "f"))["before"] == "a"


async def test_a_session_is_hidden_from_other_owners(url):
    async with httpx2.AsyncClient(verify=False) as http:
        ada = {"Authorization": "Bearer key-ada"}
        ada["Mcp-Session-Id"] = (await http.post(url, json=HELLO, headers=ada)).headers[
            "mcp-session-id"
        ]
        bob = {**ada, "Authorization": "Bearer key-bob"}
        await http.post(url, json=call(1, "swap", document="a"), headers=ada)
        assert (await http.post(url, json=call(2, "echo", text=""), headers=bob)).status_code == 404
        assert (await http.delete(url, headers=bob)).status_code == 404
        reply = await http.post(url, json=call(3, "swap", document="b"), headers=ada)
        assert reply.json()["result"]["structuredContent"]["before"] == "a"
        assert (await http.post(url, json=HELLO)).status_code == 401
        assert (await http.post(f"{url}x", json=HELLO, headers=ada)).status_code == 404


async def test_a_made_up_session_id_does_not_renew_a_limit(url):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    body = call(1, "once", number=1)
    body["params"]["_meta"] = meta
    headers = {"Authorization": "Bearer key-sly", "Mcp-Protocol-Version": "2026-07-28"}
    headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "once"}
    async with httpx2.AsyncClient(headers=headers, verify=False) as http:
        replies = [await http.post(url, json=body, headers={"Mcp-Session-Id": s}) for s in "ab"]
    assert [reply.json()["result"]["isError"] for reply in replies] == [False, True]


@both_revisions
async def test_a_cancelled_call_is_not_overlapped_by_its_clients_next(mode):
    log, go = [], threading.Event()

    async def tidy():
        try:
            log.append("started")
            await asyncio.Event().wait()
        finally:
            log.append("cancelled")
            await asyncio.to_thread(go.wait, 30)
            log.append("cleaned")

    async def after():
        return log[-1]

    with on_loopback(McpServer([tidy, after]).http_app(authenticate=served.by_token)) as url:
        async with official_client(url, "ada", mode) as ada, official_client(url, "bob") as bob:
            first = asyncio.create_task(say(ada, "tidy"))
            await until(lambda: log)
            first.cancel()
            await until(lambda: "cancelled" in log)
            second = asyncio.create_task(say(ada, "after"))
            assert [await say(bob, "after") for _ in range(2)] == ["cancelled"] * 2
            go.set()
            assert await second == "cleaned"


async def test_a_stuck_thread_does_not_lock_its_client_out(monkeypatch):
    monkeypatch.setattr(server_module, "HTTP_PATIENCE", 0.01)
    go = threading.Event()
    stuck = Tool(lambda: go.wait(), name="stuck", timeout=0.01)
    with on_loopback(McpServer([stuck, served.echo]).http_app()) as url:
        async with official_client(url) as client:
            assert "outcome unknown" in await say(client, "stuck")
            assert await say(client, "echo", text="free") == "free"
        go.set()


async def test_failures_reach_the_client_without_secrets(caplog):
    async def fail(how: str):
        raise {"tool": ToolError("Try again."), "cancel": asyncio.CancelledError()}.get(
            how, KeyError("secret")
        )

    @tool(needs_approval=True)
    async def send(to: str):
        return "sent"

    schema = {"type": "object", "required": ["n"]}
    own = Tool(lambda ctx, arguments: arguments["n"], name="own", parameters=schema, max_calls=1)
    tools = [fail, send, own, Tool(lambda: sys.exit(1), name="leave")]
    server = McpServer(tools, approve=lambda ctx, call: call.arguments["to"] == ctx.owner)
    with on_loopback(server.http_app()) as url:
        async with official_client(url) as client:
            assert await say(client, "fail", how="tool") == "error: Try again."
            assert await say(client, "fail", how="bug") == "error: fail failed with KeyError."
            assert await say(client, "leave") == "error: leave failed with SystemExit."
            assert "error: Bad arguments" in await say(client, "fail", how="x", ctx="mine")
            assert "'n' is a required property" in await say(client, "own")
            assert await say(client, "own", n=1) == "1"
            assert "denied" in await say(client, "send", to="all")
            assert await say(client, "send", to="local") == "sent"
            with pytest.raises(MCPError, match="outcome unknown"):
                await say(client, "fail", how="cancel")
            with pytest.raises(MCPError, match="There is no tool 'absent'"):
                await say(client, "absent")
    assert "secret" in caplog.text


async def test_toolsets_and_agents_work_in_the_clients_context():
    class ForAda:
        async def get_tools(self, ctx):
            return [served.echo] * (ctx.owner == "ada")

    def context(owner):
        return RequestContext(owner=owner, budget=Budget(max_turns=4))

    documents = Documents(open_store("memory:"))
    create = ToolCall("create_document", {"title": "Notes", "content": "by the agent"})
    writer = Agent(tools=[documents], model=ScriptedModel([create, "made"]), name="the writer")
    app = McpServer([documents, writer, ForAda()], context=context).http_app(
        authenticate=served.by_token
    )
    with on_loopback(app) as url:
        async with official_client(url, "ada") as ada, official_client(url, "bob") as bob:
            assert await say(ada, "the_writer", prompt="write") == "made"
            assert "by the agent" in await say(ada, "read_document")
            assert "No document is active" in await say(bob, "read_document")
            assert await say(ada, "the_writer", prompt="again") == "made"
            assert "stopped short (budget)" in await say(ada, "the_writer", prompt="more")
            assert await say(ada, "echo", text="hers") == "hers"
            assert "echo" not in [each.name for each in (await bob.list_tools()).tools]


async def test_contexts_are_bounded_and_close_with_their_session_or_the_server():
    made = []

    def context(owner):
        made.append(RequestContext(owner=owner))
        return made[-1]

    server = McpServer(served.swap, context=context)
    with on_loopback(server.http_app(authenticate=served.by_token, max_clients=1)) as url:
        async with official_client(url, "bob") as bob:
            async with official_client(url, "ada", "legacy") as ada:
                await swap(ada, "a")
                with pytest.raises(MCPError, match="max_clients"):
                    await swap(bob, "b")
                assert (await swap(ada, "c"))["before"] == "a"
            await swap(bob, "b")
        assert [ctx.closed for ctx in made] == [True, False]
    assert made[1].closed


async def test_only_an_idle_client_expires(caplog):
    clients = Clients(lambda owner: RequestContext(owner=owner), 2, 0.001, None)
    with clients.enter(Key("busy")) as (_, busy):
        pass
    with clients.hold(Key("busy")):
        with clients.hold(Key("busy")), clients.hold(Key("stranger")):
            pass
        with clients.enter(Key("idle")) as (_, idle):
            idle.on_close(lambda: 1 / 0)
        await until(lambda: idle.closed)
        assert not busy.closed
        assert list(clients._table) == [Key("busy")]
    await until(lambda: busy.closed)
    assert "ZeroDivisionError" in caplog.text
    assert not clients._table


async def test_it_can_be_mounted_in_another_app():
    app = Starlette(routes=[Mount("/tools", McpServer(served.echo).http_app())])
    with on_loopback(app) as url:
        async with official_client(url.replace("/mcp", "/tools/mcp"), mode="legacy") as client:
            assert await say(client, "echo", text="inside") == "inside"


def test_mistakes_are_named():
    with pytest.raises(UsageError, match="Two tools are named echo"):
        McpServer([served.echo, served.echo])
    with pytest.raises(UsageError, match="cannot be a tool"):
        McpServer("echo")
    with pytest.raises(UsageError, match="its own context"):
        McpServer([], context=RequestContext())
    with pytest.raises(UsageError, match="ttl"):
        McpServer([]).http_app(ttl=0)
    with pytest.raises(UsageError, match="max_clients"):
        McpServer([]).http_app(max_clients=0)
    with pytest.raises(UsageError, match="plain function"), Clients(str, 1, 1, 1).enter(Key("a")):
        pass


async def test_a_session_with_an_open_stream_is_not_idle():
    app = McpServer(served.swap).http_app()
    with on_loopback(app) as url:
        async with official_client(url, mode="legacy") as client:
            await swap(client, "a")
            (kept,) = app._app._clients._table.values()
            await until(lambda: kept.users)
            assert not kept.ctx.closed


class Node(BaseModel):
    full_name: str = Field(serialization_alias="fullName")
    children: list["Node"] = []


@both_revisions
async def test_clients_get_annotations_and_output_schemas(mode):
    @tool(idempotent=True)
    async def read_tree() -> Node:
        return Node(full_name="a", children=[Node(full_name="b")])

    @tool(needs_approval=True)
    async def wipe() -> Annotated[list[int], []]:
        return []

    async def shot() -> Image: ...
    async def lock() -> threading.Thread: ...

    async def fib() -> dict[str, int]:
        return {"n": "seven"}

    hints = {"read_*": {"readOnlyHint": True}}
    with on_loopback(
        McpServer([read_tree, wipe, shot, lock, fib], annotations=hints).http_app()
    ) as url:
        async with official_client(url, mode=mode) as client:
            tree, *rest, _ = (await client.list_tools()).tools
            # The official client holds the value to the schema.
            value = (await client.call_tool("read_tree")).structured_content
            wrong = await client.call_tool("fib")
    assert (value["fullName"], tree.output_schema["required"]) == ("a", ["fullName"])
    assert (tree.annotations.read_only_hint, tree.annotations.idempotent_hint) == (True, True)
    assert (rest[0].annotations.destructive_hint, rest[1].annotations.read_only_hint) == (
        True,
        None,
    )
    assert [each.output_schema for each in rest] == [None] * 3
    assert (wrong.is_error, wrong.content[0].text) == (True, '{"n":"seven"}')
    for bad in ({"*": {"readonly": True}}, {"*": {"readOnlyHint": "yes"}}, {"*": True}, ["*"]):
        with pytest.raises(UsageError, match="readOnlyHint"):
            McpServer(shot, annotations=bad)


async def test_a_tool_that_is_hinted_dict_may_still_answer_in_words():
    async def find() -> dict:
        return "not found"

    with on_loopback(McpServer(find).http_app()) as url:
        async with official_client(url) as client:
            result = await client.call_tool("find")
    assert (result.is_error, result.content[0].text) == (False, "not found")


async def test_a_context_that_another_client_has_is_refused(caplog):
    one = RequestContext()
    app = McpServer(served.swap, context=lambda owner: one).http_app(authenticate=served.by_token)
    with on_loopback(app) as url:
        async with official_client(url, "ada") as ada, official_client(url, "bo") as bo:
            await swap(ada, "diary")
            with pytest.raises(MCPError):
                await swap(bo, "b")
            assert (await swap(ada, "c"))["before"] == "diary"
    assert "another caller has" in caplog.text
