"""The manager against other people's servers, and over HTTP."""

import asyncio
import json
import re
import socket
import sys
import threading
from collections import Counter
from contextlib import nullcontext
from urllib.parse import urlsplit

import pytest
from starlette.responses import JSONResponse

from ringfence import Agent, RequestContext, ToolCall, ToolError
from ringfence.errors import UsageError
from ringfence.mcp import McpManager, McpServer
from ringfence.models import Image, ScriptedModel
from tests.mcp import served
from tests.mcp.peer import Peer
from tests.mcp.support import HERE, on_loopback, reference_server, sessions_only, until, use


def token(ctx, server):
    return {"Authorization": f"Bearer key-{ctx.owner}"}


async def test_the_reference_servers(tmp_path, monkeypatch):
    monkeypatch.setenv("PARENT_SECRET", "1")
    (tmp_path / "open").mkdir()
    servers = {
        "all": {**reference_server("everything"), "env": {"GIVEN": "yes"}},
        "files": reference_server("filesystem", tmp_path / "open"),
    }
    async with McpManager(servers) as manager, RequestContext() as ctx:

        async def ask(tool, **arguments):
            return await use(manager, ctx, f"mcp__{tool}", **arguments)

        assert "5" in await ask("all__get-sum", a=2, b=3)
        assert [type(part) for part in await ask("all__get-tiny-image")] == [str, Image, str]
        uri = re.search(r"(\S+/text/\d+)\]", await ask("all__get-resource-links"))[1]
        assert "plaintext" in await ask("all__read_linked_resource", uri=uri)
        assert "plaintext" in await ask("all__get-resource-reference")
        assert "base64 blob" in await ask("all__get-resource-reference", resourceType="Blob")
        environment = json.loads(await ask("all__get-env"))
        assert ("GIVEN" in environment, "PARENT_SECRET" in environment) == (True, False)

        path, text = tmp_path / "open/note.txt", "line é\n" * 150_000
        await ask("files__write_file", path=str(path), content=text)
        assert await ask("files__read_text_file", path=str(path)) == path.read_text() == text
        with pytest.raises(ToolError, match="ENOENT"):
            await ask("files__read_text_file", path=str(tmp_path / "open/absent.txt"))

        async def loop(owner):
            async with RequestContext(owner=owner):
                return (await agent.run(owner)).output

        steps = [
            lambda request: ToolCall("mcp__all__echo", {"message": request.messages[0].content}),
            lambda request: request.messages[-1].content,
        ]
        agent = Agent(tools=[manager], model=ScriptedModel(steps))
        answers = await asyncio.gather(*(loop(f"owner-{n}") for n in range(200)))
        assert answers == [f"Echo: owner-{n}" for n in range(200)]


@pytest.mark.parametrize("wrap", [lambda app: app, sessions_only], ids=["2026", "2025"])
async def test_each_call_carries_its_own_identity_and_never_the_openers(wrap):
    peer, seen = Peer(), []
    inner = wrap(peer.app())

    async def app(scope, receive, send):
        seen.append(dict(scope.get("headers", ())).get(b"authorization"))
        await inner(scope, receive, send)

    async def call(owner):
        facts = json.loads(await use(manager, RequestContext(owner=owner), "mcp__p__who"))
        assert "cookie" not in facts["headers"]
        return facts["headers"]["authorization"], facts["meta"]["owner"]

    with on_loopback(app) as url:
        servers = {"p": {"url": url, "headers": {"authorization": "Bearer app"}}}
        manager = McpManager(servers, headers=token, meta=lambda ctx, _: {"owner": ctx.owner})
        owners = [f"u{n}" for n in range(20)]
        answers = await asyncio.gather(*map(call, owners))
        with pytest.raises(UsageError, match="header 'Authorization'"):
            await call("ada\r\nX-Admin: 1")
        await manager.aclose()
    assert answers == [(f"Bearer key-{owner}", owner) for owner in owners]
    # A list and a call for each owner. All else is sent with the config's key.
    theirs = Counter(each.decode() for each in seen if each and each != b"Bearer app")
    assert theirs == {f"Bearer key-{owner}": 2 for owner in owners}


async def test_a_link_remade_by_a_call_is_not_opened_as_that_caller():
    peer, seen = Peer(), []
    inner = peer.app()

    async def app(scope, receive, send):
        seen.append(dict(scope.get("headers", ())).get(b"authorization"))
        await inner(scope, receive, send)

    with on_loopback(app) as url, McpManager({"p": {"url": url}}, headers=token) as manager:
        ctx = RequestContext(owner="ada")
        who, *_ = await manager.get_tools(ctx)
        (link,) = manager._servers[0].links
        link.alive = False
        seen.clear()
        await who.invoke(ctx)
    assert list(filter(None, seen)) == [b"Bearer key-ada"]


@pytest.mark.parametrize("listen", [True, False])
async def test_a_list_changed_by_a_call_shows_at_once_though_no_notice_has_come(listen):
    with on_loopback(Peer(listen=listen).app()) as url, McpManager({"p": {"url": url}}) as manager:
        ctx = RequestContext()
        await use(manager, ctx, "mcp__p__grow_quietly", name="new")
        assert (await manager.get_tools(ctx))[-1].name == "mcp__p__new"


async def test_a_list_changed_by_another_client_shows_even_after_notices_stop():
    async def has(name):
        return (await manager.get_tools(ctx))[-1].name == f"mcp__p__{name}"

    peer, ctx = Peer(), RequestContext()
    with on_loopback(peer.app()) as url, McpManager({"p": {"url": url}}) as manager:
        await manager.get_tools(ctx)
        assert len(peer.listed_with) == 1
        async with McpManager({"p": {"url": url}}) as other:
            await use(other, ctx, "mcp__p__grow", name="one")
            await until(lambda: has("one"))
            await use(other, ctx, "mcp__p__hang_up")
            await use(other, ctx, "mcp__p__grow", name="two")
            await until(lambda: has("two"))


async def test_a_2026_server_on_stdio():
    servers = {"p": {"command": sys.executable, "args": [HERE / "peer.py"]}}
    async with McpManager(servers, connect_timeout=120) as manager:  # The SDK imports slowly.
        ctx = RequestContext()
        assert "2026" in await use(manager, ctx, "mcp__p__grow", name="new")
        assert (await manager.get_tools(ctx))[-1].name == "mcp__p__new"


async def test_a_forgotten_session_is_replaced_and_a_server_that_is_down_is_reported():
    def app():
        return sessions_only(McpServer(served.echo).http_app())

    ctx = RequestContext()
    with on_loopback(app()) as url:
        manager = McpManager({"p": {"url": f"{url}?key=secret"}})
        (echo,) = await manager.get_tools(ctx)
    port = urlsplit(url).port
    with on_loopback(app(), port):
        assert await echo.invoke(ctx, {"text": "again"}) == "again"
    with socket.socket() as keeper:  # Bound but not listening: the port stays ours, and refuses.
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", port))
        with pytest.raises(ToolError, match="The MCP server p"):
            await echo.invoke(ctx, {"text": "down"})
        assert await manager.get_tools(ctx) == (echo,)
    assert "ConnectError" in manager.failures["p"]
    assert "secret" not in manager.failures["p"]
    await manager.aclose()


@pytest.mark.parametrize(
    ("why", "renewed"),
    [("No valid session ID provided", True), ("Server not initialized", True), ("Bad key", False)],
)
async def test_a_session_that_is_forgotten_with_a_400_is_replaced(why, renewed):
    """The reference servers answer so after a restart, although the protocol asks for a 404."""
    inner, seen, lost = sessions_only(McpServer(served.echo).http_app()), set(), set()
    refusal = {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": why}}

    async def app(scope, receive, send):
        if session := dict(scope.get("headers", ())).get(b"mcp-session-id"):
            seen.add(session)
        await (JSONResponse(refusal, 400) if session in lost else inner)(scope, receive, send)

    with on_loopback(app) as url, McpManager({"p": {"url": url}}) as manager:
        lost |= seen
        with nullcontext() if renewed else pytest.raises(ToolError, match=why):
            assert await use(manager, RequestContext(), "mcp__p__echo", text="x") == "x"
    assert len(seen) == 1 + renewed


async def test_one_calls_broken_stream_does_not_fail_anothers():
    started, finish = threading.Event(), threading.Event()

    def slow():
        started.set()
        return finish.wait(30)

    inner = McpServer([slow, served.echo]).http_app()

    async def app(scope, receive, send):
        if (b"mcp-name", b"echo") not in scope.get("headers", ()):
            return await inner(scope, receive, send)
        kind = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": kind})
        return await send({"type": "http.response.body"})

    with on_loopback(app) as url, McpManager({"p": {"url": url}}) as manager:
        other = asyncio.create_task(use(manager, RequestContext(), "mcp__p__slow"))
        await until(started.is_set)
        with pytest.raises(ToolError, match="outcome unknown"):
            await use(manager, RequestContext(), "mcp__p__echo", text="x")
        finish.set()
        assert await other == "true"
        await until(lambda: not manager._servers[0].links)


async def test_a_per_request_connection_has_its_own_session_and_credentials():
    async def swap(ctx, document):
        return json.loads(await use(manager, ctx, "mcp__p__swap", document=document))

    with on_loopback(McpServer(served.swap).http_app(authenticate=served.by_token)) as url:
        async with McpManager({"p": {"url": url, "perRequest": True}}, headers=token) as manager:
            one, two = RequestContext(owner="ada"), RequestContext(owner="ada")
            await swap(one, "a")
            assert await swap(two, "b") == {"owner": "ada", "before": None}
            assert await swap(one, "c") == {"owner": "ada", "before": "a"}
        async with McpManager({"p": {"url": url}}) as anonymous:
            assert "missing or wrong (HTTP 401)" in anonymous.failures["p"]
