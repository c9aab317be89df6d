"""Durable runs as they were first written: one that waits inside a sub-agent, and one behind it."""

import shutil
from pathlib import Path

from ringfence import Agent, Conversation, RequestContext, RequestVar, ToolCall, tool
from ringfence.durable import DurableRuns
from ringfence.models import ScriptedModel
from ringfence.store import open_store

HERE = Path(__file__).parent
region = RequestVar("region", portable=True)


def support(done):
    async def look(order: str):
        done.append("look")
        region.set("north")
        return f"Order {order}: café, 3 €"

    @tool(needs_approval=True)
    async def refund(ctx: RequestContext, order: str):
        done.append((order, ctx.owner, ctx.document, region.get()))
        return "Paid."

    def last(request):
        return request.messages[-1].content

    model = ScriptedModel([ToolCall("refund", {"order": "7"}), last])
    cashier = Agent(tools=[refund], model=model, name="cashier")
    steps = [ToolCall("look", {"order": "7"}), ToolCall("cashier", {"prompt": "Refund 7"}), last]
    return Agent(tools=[look, cashier.as_tool()], model=ScriptedModel(steps), name="support")


async def test_a_waiting_run_with_a_sub_agent_goes_on(tmp_path):
    path = shutil.copy(HERE / "durable-run-1.sqlite", tmp_path)
    with open_store(f"sqlite:///{path}") as store, RequestContext(owner="ada") as ctx:
        runs = DurableRuns(store, [support(done := [])])
        behind, run = await runs.list(ctx)
        assert (behind.status, run.status, run.conversation) == ("queued", "waiting", "chat")
        assert "result of look: Order 7: café, 3 €" in run.transcript()
        await runs.decide(ctx, "first", run.pending[0].id, approve=True)
        result = (await runs.resume(ctx, "first")).result
        assert (result.output, done) == ("Paid.", [("7", "ada", "orders", "north")])
        assert (result.usage.turns, result.usage.tool_calls) == (5, 3)
        assert Conversation.load(ctx, store, "chat").messages == result.messages
        kinds = [event.type async for event in runs.events(ctx, "first")]
        assert (kinds.count("approval"), kinds[-2:]) == (1, ["text", "done"])
        assert (await runs.resume(ctx, "second")).status == "waiting"
