import asyncio
import json
import logging
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from behave import given, then, when

from ringfence import Agent, RequestContext, ToolCall, tool
from ringfence.documents import Documents
from ringfence.mcp import McpManager, McpServer
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from tests.mcp.hosted import hosted, oauth_app
from tests.mcp.support import (
    HELLO,
    ROOT,
    SERVE,
    call,
    names,
    official_client,
    on_loopback,
    plain,
    use,
)


@given("an MCP manager with one server, which is told who makes each call")
def manager_with_identity(context):
    context.manager = McpManager({"p": plain()}, meta=lambda ctx, server: {"owner": ctx.owner})
    context.add_cleanup(context.manager.close)


@when(
    "{count:d} loops of different owners, on {threads:d} threads, ask that MCP server who they are"
)
def ask_who(context, count, threads):
    model = ScriptedModel([ToolCall("mcp__p__who"), lambda request: request.messages[-1].content])
    agent = Agent(tools=[context.manager], model=model)

    async def loop(owner):
        async with RequestContext(owner=owner):
            return owner, json.loads((await agent.run("Who am I?")).output)

    async def share(first):
        return await asyncio.gather(*(loop(f"owner-{n}") for n in range(first, count, threads)))

    with ThreadPoolExecutor(threads) as pool:
        shares = pool.map(asyncio.run, map(share, range(threads)))
        context.heard = {owner: answer for each in shares for owner, answer in each}
    assert len(context.heard) == count


@then("each loop hears its own owner's name from the MCP server")
def hears_own_name(context):
    assert all(answer["meta"]["owner"] == owner for owner, answer in context.heard.items())


@then("one MCP server process answered them all")
def one_process(context):
    assert len({answer["pid"] for answer in context.heard.values()}) == 1


@given("an MCP server on HTTP with documents, and a tool that may be called once")
def server_with_documents(context):
    @tool(max_calls=1)
    def publish() -> str:
        return "published"

    server = McpServer([Documents(open_store("memory:")), publish])
    context.app = server.http_app(authenticate=lambda headers: headers["Authorization"])


@when("Ada and Bob connect to it {how}, and each creates a document")
def two_clients(context, how):
    logging.disable(logging.INFO)  # Three libraries log each request.
    context.add_cleanup(logging.disable, logging.NOTSET)
    mode = {"with sessions": "legacy", "without sessions": "auto"}[how]

    async def visit(url, name, together):
        async with official_client(url, name, mode) as client:
            await client.call_tool("create_document", {"title": "Notes", "content": f"by {name}"})
            await together.wait()
            return [await client.call_tool(n) for n in ("read_document", "publish", "publish")]

    async def both(url):
        together = asyncio.Barrier(2)
        return await asyncio.gather(visit(url, "ada", together), visit(url, "bob", together))

    with on_loopback(context.app) as url:
        context.visits = dict(zip(("ada", "bob"), asyncio.run(both(url)), strict=True))


@then("each MCP client reads back its own document")
def own_document(context):
    assert all(f"by {name}" in seen[0].content[0].text for name, seen in context.visits.items())


@then("each MCP client can call the limited tool once, and no more")
def own_limit(context):
    for _, first, second in context.visits.values():
        assert first.content[0].text == "published"
        assert second.is_error
        assert "skipped" in second.content[0].text


@when('{count:d} calls that each open a document are piped to "ringfence serve mcp"')
def pipe_calls(context, count):
    messages = [HELLO, *(call(n, "swap", document=f"doc-{n}") for n in range(count))]
    text = "".join(json.dumps(message) + "\n" for message in messages)
    command = [*SERVE, "tests.mcp.served:tools"]
    done = subprocess.run(command, input=text, cwd=ROOT, capture_output=True, text=True, check=True)
    context.sent = list(range(count))
    context.replies = [json.loads(line) for line in done.stdout.splitlines()[1:]]


@then("every piped call is answered, in order, before the server exits")
def all_answered(context):
    assert [reply["id"] for reply in context.replies] == context.sent


@then("each piped call finds the document that the one before it opened")
def in_order(context):
    found = [reply["result"]["structuredContent"]["before"] for reply in context.replies]
    assert found == [None, *(f"doc-{n}" for n in context.sent[:-1])]


@given("a hosted MCP server that wants OAuth, and lists other tools for each person")
def hosted_server(context):
    stack = ExitStack()
    context.add_cleanup(stack.close)
    context.host, context.pages = stack.enter_context(hosted()), {}
    manager = McpManager(
        {"h": {"url": context.host.url}},
        oauth=oauth_app(open_store("memory:")),
        sign_in=lambda ctx, server, url: context.pages.update({ctx.owner: url}),
        meta=lambda ctx, server: {"owner": ctx.owner},
    )
    context.manager = stack.enter_context(manager)


@when("Ada and Bob each sign in to it through one MCP manager")
def both_sign_in(context):
    async def sign_in(owner):
        async with RequestContext(owner=owner) as ctx:
            assert await context.manager.get_tools(ctx) == ()
            back = await context.host.browse(context.pages[owner], owner)
            await context.manager.finish_sign_in(ctx, back)
            return await names(context.manager, ctx)

    context.listed = {owner: asyncio.run(sign_in(owner)) for owner in ("ada", "bob")}


@when("their MCP tokens expire, and each makes {count:d} calls at once")
def race_a_refresh(context, count):
    async def who(owner):
        async with RequestContext(owner=owner) as ctx:
            return json.loads(await use(context.manager, ctx, "mcp__h__who"))

    async def race():
        return await asyncio.gather(*map(who, context.callers))

    context.host.access.clear()
    context.callers = ["ada", "bob"] * count
    context.answers = asyncio.run(race())


@then("each owner has their own MCP tools")
def own_tools(context):
    assert context.listed == {o: ["who", "write", f"only_{o}"] for o in ("ada", "bob")}


@then("every MCP call carried its own owner's token")
def own_tokens(context):
    assert context.answers == [[owner, owner] for owner in context.callers]


@then("each owner's MCP token was refreshed once")
def refreshed_once(context):
    assert sorted(context.host.refreshed) == ["ada", "bob"]
