import asyncio
import contextvars
import dataclasses
import gc
import json
import weakref

import pytest

from ringfence import Agent, Budget, Hook, Message, RequestContext, ToolCall
from ringfence.errors import ContextClosedError, ModelError, UsageError
from ringfence.models import ModelReply
from tests.agent.kit import Hang, last, results, scripted
from tests.clock import steady

ADD = ToolCall("add", {"a": 1, "b": 2})


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_events_are_numbered_frozen_and_json_ready():
    agent = scripted(Message("assistant", "Adding.", (ADD,), reasoning="Hm."), last)
    events = [event async for event in agent.stream("go")]
    call = {"id": "call_1", "name": "add", "arguments": {"a": 1, "b": 2}}
    *steps, done = json.loads(json.dumps([event.to_dict() for event in events]))
    assert steps == [
        {"seq": 1, "type": "reasoning", "text": "Hm."},
        {"seq": 2, "type": "text", "text": "Adding."},
        {"seq": 3, "type": "tool_call", "text": "", "call": call},
        {"seq": 4, "type": "tool_result", "text": "3", "call": call, "is_error": False},
        {"seq": 5, "type": "text", "text": "3"},
    ]
    assert (done["type"], done["result"]["output"], events[-1].result.output) == ("done", "3", "3")
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].text = ""


async def test_a_model_streams_no_faster_than_its_reader():
    sent, letters = [], "abc" * 100

    class Talker:
        async def respond(self, request):
            await request.emit("reasoning", "hm")
            for piece in letters:
                sent.append(piece)
                await request.emit("text", piece)
            return ModelReply(Message("assistant", letters, reasoning="hm"))

    stream = Agent(model=Talker()).stream("go")
    assert [(await anext(stream)).text for _ in range(2)] == ["hm", "a"]
    await settle()
    assert len(sent) <= 16
    assert [event.text async for event in stream] == [*letters[1:], letters]


@pytest.mark.parametrize("how", ["drop", "close elsewhere", "leave"])
@pytest.mark.parametrize("read", range(7))
async def test_a_stream_given_up_after_any_event_stops_cleanly(read, how, caplog):
    with RequestContext() as ctx:
        before = dict(contextvars.copy_context())
        stream = scripted([ADD, ADD], "done").stream("go")
        for _ in range(read):
            await anext(stream)
            assert dict(contextvars.copy_context()) == before
        turns = ctx.usage.turns
        await settle()
        if how == "close elsewhere":
            await asyncio.create_task(stream.aclose())
            assert [event async for event in stream] == []
        elif how == "leave":
            async with stream:
                pass
        else:
            del stream
            await asyncio.to_thread(gc.collect, 0)
            await settle()
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert (ctx.usage.turns, caplog.text) == (turns, "")


async def test_a_stream_read_after_its_request_does_not_run():
    with RequestContext(owner="ada") as ctx:
        stream = scripted("never").stream("go")
    with pytest.raises(ContextClosedError):
        await anext(stream)
    assert ctx.usage.turns == 0


@steady
async def test_an_unread_stream_still_meets_its_deadline():
    stream = scripted(ADD, "never").stream("go", ctx=RequestContext(budget=Budget(timeout=0.3)))
    await anext(stream)
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
    [done] = [event async for event in stream]
    assert (done.result.stop_reason, len(results(done.result))) == ("timeout", 1)


async def test_one_reader_at_a_time_and_closing_ends_a_waiting_read():
    hang = Hang()
    stream = scripted(hang.step).stream("go")
    reading = asyncio.create_task(anext(stream, "ended"))
    await hang.started.wait()
    with pytest.raises(UsageError, match="RunRegistry"):
        await anext(stream)
    await stream.aclose()
    assert (await reading, hang.ended) == ("ended", True)


async def test_a_failure_reaches_the_reader_after_the_events_before_it():
    stream = scripted(ADD).stream("go")
    assert [(await anext(stream)).type for _ in range(2)] == ["tool_call", "tool_result"]
    with pytest.raises(ModelError):
        await anext(stream)


async def test_a_stream_that_failed_is_not_kept():
    stream = scripted().stream("go")
    with pytest.raises(ModelError):
        await anext(stream)
    gone = weakref.ref(stream)
    del stream
    await settle()
    gc.collect()
    assert gone() is None


async def test_a_failure_while_stopping_is_not_lost():
    class Failing(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            try:
                return await proceed(prompt)
            finally:
                raise OSError("could not save")

    stream = scripted(ADD, hooks=[Failing()]).stream("go")
    await anext(stream)
    with pytest.raises(OSError, match="could not save"):
        await stream.aclose()


async def test_a_cancellation_inside_a_tool_does_not_cost_its_event():
    async def fail():
        raise OSError

    async def grouped():
        async with asyncio.TaskGroup() as group:  # Before 3.13 it leaves its task "cancelling".
            group.create_task(fail())

    async def odd():
        raise asyncio.CancelledError

    agent = scripted([ToolCall("grouped"), ToolCall("odd")], "ok", tools=[grouped, odd])
    answered = [e.call.name async for e in agent.stream("go") if e.type == "tool_result"]
    assert sorted(answered) == ["grouped", "odd"]


@pytest.mark.parametrize("ticks", [0, 2])
async def test_an_error_that_a_dropped_stream_never_gave_is_left_for_asyncio_to_report(ticks):
    class Broken:
        async def respond(self, request):
            await request.emit("text", "Hel")
            raise LookupError

    reported = []
    asyncio.get_running_loop().set_exception_handler(lambda _, what: reported.append(what))
    stream = Agent(model=Broken()).stream("go")
    await anext(stream)
    for _ in range(ticks):  # Before and after the task's callbacks.
        await asyncio.sleep(0)
    del stream
    await settle()
    gc.collect()
    assert [type(what["exception"]) for what in reported] == [LookupError]
