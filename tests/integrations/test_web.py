import asyncio
import json
import socket
import threading
from contextlib import asynccontextmanager
from contextvars import ContextVar
from urllib.request import Request as UrlRequest
from urllib.request import urlopen
from wsgiref.simple_server import make_server
from wsgiref.validate import validator

import aiohttp
import pytest
import uvicorn
from fastapi import BackgroundTasks, FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse

from ringfence import Agent, RequestContext, ToolCall, current_context
from ringfence.agent import RunRegistry
from ringfence.errors import NoContextError, UsageError
from ringfence.integrations import ASGIMiddleware, WSGIMiddleware, server_sent_events
from ringfence.models import ScriptedModel

litter = ContextVar("litter", default=None)


def outside_any_request():
    try:
        current_context()
    except NoContextError:
        return litter.get() is None
    return False


@asynccontextmanager
async def serving(app):
    """Serve the app on uvicorn, behind the middleware. On leaving, nothing may be left open."""
    made, clean, tasks = [], [], asyncio.all_tasks()

    async def context(scope):
        clean.append(outside_any_request())
        made.append(RequestContext(owner=dict(scope["headers"])[b"x-user"].decode()))
        return made[-1]

    app.add_middleware(ASGIMiddleware, context=context)
    config = uvicorn.Config(app, log_config=None, lifespan="on", timeout_keep_alive=120)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        port = listener.getsockname()[1]
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{port}"
            async with asyncio.timeout(30):
                while not all(ctx.closed for ctx in made):
                    await asyncio.sleep(0.01)
        finally:
            server.should_exit = True
            await task
    assert set(clean) == {True}
    assert asyncio.all_tasks() == tasks


def client(url, user):
    one_connection = aiohttp.TCPConnector(limit=1, keepalive_timeout=120)
    return aiohttp.ClientSession(url, headers={"x-user": user}, connector=one_connection)


async def read_events(response):
    async for line in response.content:
        if line.startswith(b"data: "):
            yield json.loads(line[6:])


async def test_200_keep_alive_clients_of_whom_some_leave_in_mid_stream():
    app, registry, everyone = FastAPI(), RunRegistry(), asyncio.Barrier(400)

    async def whose(ctx: RequestContext):
        await everyone.wait()  # All 200 runs are here, and all 200 clients have read an event.
        return f"{current_context().owner} {ctx.document}"

    script = [ToolCall("whose"), lambda request: request.messages[-1].content]
    agent = Agent(tools=[whose], model=ScriptedModel(script))

    @app.post("/runs")
    async def start(request: Request):
        ctx = current_context()
        found, ctx.document = ctx.document, f"doc-{ctx.owner}"
        litter.set(ctx.owner)
        await request.body()
        return [found, request.client.port, registry.start(agent, "Go.").id]

    @app.get("/runs/{id}")
    async def follow(id: str, request: Request):
        last = request.headers.get("last-event-id")
        return StreamingResponse(
            server_sent_events(current_context(), registry, id, last_event_id=last)
        )

    @app.get("/me")
    def me(request: Request):
        return [current_context().owner, current_context().document, request.client.port]

    async def visit(url, number):
        user = f"user{number}"
        async with client(url, user) as session:
            # A body this large makes uvicorn pause reading, and resume it from inside the app.
            async with session.post("/runs", data=b"x" * 200_000) as response:
                found, port, run = await response.json()
            async with session.get("/me", headers={"x-user": "other"}) as response:
                assert [found, await response.json()] == [None, ["other", None, port]]
            response = await session.get(f"/runs/{run}")
            events = [await anext(read_events(response))]
            if number % 4 == 0:
                response.close()
            await everyone.wait()
            if number % 8 == 0:
                return
            if number % 4 == 0:
                response = await session.get(f"/runs/{run}", headers={"last-event-id": "1"})
            events += [event async for event in read_events(response)]
            assert [event["seq"] for event in events] == [1, 2, 3, 4]
            assert events[-1]["result"]["output"] == f"{user} doc-{user}"

    async with serving(app) as url, registry, asyncio.TaskGroup() as visits:
        for number in range(200):
            visits.create_task(visit(url, number))


async def test_the_context_lasts_through_the_body_and_background_tasks():
    app, order, closed = FastAPI(), [], asyncio.Event()

    async def close():
        order.append("closed")
        closed.set()

    @app.get("/")
    def index(later: BackgroundTasks):
        current_context().on_close(close)
        current_context().document = "set in a thread"
        later.add_task(lambda: order.append(current_context().document))
        return StreamingResponse(current_context().owner for _ in range(2))

    async with serving(app) as url, client(url, "ada") as session:
        assert await (await session.get("/")).text() == "adaada"
        await closed.wait()
    assert order == ["set in a thread", "closed"]


async def test_each_websocket_has_one_context_for_its_whole_life():
    app = FastAPI()

    @app.websocket("/")
    async def talk(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            ctx = current_context()
            await socket.send_json([ctx.owner, ctx.document])
            ctx.document = text

    async with serving(app) as url, client(url, "ada") as ada, client(url, "bob") as bob:
        async with ada.ws_connect("/") as first, bob.ws_connect("/") as second:
            heard = []
            for ws, text in ((first, "a"), (second, "b"), (first, ""), (second, "")):
                await ws.send_str(text)
                heard.append(await ws.receive_json())
        assert heard == [["ada", None], ["bob", None], ["ada", "a"], ["bob", "b"]]


async def test_an_app_that_raises_has_its_context_closed_and_the_server_never_sees_it():
    ctx, clean = RequestContext(), []

    async def server_side(*message):
        clean.append(outside_any_request())

    async def app(scope, receive, send):
        await send(await receive())
        raise KeyError(current_context().id)

    with pytest.raises(KeyError, match=ctx.id):
        await ASGIMiddleware(app, context=lambda _: ctx)({"type": "http"}, server_side, server_side)
    assert (ctx.closed, clean, outside_any_request()) == (True, [True, True], True)


async def test_a_context_function_must_return_a_context():
    with pytest.raises(UsageError, match="returned NoneType"):
        await ASGIMiddleware(pytest.fail, context=lambda _: None)({"type": "http"}, print, print)
    with pytest.raises(UsageError, match="returned str"):
        WSGIMiddleware(pytest.fail, context=lambda _: "ada")({}, print)


def test_a_wsgi_servers_thread_carries_nothing_from_one_request_to_the_next():
    made = []

    def context(environ):
        made.append(RequestContext(owner=environ["HTTP_X_USER"]))
        return made[-1]

    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        yield f"{current_context().document} {litter.get()} ".encode()
        current_context().document = "changed"
        litter.set("left")
        yield current_context().owner.encode()

    with make_server("127.0.0.1", 0, validator(WSGIMiddleware(app, context=context))) as server:
        thread = threading.Thread(target=lambda: [server.handle_request() for _ in range(2)])
        thread.start()
        for user in ("ada", "bob"):
            url = f"http://127.0.0.1:{server.server_port}"
            with urlopen(UrlRequest(url, headers={"x-user": user})) as response:
                assert response.read().decode() == f"None None {user}"
        thread.join()
    assert [ctx.closed for ctx in made] == [True, True]


def test_a_wsgi_body_that_is_never_read_is_closed_inside_its_request():
    ctx, seen = RequestContext(), []

    class Body(list):
        def close(self):
            seen.append(current_context())
            raise KeyError

    body = WSGIMiddleware(lambda *_: Body(), context=lambda _: ctx)({}, print)
    assert (ctx.closed, outside_any_request()) == (False, True)
    with pytest.raises(KeyError):
        body.close()
    assert (seen, ctx.closed) == ([ctx], True)


def test_a_wsgi_app_that_returns_a_list_or_raises():
    fine, failing = RequestContext(), RequestContext()
    body = WSGIMiddleware(lambda *_: [b"a", b"b"], context=lambda _: fine)({}, print)
    assert list(body) == [b"a", b"b"]
    body.close()
    with pytest.raises(ZeroDivisionError):
        WSGIMiddleware(lambda *_: 1 / 0, context=lambda _: failing)({}, print)
    assert (fine.closed, failing.closed, outside_any_request()) == (True, True, True)
