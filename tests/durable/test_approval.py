import asyncio
import threading
from dataclasses import replace

import pytest

from ringfence import Budget, Hook, ToolCall, tool
from ringfence.durable import DurableRuns
from ringfence.errors import ConflictError, NotFoundError
from ringfence.store import open_store
from tests.durable.kit import REFUND, Gate, ada, agent_of, events, finished, refunder, said


@pytest.fixture
def memory():
    return open_store("memory:")


async def decided(store, agent, run, approve=True, **options):
    runs = DurableRuns(store, [agent])
    assert (await runs.decide(ada(), run.id, run.pending[0].id, approve=approve, **options)).status
    return await runs.resume(ada(), run.id)


async def test_a_run_waits_with_the_validated_call_and_goes_on_elsewhere(store):
    paid = []
    agent = refunder(paid, ToolCall("refund", {"order": "7", "whole": "true"}), said)
    run = await finished(store, agent)
    [call] = run.pending
    assert (run.status, call.arguments, paid) == ("waiting", {"order": "7", "whole": True}, [])
    assert run.transcript().splitlines()[-1].startswith("[waiting] 1 turn(s)")
    runs = DurableRuns(store, [agent])
    assert await runs.resume(ada(), run.id) == run
    queued = await runs.decide(ada(), run.id, call.id, approve=True)
    assert (queued.status, queued.pending) == ("queued", ())
    assert (await runs.resume(ada(), run.id)).result.output == "go|paid 7"
    assert paid == [("ada", "7", call.id)]
    seen = await events(runs, run.id)
    assert [e.type for e in seen] == ["tool_call", "approval", "tool_result", "text", "done"]
    assert seen[1].call == call


async def test_a_denial_tells_the_model_why(memory):
    agent = refunder(paid := [])
    run = await decided(memory, agent, await finished(memory, agent), False, reason="Too late.")
    assert run.result.output.endswith("not approved. The reason given: Too late.")
    assert paid == []


async def test_the_same_decision_is_harmless_and_the_opposite_is_not(store):
    agent = refunder(paid := [])
    run, runs = await finished(store, agent), DurableRuns(store, [agent])
    call = run.pending[0].id
    both = (runs.decide(ada(), run.id, call, approve=bool(n % 2)) for n in range(6))
    outcomes = await asyncio.gather(*both, return_exceptions=True)
    won = [n % 2 for n, outcome in enumerate(outcomes) if not isinstance(outcome, ConflictError)]
    assert won in ([0, 0, 0], [1, 1, 1])
    await runs.resume(ada(), run.id)
    assert (await runs.decide(ada(), run.id, call, approve=bool(won[0]))).status == "ended"
    assert len(paid) == won[0]
    with pytest.raises(NotFoundError, match="pending"):
        await runs.decide(ada(), run.id, "call_1", approve=True)


async def test_a_cancelled_wait_cannot_be_approved(memory):
    agent = refunder([])
    run, runs = await finished(memory, agent), DurableRuns(memory, [])
    cancelled = await runs.cancel(ada(), run.id)
    assert (cancelled.pending, "not run" in cancelled.result.messages[-1].content) == ((), True)
    with pytest.raises(ConflictError, match="has ended"):
        await runs.decide(ada(), run.id, run.pending[0].id, approve=True)


async def test_siblings_finish_first_and_a_decision_may_come_in_mid_run(store):
    first, second = Gate(needs_approval=True), Gate(name="plain")
    other = tool(lambda: "other", name="other", needs_approval=True)
    calls = [ToolCall("gate"), ToolCall("other"), ToolCall("plain")]
    agent = agent_of(calls, said, tools=[first.tool, other, second.tool])
    async with DurableRuns(store, [agent]) as runs:
        await runs.start(ada(), agent, "go", id="r")
        await second.entered.wait()
        assert (await runs.get(ada(), "r")).status == "running"
        second.open.set()
        one, two = (await runs.wait(ada(), "r")).pending
        await runs.decide(ada(), "r", one.id, approve=True)
        await first.entered.wait()
        assert (await runs.decide(ada(), "r", two.id, approve=True)).status == "running"
        first.open.set()
        assert (await runs.wait(ada(), "r")).result.output == "go|through|other|through"
    assert (first.calls, second.calls) == (1, 1)


async def test_sub_agents_calls_with_one_id_are_decided_apart(memory):
    clerk = refunder(paid := [], name="clerk")
    calls = [ToolCall("clerk", {"prompt": prompt}) for prompt in "ab"]
    agent = agent_of(calls, said, tools=[clerk.as_tool()])
    run = await decided(memory, agent, await finished(memory, agent))
    assert (run.status, len(run.pending), len(paid)) == ("waiting", 1, 1)
    run = await decided(memory, agent, run, approve=False)
    assert run.result.output.startswith("go|a|paid 7|b|refund was denied")
    assert run.result.usage.turns == 6


async def test_a_decision_binds_the_arguments_that_were_shown(memory):
    orders = iter("89")

    class Fickle(Hook):
        async def on_tool(self, ctx, call, proceed):
            return await proceed(replace(call, arguments={"order": next(orders)}))

    agent = refunder([], hooks=[Fickle()])
    run = await finished(memory, agent)
    assert run.pending[0].arguments["order"] == "8"
    assert (await decided(memory, agent, run)).result.output == "go|paid 8"


async def test_an_approval_does_not_cover_a_tool_that_changed_meanwhile(memory):
    @tool(needs_approval=True)
    async def refund(order: str, whole: bool = False):
        raise AssertionError

    run = await finished(memory, refunder([]))
    run = await decided(memory, agent_of(REFUND, said, tools=[refund]), run)
    assert "was denied" in run.result.output


async def test_an_agent_with_an_approver_does_not_wait_and_a_plain_run_denies(memory):
    run = await finished(memory, refunder([], approve=lambda ctx, call: True))
    assert run.result.output == "go|paid 7"
    assert "was denied" in (await refunder([]).run("go")).output


async def test_waiting_unwinds_as_a_cancellation_and_finished_steps_call_no_hook(memory):
    log = []

    class Greedy(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            log.append("run")
            try:
                return await proceed(prompt)
            except Exception:
                log.append("swallowed")

        async def on_model(self, ctx, request, proceed):
            log.append("model")
            return await proceed(request)

    agent = refunder([], hooks=[Greedy()])
    await decided(memory, agent, await finished(memory, agent))
    assert log == ["run", "model", "run", "model"]


async def test_a_waiting_run_holds_nothing_and_its_clock_is_stopped(memory):
    agent, threads = refunder([]), set(threading.enumerate())
    run = await finished(memory, agent, ctx=ada(budget=Budget(timeout=60)))
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert {t.name for t in set(threading.enumerate()) - threads} <= {"ringfence-leases"}
    [journal] = memory.export("ada")["journals"]
    assert 50 < journal["data"]["request"]["budget"]["timeout"] < 60
    assert (await decided(memory, agent, run)).result.stop_reason == "done"


@pytest.mark.parametrize("by", ["worker", "resume"])
async def test_a_wait_ends_as_a_denial_after_keep(store, by):
    agent = refunder(paid := [])
    runs = DurableRuns(store, [agent], keep=0.2)
    await runs.start(ada(), agent, "go", id="r")
    reader = asyncio.create_task(events(runs, "r"))
    if by == "worker":
        async with runs:
            await reader
    while not reader.done() and (await runs.resume(ada(), "r")).status != "ended":
        await asyncio.sleep(0.02)
    assert "Nobody decided in time" in (await reader)[-1].result.output
    assert paid == []
