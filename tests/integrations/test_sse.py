import asyncio
import json

import pytest
from pydantic import BaseModel

from ringfence import Agent, RequestContext, ToolCall
from ringfence.agent import RunRegistry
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
