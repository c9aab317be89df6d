"""The kinds of state, and the ways to cross, of `test_matrix.py`. Workers import this module."""

import asyncio
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from ringfence import (
    Agent,
    Budget,
    ContextExecutor,
    PromptCache,
    RequestContext,
    RequestVar,
    RunRegistry,
    ToolCall,
    cached_prompt,
    carry,
    current_context,
    fan_out,
    isolated,
    tool,
)
from ringfence.durable import DurableRuns
from ringfence.errors import ModelError, RingfenceError
from ringfence.integrations.jobs import job
from ringfence.integrations.web import ASGIMiddleware, WSGIMiddleware
from ringfence.models import OpenAIModel, ScriptedModel
from ringfence.store import open_store

OWNERS = ("ada", "bo")
tenant = RequestVar("tenant", portable=True)
secret = RequestVar("secret")  # The owner's key, and the server that echoes it.
cache = PromptCache()


def request_of(url, owner):
    return RequestContext(
        owner=owner,
        document=owner,
        model=f"ollama:{owner}",
        prompt_cache=cache,
        budget=Budget(max_tool_calls=100 + 100 * OWNERS.index(owner)),
        values={tenant: owner, secret: (owner, url)},
    )


@dataclass(frozen=True)
class Name:
    text: str = field(compare=False)  # So that all names are equal.


@cached_prompt
def greeting(name):
    return name.text


@cached_prompt
def broken():
    raise ModelError("down")


@tool(max_calls=1)
async def once(ctx: RequestContext) -> str:
    return OWNERS[(ctx.remaining.max_tool_calls - 1) // 100]


def own_model(ctx):
    key, url = secret.get()
    return OpenAIModel("echo", base_url=url, api_key=key, max_retries=0)


keyed = Agent(model=own_model)
failing = Agent(instructions=lambda ctx: broken(), model=lambda ctx: ScriptedModel(["Hi"]))
limited = Agent(tools=[once], model=lambda ctx: ScriptedModel([ToolCall("once"), "Done"]))


def error_of(ctx):
    try:
        failing.run_sync(ctx.owner)
    except ModelError as error:
        return error.result.messages[0].content


# Each gives the name of the owner whose state it finds. A new kind joins by adding a line.
KINDS = {
    "Variable": lambda ctx: tenant.get(),
    "Document": lambda ctx: ctx.document,
    "Model": lambda ctx: ctx.model.removeprefix("ollama:"),
    "Key": lambda ctx: keyed.run_sync("Whose key is this?").output,
    "Cache": lambda ctx: greeting(Name(ctx.owner)),
    "Limit": lambda ctx: limited.run_sync("Go").messages[2].content,
    "Error": error_of,
}


def look() -> str:
    """What the far side finds of each kind. It then leaves a mess for whoever comes next."""
    found = {}
    for kind, read in KINDS.items():
        try:
            found[kind] = read(current_context())
        except RingfenceError:
            found[kind] = "error"
    if ctx := current_context(required=False):
        tenant.set("litter")
        ctx.document = ctx.model = "litter"
    return json.dumps(found)


@job
def look_in_a_job(ctx):
    return look()


def looking_agent():
    def answer(request):
        return request.messages[-1].content

    return Agent(tools=[look], model=lambda ctx: ScriptedModel([ToolCall("look"), answer]))


# A way takes `request(owner)`, sends each owner across in turn, and gives what each found there.


def in_turn(request, cross):
    found = []
    for owner in OWNERS:
        with request(owner):
            found.append(cross())
    return found


def task(request):
    async def there():
        return look()

    async def visit(owner):
        with request(owner):
            return await asyncio.create_task(there())

    async def both():
        return await asyncio.gather(*map(visit, OWNERS))

    return asyncio.run(both())


def pool(make, wrap=lambda fn: fn):
    def way(request):
        with make() as workers:
            return in_turn(request, lambda: workers.submit(wrap(look)).result(60))

    return way


def processes(method):
    return partial(ProcessPoolExecutor, 1, multiprocessing.get_context(method))


def with_snapshot(fn):
    return partial(look_in_a_job, current_context().snapshot())


def generator(request):
    @isolated
    def steps(owner):
        with request(owner):
            yield
            yield look()

    return list(zip(*map(steps, OWNERS), strict=True))[1]


def batch(request):
    def cross():
        with fan_out(lambda ctx, item: look(), [1]) as items:
            return next(items).value

    return in_turn(request, cross)


def single_fork(request):
    fork = multiprocessing.get_context("fork")
    box = fork.SimpleQueue()

    def cross():
        child = fork.Process(target=lambda: box.put(look()))
        child.start()
        child.join(60)
        child.kill()
        return None if box.empty() else box.get()

    return in_turn(request, cross)


def registry(request):
    async def both():
        async with RunRegistry() as runs:
            handles = in_turn(request, lambda: runs.start(looking_agent(), "Look"))
            return [(await handle.result()).output for handle in handles]

    return asyncio.run(both())


def durable(request):
    def context(saved):
        return RequestContext.restore(saved, prompt_cache=cache)

    runs = DurableRuns(open_store("memory:"), [agent := looking_agent()], context=context).sync
    ids = in_turn(request, lambda: runs.start(current_context(), agent, "Look").id)
    with runs:
        askers = (RequestContext(owner=owner) for owner in OWNERS)
        return [runs.wait(*asked).result.output for asked in zip(askers, ids, strict=True)]


def celery(request):
    from tests.integrations.test_celery import define, new_app, work

    with new_app() as app:
        in_turn(request, define(app, lambda: app.seen.append(look())).delay)
        work(app)
        return app.seen


def asgi(request):
    import httpx

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": look().encode()})

    async def both():
        served = httpx.ASGITransport(ASGIMiddleware(app, context=lambda s: request(s["path"][1:])))
        async with httpx.AsyncClient(transport=served, base_url="http://app") as client:
            return [(await client.get(f"/{owner}")).text for owner in OWNERS]

    return asyncio.run(both())


def wsgi(request):
    def app(environ, start_response):
        yield look()

    served = WSGIMiddleware(app, context=lambda environ: request(environ["REMOTE_USER"]))
    bodies = [served({"REMOTE_USER": owner}, None) for owner in OWNERS]
    found = [next(iter(body)) for body in bodies]
    for body in bodies:
        body.close()
    return found


def mcp(request):
    from ringfence.mcp import McpServer
    from tests.mcp.support import official_client, on_loopback

    async def visit(url, owner):
        async with official_client(url, owner) as client:
            return (await client.call_tool("look", {})).content[0].text

    server = McpServer([look], context=request)
    app = server.http_app(authenticate=lambda headers: headers["authorization"].partition("-")[2])
    with on_loopback(app) as url:
        return [asyncio.run(visit(url, owner)) for owner in OWNERS]


def a2a(request):
    from ringfence.a2a import A2aApp
    from tests.a2a.wire import bearer, client, send, served

    async def both():
        found = []
        async with served(A2aApp(looking_agent(), authenticate=bearer, context=request)) as url:
            for owner in OWNERS:
                async with client(url, owner) as caller:
                    found.append((await send(caller, "Look")).artifacts[0].parts[0].text)
        return found

    return asyncio.run(both())


threads = partial(ThreadPoolExecutor, 1)
# Each with the kinds that raise an error there. A new way joins by adding a line.
WAYS = {
    "Task": (task, ()),
    "Thread with `carry`": (pool(threads, carry), ()),
    "`ContextExecutor`": (pool(partial(ContextExecutor, 1)), ()),
    "Bare thread": (pool(threads), KINDS),
    "`@isolated` generator": (generator, ()),
    "`fan_out`": (batch, ()),
    "`RunRegistry`": (registry, ["Key"]),
    "`DurableRuns`": (durable, ["Key"]),
    "One forked process": (single_fork, ()),
    "Bare forked pool": (pool(processes("fork")), KINDS),
    "Spawned pool, `@job`": (pool(processes("spawn"), with_snapshot), ["Key"]),
    "Thread pool, `@job`": (pool(threads, with_snapshot), ["Key"]),
    "Celery": (celery, ["Key"]),
    "ASGI middleware": (asgi, ()),
    "WSGI middleware": (wsgi, ()),
    "MCP": (mcp, ()),
    "A2A": (a2a, ["Key"]),
}
