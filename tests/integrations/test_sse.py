import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel

from ringfence import Agent, RequestContext, ToolCall
from ringfence.agent import RunRegistry
from ringfence.durable import DurableRuns
from ringfence.errors import LimitError, NotFoundError, UsageError
from ringfence.integrations import server_sent_events
from ringfence.models import ScriptedModel


def start(registry, *steps):
    ctx = RequestContext(owner="ada")
    return ctx, registry, registry.start(Agent(model=ScriptedModel(steps)), "Go.", ctx=ctx).id


def held(registry, *steps):
    go = asyncio.Event()

    async def first(request):
        await go.wait()
        return steps[0]

    return go, start(registry, first, *steps[1:])


async def test_text_cannot_forge_a_field_and_a_reader_resumes_after_its_last_event():
    text = "a\n\nevent: done\r\ndata: \u2028 \ud800"
    run = start(RunRegistry(), text)
    first, done = [frame async for frame in server_sent_events(*run)]
    seq, event, data, end = first.decode().splitlines()
    assert (seq, event, end) == ("id: 1", "event: text", "")
    assert json.loads(data.removeprefix("data: "))["text"] == text
    assert done.startswith(b"id: 2\nevent: done\n")
    for last, rest in (("", [first, done]), ("1", [done]), ("2", [])):
        assert [frame async for frame in server_sent_events(*run, last_event_id=last)] == rest


async def test_heartbeats_fill_a_silence_and_lose_no_event():
    go, run = held(RunRegistry(), "Hello")
    frames = server_sent_events(*run, heartbeat=0.001)
    assert [await anext(frames), await anext(frames)] == [b": heartbeat\n\n"] * 2
    go.set()
    assert [f[:5] async for f in frames if not f.startswith(b":")] == [b"id: 1", b"id: 2"]


async def test_a_reader_who_leaves_leaves_no_task_and_the_run_goes_on():
    go, (ctx, registry, run_id) = held(RunRegistry(), "Hello")
    await asyncio.sleep(0)
    tasks = asyncio.all_tasks()
    frames = server_sent_events(ctx, registry, run_id, heartbeat=0.001)
    await anext(frames)
    await frames.aclose()
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == tasks
    go.set()
    assert (await registry.get(ctx, run_id).result()).output == "Hello"


async def test_a_reader_who_falls_behind_is_cut_off_and_then_told():
    ctx, registry, run_id = run = start(RunRegistry(max_events=1), ToolCall("none"), "Hello")
    frames = server_sent_events(*run)
    await registry.get(ctx, run_id).result()
    assert [frame async for frame in frames] == []
    with pytest.raises(LimitError, match="dropped"):
        server_sent_events(*run)


async def test_a_failed_run_ends_with_done_and_no_detail():
    (frame,) = [frame async for frame in server_sent_events(*start(RunRegistry()))]
    assert b'"stop_reason": "error"' in frame
    assert b"script" not in frame


async def test_an_output_that_is_not_a_number_arrives_as_null():
    class Score(BaseModel):
        value: float

    ctx, registry = RequestContext(), RunRegistry()
    run = registry.start(Agent(model=ScriptedModel(['{"value": NaN}']), output=Score), "", ctx=ctx)
    *_, done = [frame async for frame in server_sent_events(ctx, registry, run.id)]
    assert b'"output": {"value": null}' in done


async def test_mistakes_are_raised_before_the_response_starts():
    async with RunRegistry() as registry:
        run = start(registry, "Hello")
        with pytest.raises(NotFoundError):
            server_sent_events(RequestContext(owner="bob"), *run[1:])
        for last in ("x", "-1", "1.0", "\u0661", "0\n", " 0", "9" * 5000, "99"):
            with pytest.raises(UsageError):
                server_sent_events(*run, last_event_id=last)
        for heartbeat in (0, None, float("nan")):
            with pytest.raises(UsageError, match="heartbeat"):
                server_sent_events(*run, heartbeat=heartbeat)


async def test_a_durable_run_is_read_from_any_worker_and_its_mistakes_come_from_the_call(store):
    agent, ctx = Agent(model=ScriptedModel(["Hello"])), RequestContext(owner="ada")
    worker, reader = DurableRuns(store, [agent]), DurableRuns(store, [])
    run = ctx, reader, (await worker.start(ctx, agent, "Go.")).id
    frames = server_sent_events(*run)
    with pytest.raises(UsageError, match="0 events"):
        server_sent_events(*run, last_event_id="1")
    await worker.resume(ctx, run[2])
    first, done = [frame async for frame in frames]
    assert (first[:17], done[:17]) == (b"id: 1\nevent: text", b"id: 2\nevent: done")
    for last, rest in (("1", [done]), ("2", [])):
        assert [frame async for frame in server_sent_events(*run, last_event_id=last)] == rest
    with pytest.raises(UsageError):
        server_sent_events(*run, last_event_id="3")
    with pytest.raises(NotFoundError):
        server_sent_events(RequestContext(owner="bob"), *run[1:])


SLOW = """
import uvicorn
agent = Agent(model=ScriptedModel(["Hello."], latency=600))
options = {"fd": %d, "log_level": "critical", "timeout_graceful_shutdown": %s}
uvicorn.run(app, **options)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It needs SIGTERM.")
def test_the_manuals_server_leaves_on_sigterm_though_a_reader_is_there():
    page = (Path(__file__).parents[2] / "docs/web.md").read_text("utf-8").partition("## WSGI")[0]
    recipe = "".join(re.findall(r"```python\n(.*?)```", page, re.S)).partition("with TestClient")[0]
    grace = re.search(r"--timeout-graceful-shutdown (\d+)", page)[1]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/runs", listener.fileno()
        command = [sys.executable, "-c", recipe + SLOW % (fd, grace)]
        with (
            subprocess.Popen(command, pass_fds=[fd]) as server,
            httpx.Client(trust_env=False, timeout=60) as client,
        ):
            try:
                run = client.post(url, params={"prompt": "Hi."}).json()
                with client.stream("GET", f"{url}/{run}/events") as reader:
                    assert reader.status_code == 200
                    server.terminate()
                    assert server.wait(int(grace) + 8) in (0, -signal.SIGTERM)
            finally:
                server.kill()
