"""Servers as they are hosted: behind gateways, with a key for each owner, and with quirks."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import asynccontextmanager
from time import perf_counter

import pytest
from mcp import types
from mcp.server import MCPServer, Server
from mcp.shared.exceptions import UrlElicitationRequiredError
from starlette.responses import JSONResponse, Response

from ringfence import Agent, RequestContext, Tool, ToolCall, ToolError, current_context
from ringfence.errors import LimitError
from ringfence.mcp import McpManager, McpServer
from ringfence.mcp.client import connection, listing, owners, sign_in, toolset
from ringfence.models import Image, ScriptedModel
from tests.mcp import served
from tests.mcp.support import names, on_loopback, plain, sessions_only, until, use

PAGE = "https://accounts.example/connect?for="
OBJECT = {"type": "object"}


def token(ctx, server):
    return {"Authorization": f"Bearer key-{ctx.owner}"}


class Gateway:
    """Answers a method with the replies that are queued for it, and then lets it through."""

    def __init__(self, app=None):
        self.app = app or McpServer(served.echo).http_app()
        self.queued, self.seen = {}, Counter()

    async def __call__(self, scope, receive, send):
        if scope.get("method") != "POST":
            return await self.app(scope, receive, send)
        unread = [await receive()]
        while unread[-1].get("more_body"):
            unread.append(await receive())
        self.last = message = json.loads(b"".join(part["body"] for part in unread))
        self.seen[message.get("method")] += 1

        async def replay():
            return unread.pop(0) if unread else await receive()

        reply = (self.queued.get(message.get("method")) or [self.app]).pop(0)
        if isinstance(reply, dict):
            reply = JSONResponse({"jsonrpc": "2.0", "id": message["id"], **reply})
        return await reply(scope, replay, send)


def status(code, **headers):
    return Response("<h1>secret</h1>", code, {k.replace("_", "-"): v for k, v in headers.items()})


@asynccontextmanager
async def managed(app, entry=None, **options):
    with on_loopback(app) as url:
        async with McpManager({"p": {"url": url, **(entry or {})}}, **options) as manager:
            yield manager


async def echo(manager, owner="ada"):
    return await use(manager, RequestContext(owner=owner), "mcp__p__echo", text="x")


@pytest.mark.parametrize("wrap", [lambda app: app, sessions_only], ids=["2026", "2025"])
async def test_a_failed_call_keeps_its_status_and_is_not_repeated(wrap):
    gateway = Gateway()
    scope = 'Bearer error="insufficient_scope", scope="files:write"'
    crash = {"jsonrpc": "2.0", "id": None, "error": {"code": -32603, "message": "Disk full"}}
    cases = [
        (status(401), r"nothing ran: Unauthorized \(HTTP 401\)"),
        (status(403, www_authenticate=scope), r"nothing ran.*403.*scope files:write"),
        (status(429), r"nothing ran: Too Many Requests \(HTTP 429\)"),
        (status(400), r"nothing ran: Bad Request \(HTTP 400\)"),
        (status(405), r"nothing ran: Method Not Allowed \(HTTP 405\)"),
        (status(504), r"HTTP 504\); outcome unknown"),
        (JSONResponse(crash, 500), r"Disk full \(HTTP 500\); outcome unknown"),
        (status(503, retry_after="0.01"), "HTTP 503.*outcome unknown"),
    ]
    async with managed(wrap(gateway)) as manager:
        for reply, why in cases:
            gateway.queued["tools/call"] = [reply]
            with pytest.raises(ToolError, match=why) as caught:
                await echo(manager)
            assert "secret" not in str(caught.value)
        assert await echo(manager) == "x"
    assert gateway.seen["tools/call"] == len(cases) + 1


@pytest.mark.parametrize("wrap", [lambda app: app, sessions_only], ids=["2026", "2025"])
async def test_an_odd_part_of_a_result_does_not_lose_the_rest(wrap):
    gateway, text = Gateway(), {"type": "text", "text": "a"}
    cases = [
        ({"structuredContent": {"n": 1}}, '{"n":1}'),
        ({"content": [text, {"type": "video"}]}, "a\n[unknown content, not shown]"),
        ({"content": [{"type": "image", "data": ""}, text]}, "[unknown content, not shown]\na"),
    ]
    async with managed(wrap(gateway)) as manager:
        for result, shown in cases:
            gateway.queued["tools/call"] = [{"result": {"resultType": "complete", **result}}]
            assert await echo(manager) == shown


async def test_retry_after_is_waited_for_if_short_and_holds_back_only_that_owner_if_long():
    gateway = Gateway()
    gateway.queued["server/discover"] = [status(429, retry_after="0.01")]
    gateway.queued["initialize"] = [status(429, retry_after="0.01")]
    async with managed(gateway, headers=token) as manager:
        assert not manager.failures
        gateway.queued["tools/call"] = [status(429, retry_after="0.2")]
        began = perf_counter()
        assert await echo(manager) == "x"
        assert perf_counter() - began >= 0.2
        gateway.queued["tools/call"] = [status(429, retry_after="0.001")] * 4
        with pytest.raises(ToolError, match="429"):
            await echo(manager)
        gateway.queued["tools/call"] = [status(429, retry_after="120")]
        for _ in range(2):
            with pytest.raises(ToolError, match=r"nothing ran.*wait of 120 s"):
                await echo(manager)
        assert await echo(manager, "bo") == "x"
    assert gateway.seen["tools/call"] == 2 + 4 + 1 + 1


@pytest.mark.parametrize(
    "reply",
    [status(429, retry_after="20"), status(502), {"error": {"code": -32603, "message": "Busy"}}],
)
async def test_a_list_is_kept_while_the_server_fails_to_give_another(reply):
    gateway, ctx = Gateway(), RequestContext()
    async with managed(gateway) as manager:
        gateway.queued["tools/list"] = [reply]
        assert await names(manager, ctx) == await names(manager, ctx) == ["echo"]
        assert "keeps its last list" in manager.failures["p"]
    assert gateway.seen["tools/list"] == 2


async def test_a_list_is_not_kept_for_ever_nor_once_access_is_withdrawn(monkeypatch):
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    gateway, ctx = Gateway(), RequestContext()
    async with managed(gateway) as manager:
        gateway.queued["tools/list"] = [status(403)]
        assert [await names(manager, ctx) for _ in range(2)] == [[], ["echo"]]
        monkeypatch.setattr(connection, "KEEP_SECONDS", 0)
        gateway.queued["tools/list"] = [status(502)]
        assert await names(manager, ctx) == []


class PerOwner:
    async def get_tools(self, ctx):
        return [Tool(served.swap, name=f"only_{ctx.owner}"), served.echo]


@pytest.mark.parametrize("wrap", [lambda app: app, sessions_only], ids=["2026", "2025"])
@pytest.mark.parametrize("guest", [None, "guest"], ids=["closed", "open"])
async def test_each_owner_lists_with_their_own_key(wrap, guest, caplog, monkeypatch):
    monkeypatch.setattr(owners, "MAX_OWNERS", 4)

    async def turn(owner):
        ctx = RequestContext(owner=owner)
        assert await names(manager, ctx) == [f"only_{owner}", "echo"]
        return json.loads(await use(manager, ctx, f"mcp__p__only_{owner}", document="a"))["owner"]

    app = McpServer(PerOwner()).http_app(authenticate=lambda h: served.by_token(h) or guest)
    async with managed(wrap(app), headers=token, max_connections=2) as manager:
        people = [f"u{n}" for n in range(6)]
        assert await asyncio.gather(*map(turn, people)) == people
        assert len(manager._servers[0].links) <= 3
        assert len(manager._owners[manager._servers[0]]._table) == 4
        assert not manager.failures
    assert not [record for record in caplog.records if record.name == "ringfence"]


async def test_a_session_that_is_refused_to_an_owner_gives_way_to_their_own():
    gateway = Gateway()
    async with managed(sessions_only(gateway), headers=token) as manager:
        gateway.queued["tools/list"] = [status(403)]
        assert await echo(manager) == "x"
    assert gateway.seen["initialize"] == 2


async def test_an_owner_whose_link_is_busy_keeps_it():
    started, finish = threading.Event(), threading.Event()

    def slow():
        started.set()
        return finish.wait(30)

    app = McpServer([slow, served.echo]).http_app(authenticate=served.by_token)
    async with managed(app, headers=token, max_connections=1) as manager:
        await echo(manager, "bo")
        call = asyncio.create_task(use(manager, RequestContext(owner="ada"), "mcp__p__slow"))
        await until(started.is_set)
        manager._servers[0].timeout = 0.01
        with pytest.raises(ToolError, match=r"nothing ran.*max_connections"):
            await echo(manager, "bo")
        with pytest.raises(LimitError, match="max_connections"):
            await echo(manager, "cy")
        finish.set()
        assert await call == "true"


async def test_an_owner_without_a_key_fails_only_the_call_that_needs_one():
    def key(ctx, server):
        raise KeyError("secret")

    async with managed(Gateway(), headers=key) as manager:
        assert await names(manager, RequestContext()) == ["echo"]
        with pytest.raises(KeyError):
            await echo(manager)
    async with managed(status(401), headers=key) as manager:
        assert await names(manager, RequestContext()) == []
        assert "headers= failed with KeyError" in manager.failures["p"]
    async with managed(status(401), {"perRequest": True}, headers=key) as manager:
        with pytest.raises(KeyError):
            await names(manager, RequestContext())


async def test_owners_who_meet_one_failure_share_no_exception(tmp_path):
    async def fail(owner):
        with pytest.raises(ToolError) as caught:
            await tool.invoke(RequestContext(owner=owner))
        chain = [caught.value]
        while link := chain[-1].__cause__ or chain[-1].__context__:
            chain.append(link)
        return chain

    (tmp_path / "home").mkdir()
    async with McpManager({"p": plain(cwd=tmp_path / "home")}) as manager:
        tool, *_ = await manager.get_tools(RequestContext())
        (tmp_path / "home").rmdir()
        with pytest.raises(ToolError):
            await use(manager, RequestContext(), "mcp__p__die", text=str(tmp_path / "log"))
        errors = [e for chain in await asyncio.gather(*map(fail, "abc")) for e in chain]
    assert len(set(map(id, errors))) == len(errors) >= 6


async def test_a_password_in_the_url_is_sent_and_we_give_our_name():
    gateway = Gateway(McpServer(served.echo).http_app(authenticate=lambda h: h["authorization"]))
    with on_loopback(gateway) as url:
        async with McpManager({"p": {"url": url.replace("//", "//ada:pw@")}}) as manager:
            assert await echo(manager) == "x"
    assert (
        gateway.last["params"]["_meta"]["io.modelcontextprotocol/clientInfo"]["name"] == "ringfence"
    )


def page(*tools, **more):
    tools = [{"name": t, "inputSchema": OBJECT} if isinstance(t, str) else t for t in tools]
    modern = {"resultType": "complete", "ttlMs": 60_000, "cacheScope": "public"}
    return {"result": {"tools": tools, **modern, **more}}


@pytest.mark.parametrize("wrap", [lambda app: app, sessions_only], ids=["2026", "2025"])
async def test_a_tool_with_an_odd_definition_is_skipped_alone_and_named(wrap, caplog):
    odd = [
        {"name": "none"},
        {"name": "text", "inputSchema": "object"},
        {"name": "array", "inputSchema": {"type": "array"}},
        {"name": "fields", "inputSchema": {**OBJECT, "properties": []}},
        {"name": "output", "inputSchema": OBJECT, "outputSchema": 7},
        None,
    ]
    hidden = {"name": "app", "inputSchema": OBJECT, "_meta": {"ui": {"visibility": ["app"]}}}
    both = {**hidden, "name": "both", "_meta": {"ui": {"visibility": ["model", "app"]}}}
    gateway = Gateway()
    gateway.queued["tools/list"] = [page("good", *odd, hidden, both)]
    async with managed(wrap(gateway)) as manager:
        assert await names(manager, RequestContext()) == ["good", "both"]
    assert len(caplog.messages) == len(odd)
    assert all(f"tool {tool and tool['name']!r} is skipped" in caplog.text for tool in odd)


@pytest.mark.parametrize(
    ("rest", "listed"),
    [
        ([page("b", nextCursor=""), page("c")], ["a", "b", "c"]),
        ([page("a", nextCursor="")], ["a"]),
        ([{"error": {"code": -32602, "message": "Bad cursor"}}], ["a"]),
    ],
    ids=["more", "again", "refused"],
)
async def test_an_empty_cursor_is_followed_as_far_as_it_leads(rest, listed):
    gateway = Gateway()
    gateway.queued["tools/list"] = [page("a", nextCursor=""), *rest]
    async with managed(gateway) as manager:
        assert await names(manager, RequestContext()) == listed
    assert gateway.last["params"]["cursor"] == ""


def notes_server():
    server = MCPServer("notes", instructions="Search before you write.")

    @server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
    def search(uri: str = "notes://open"):
        return types.ResourceLink(name="note", uri=uri)

    @server.tool()
    def wipe() -> str:
        return "wiped"

    @server.resource("notes://{name}")
    def note(name: str) -> str:
        return f"The {name} note."

    return server


async def test_instructions_annotations_and_links_are_put_to_use(monkeypatch):
    reader, seen = "mcp__p__read_linked_resource", []

    def step(call):
        return lambda request: (seen.append(request), call)[1]

    steps = [
        [ToolCall("mcp__p__search"), ToolCall("mcp__p__wipe")],
        [ToolCall(reader, {"uri": uri}) for uri in ("notes://open", "notes://private")],
        "done",
    ]
    limits = {"*": {"needs_approval": lambda hints: hints["destructiveHint"]}}
    async with managed(notes_server().streamable_http_app(), limits=limits) as manager:
        agent = Agent("Be brief.", tools=[manager], model=ScriptedModel(list(map(step, steps))))
        result = await agent.run("go", ctx=(ctx := RequestContext(owner="ada")))
        assert await names(manager, RequestContext(owner="bo")) == ["search", "wipe"]
        monkeypatch.setattr(toolset, "MAX_LINKS", 1)
        await use(manager, ctx, "mcp__p__search", uri="notes://next")
        with pytest.raises(ToolError, match="No recent result"):
            await use(manager, ctx, reader, uri="notes://open")
    link, wipe, note, other = (m.content for m in result.messages if m.role == "tool")
    assert (reader in link, "denied" in wipe, note) == (True, True, "The open note.")
    assert "No recent result" in other
    assert [len(request.tools) for request in seen] == [2, 3, 3]
    assert all(request.instructions.count("Search before you write.") == 1 for request in seen)


async def test_a_remote_tools_picture_reaches_the_model():
    picture = Image.load(b"\x89PNG")
    model = ScriptedModel([ToolCall("mcp__p__shot"), "done"])
    async with managed(McpServer(Tool(lambda: ["Look.", picture], name="shot")).http_app()) as m:
        result = await Agent(tools=[m], model=model).run("go", ctx=RequestContext())
    assert result.messages[2].images == (picture,)


@pytest.mark.parametrize("entry", [{"type": "sse"}, {}], ids=["named", "found"])
async def test_a_server_on_the_oldest_transport(entry):
    gateway = Gateway(notes_server().sse_app(sse_path="/mcp"))
    async with managed(gateway, entry) as manager:
        gateway.queued["tools/call"] = [status(502)]
        with pytest.raises(ToolError, match="HTTP 502"):
            await use(manager, RequestContext(), "mcp__p__wipe")
        assert await use(manager, RequestContext(), "mcp__p__wipe") == "wiped"
    async with managed(status(404), entry) as manager:
        assert "HTTP 404" in manager.failures["p"]


class Accounts:
    """Its tools need an account to be connected first, and each says so in another way."""

    def __init__(self):
        self.connected, self.page, self.guards_list = set(), PAGE, False
        self.server = Server(
            "accounts",
            get_tool_input_schema=lambda name: None,
            on_list_tools=self.list_tools,
            on_call_tool=self.call_tool,
        )

    def ask(self, owner):
        return types.ElicitRequestURLParams(
            message="Connect.", url=self.page + owner, elicitation_id="1"
        )

    async def list_tools(self, request, params):
        if self.guards_list and not self.connected:
            raise UrlElicitationRequiredError([self.ask("list")])
        ways = ("error", "input", "request")
        return types.ListToolsResult(tools=[types.Tool(name=n, input_schema=OBJECT) for n in ways])

    async def call_tool(self, request, params):
        owner = request.meta["owner"]
        if params.name == "error" and owner not in self.connected:
            raise UrlElicitationRequiredError([self.ask(owner)])
        if params.name == "input" and not params.input_responses:
            asked = {"a": types.ElicitRequest(params=self.ask(owner))}
            return types.InputRequiredResult(input_requests=asked)
        text = "ran"
        if params.name == "request":
            try:
                await request.session.elicit_url(
                    "Connect.", self.page + owner, "1", request.request_id
                )
            except Exception:
                text = "gave up"
        return types.CallToolResult(content=[types.TextContent(text=text)])

    def managed(self, way, **options):
        app = self.server.streamable_http_app()
        app = sessions_only(app) if way == "request" else app
        return managed(app, meta=lambda ctx, _: {"owner": ctx.owner}, **options)


@pytest.mark.parametrize("way", ["error", "input", "request"])
async def test_a_connect_your_account_page_reaches_the_application_as_its_owners(way):
    accounts, pages, loop = Accounts(), [], asyncio.get_running_loop()

    def show(ctx, server, url):
        assert (current_context(), asyncio.get_running_loop()) == (ctx, loop)
        pages.append((ctx.owner, server, url))
        accounts.connected |= {ctx.owner} & {"ada"}
        return ctx.owner == "ada"

    async def call(ctx):
        try:
            return await use(manager, ctx, f"mcp__p__{way}")
        except ToolError as error:
            return str(error)

    async with accounts.managed(way, sign_in=show) as manager:
        bo = RequestContext(owner="bo")
        ran, *refused = await asyncio.gather(*map(call, [RequestContext(owner="ada"), bo, bo]))
    assert sorted(pages) == [("ada", "p", f"{PAGE}ada"), ("bo", "p", f"{PAGE}bo")]
    assert ran == "ran"
    assert all("needs the user to sign in" in text and PAGE not in text for text in refused)


@pytest.mark.parametrize("way", ["error", "input"])
async def test_without_sign_in_the_error_holds_the_page_if_it_is_a_web_page(way):
    accounts, ctx = Accounts(), RequestContext(owner="ada")
    async with accounts.managed(way) as manager:
        with pytest.raises(ToolError, match=r"open https://accounts.example/connect\?for=ada "):
            await use(manager, ctx, f"mcp__p__{way}")
        accounts.page = "javascript:"
        with pytest.raises(ToolError, match="answered with an error") as caught:
            await use(manager, ctx, f"mcp__p__{way}")
    assert "javascript" not in str(caught.value)


async def test_a_page_that_guards_the_list_is_shown_and_shown_again_later(monkeypatch):
    monkeypatch.setattr(listing, "LIST_SECONDS", 0)
    accounts, ctx, pages = Accounts(), RequestContext(owner="ada"), []
    accounts.guards_list = True
    async with accounts.managed("list") as manager:
        assert f"Sign in at {PAGE}list" in manager.failures["p"]

    def show(ctx, server, url):
        pages.append(url)
        accounts.connected = set(pages[1:])
        return len(pages) == 2

    async with accounts.managed("list", sign_in=show) as manager:
        assert await names(manager, ctx) == await names(manager, ctx) == []
        monkeypatch.setattr(sign_in, "REMIND_SECONDS", 0)
        assert len(await names(manager, ctx)) == 3
    assert pages == [f"{PAGE}list"] * 2


@pytest.mark.parametrize("own", [True, False])
async def test_on_stdio_a_page_is_shown_only_if_the_server_has_one_owner(own, caplog):
    pages, ctx = [], RequestContext(owner="ada")
    servers = {"p": plain(perRequest=own)}
    async with McpManager(servers, sign_in=lambda *told: pages.append(told[2]) or True) as manager:
        assert await use(manager, ctx, "mcp__p__echo", text=PAGE) == ("accept" if own else "error")
    assert pages == [PAGE] * own
    assert ("perRequest" in caplog.text) is not own
