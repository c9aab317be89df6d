import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Budget, Conversation, Hook, RequestContext, ToolCall
from ringfence.agent import calls
from ringfence.store import open_store
from tests.agent.kit import Hang, add, results, scripted
from tests.context.kit import finishes

ADD = ToolCall("add", {"a": 1, "b": 2})


def hanging(where):
    hang = Hang()
    step = [ADD, ToolCall("hang")] if where == "tool" else hang.step
    return hang, scripted(step, "never", tools=[add, hang.tool])


@pytest.mark.parametrize("where", ["tool", "model"])
async def test_the_deadline_ends_a_run_without_cancelling_its_caller(where):
    _, agent = hanging(where)
    result = await agent.run("go", ctx=RequestContext(budget=Budget(timeout=0.05)))
    assert result.stop_reason == "timeout"
    assert asyncio.current_task().cancelling() == 0
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_closing_the_context_from_another_thread_cancels_its_run():
    (hang, agent), ctx = hanging("tool"), RequestContext(document="d")
    task = asyncio.create_task(agent.run("go", ctx=ctx.child()))
    await hang.started.wait()
    await asyncio.to_thread(ctx.close)
    result = await task
    assert (result.stop_reason, result.document, hang.ended) == ("cancelled", "d", True)
    assert results(result) == ["3", "The call was cancelled; outcome unknown."]
    assert [call.status for call in ctx.calls] == ["ok", "cancelled"]


async def test_a_run_whose_context_closes_under_it_goes_no_further(caplog):
    async def close(ctx: RequestContext):
        ctx.close()

    agent = scripted([ToolCall("close"), ADD], "never", tools=[close, add])
    result = await agent.run("go")
    assert (result.stop_reason, result.usage.turns, "3" in results(result)) == ("cancelled", 1, 0)
    result = await scripted("never", instructions=close).run("go")
    assert result.stop_reason == "cancelled"
    assert {record.levelname for record in caplog.records} == {"WARNING"}


async def test_a_cancelled_task_raises_even_if_its_context_closes_too():
    (hang, agent), ctx = hanging("tool"), RequestContext()
    task = asyncio.create_task(agent.run("go", ctx=ctx))
    await hang.started.wait()
    ctx.close()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert hang.ended


async def test_a_tool_that_ignores_cancellation_cannot_hold_the_run(monkeypatch):
    monkeypatch.setattr(calls, "GRACE_SECONDS", 0.01)
    started, release = asyncio.Event(), asyncio.Event()

    async def stubborn():
        try:
            started.set()
            await asyncio.Future()
        except asyncio.CancelledError:
            await release.wait()

    task = asyncio.create_task(scripted(ToolCall("stubborn"), "x", tools=[stubborn]).run("go"))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()


async def test_a_tool_that_raises_cancelled_does_not_end_the_run():
    async def odd():
        raise asyncio.CancelledError

    result = await scripted(ToolCall("odd"), "ok", tools=[odd]).run("go")
    assert (result.output, results(result)) == ("ok", ["The call was cancelled; outcome unknown."])


@settings(max_examples=50)
@given(st.integers(0, 70), st.sampled_from(["cancel", "twice", "close"]), st.booleans())
def test_stopped_at_any_step_the_stored_history_is_valid_and_no_task_is_left(steps, how, stream):
    async def pause(ticks: int):
        for _ in range(ticks):
            await asyncio.sleep(0)

    async def turn(request):
        await pause(1)
        return [ToolCall("pause", {"ticks": ticks}) for ticks in (3, 0, 1)]

    agent, store = scripted(turn, turn, "done", tools=[pause]), open_store("memory:")

    async def run(ctx):
        if not stream:
            return await agent.run("go", ctx=ctx, conversation=Conversation(store, "c"))
        return [e async for e in agent.stream("go", ctx=ctx, conversation=Conversation(store, "c"))]

    async def scenario():
        ctx = RequestContext(owner="ada")
        task = asyncio.create_task(run(ctx))
        await pause(steps)
        ctx.close() if how == "close" else task.cancel()
        await pause(1)
        if how == "twice":
            task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await pause(12 if how == "twice" else 0)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        with RequestContext(owner="ada"):
            again = await agent.run("again", conversation=Conversation(store, "c"))
        assert len(results(again)) in (6, 9, 12)

    asyncio.run(scenario())


async def test_a_cancellation_is_not_lost_when_cleanup_reads_the_closed_context():
    class Logger(Hook):
        async def on_model(self, ctx, request, proceed):
            try:
                return await proceed(request)
            finally:
                print(ctx.document)

    hang, ctx = Hang(), RequestContext()
    task = asyncio.create_task(scripted(hang.step, hooks=[Logger()]).run("go", ctx=ctx))
    await hang.started.wait()
    task.cancel()
    ctx.close()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_a_run_that_starts_while_its_context_is_closing_does_not_hang_the_loop(tmp_path):
    class Slow(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            closing = asyncio.Event()
            ctx.on_close(lambda: closing.set() or asyncio.sleep(0))
            await closing.wait()
            return await proceed(prompt)

    async def scenario(store):
        async with RequestContext(owner="ada"):
            run = scripted("never", hooks=[Slow()]).run("go", conversation=Conversation(store))
            task = asyncio.create_task(run)
            await asyncio.sleep(0)
        return (await task).stop_reason

    with open_store(f"sqlite:///{tmp_path}/chat.db") as store:
        assert finishes(lambda: asyncio.run(scenario(store))) == "cancelled"
