import asyncio
import json
import logging
import subprocess
from concurrent.futures import ThreadPoolExecutor

from behave import given, then, when

from ringfence import Agent, RequestContext, ToolCall, tool
from ringfence.documents import Documents
from ringfence.mcp import McpManager, McpServer
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from tests.mcp.support import HELLO, ROOT, SERVE, call, official_client, on_loopback, plain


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
