import asyncio
import contextvars
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringfence import (
    Agent,
    Budget,
    Message,
    PromptCache,
    RequestContext,
    RequestVar,
    ToolCall,
    ToolError,
    Usage,
    active_document,
    active_model,
    tool,
)
from ringfence.errors import ContextClosedError, IncompleteRunError, ModelError, UsageError
from ringfence.models import Image, ModelReply, ModelSettings, ScriptedModel
from tests.agent.kit import add, go_to, last, results, scripted, where
from tests.support import in_threads

ADD = ToolCall("add", {"a": 1, "b": 2})


async def test_calls_run_at_once_and_results_keep_their_order():
    second_done = asyncio.Event()

    async def slow():
        await second_done.wait()
        return {"order": 1}

    async def quick():
        second_done.set()

    agent = scripted([ToolCall("slow"), ToolCall("quick")], "end", tools=[slow, quick])
    result = await agent.run("go")
    assert (result.output, result.stop_reason) == ("end", "done")
    assert results(result) == ['{"order":1}', "null"]
    assert (result.usage.turns, result.usage.tool_calls) == (2, 2)


async def test_a_run_sees_its_tools_writes_and_its_caller_does_not():
    plain = contextvars.ContextVar("plain", default="caller's")

    async def scribble():
        plain.set("tool's")

    steps = [ToolCall("go_to", {"document": "b"}), ToolCall("scribble")], ToolCall("where"), last
    with RequestContext(document="a") as ctx:
        result = await scripted(*steps, tools=[go_to, where, scribble]).run("go")
        assert (result.output, result.document, ctx.document) == ("b", "b", "a")
        assert plain.get() == "caller's"


async def test_a_run_belongs_to_the_context_at_its_call():
    agent, runs = scripted(ToolCall("where"), last), []
    with RequestContext():
        for name in "ab":
            with active_document.override(name):
                runs.append(agent.run("go"))
        assert [r.output for r in await asyncio.gather(*runs)] == ["a", "b"]
        late = agent.run("go")
    with pytest.raises(ContextClosedError):
        await late


def test_a_thousand_loops_on_one_agent_cross_nothing():
    threads, each = 5, 200
    across_threads, arrived = threading.Barrier(threads), RequestVar("arrived")

    async def meet():
        # Every loop is in mid-run before any goes on.
        if await arrived.get().wait() == 0:
            await asyncio.to_thread(across_threads.wait, 60)
        await arrived.get().wait()

    async def choose(ctx: RequestContext):
        ctx.model = ScriptedModel(["", "", "", lambda r: f"{ctx.owner}:{report(r)}"])

    def report(request):
        return request.messages[0].content + ":" + request.messages[-2].content

    agent = scripted(
        lambda request: ToolCall("go_to", {"document": "new-" + last(request)}),
        ToolCall("meet"),
        [ToolCall("where"), ToolCall("choose")],
        tools=[go_to, meet, where, choose],
    )

    async def one(name, barrier):
        with RequestContext(owner=name, document=name, values={arrived: barrier}) as ctx:
            result = await agent.run(name)
            return result.output == f"{name}:{name}:new-{name}" and ctx.document == name

    async def many(thread):
        barrier = asyncio.Barrier(each)
        return await asyncio.gather(*(one(f"{thread}-{n}", barrier) for n in range(each)))

    outcomes = in_threads(*(lambda t=t: asyncio.run(many(t)) for t in range(threads)))
    assert [ok for thread in outcomes for ok in thread] == [True] * 1000


async def test_which_model_answers():
    own, requests, chosen = (ScriptedModel([name]) for name in ("agent's", "request's", "chosen"))
    assert (await Agent(model=own).run("go")).model is own
    with RequestContext(model=requests):
        assert (await Agent(model=own).run("go")).output == "request's"
        result = await Agent(model=lambda ctx: chosen).run("go")
        assert (result.output, result.model) == ("chosen", chosen)
        with active_model.override(None), pytest.raises(UsageError, match="no model"):
            await Agent().run("go")


async def test_instructions_are_read_each_turn_and_the_base_comes_from_the_cache():
    async def dynamic(ctx):
        return f"on {ctx.document}"

    agent = scripted(
        ToolCall("go_to", {"document": "b"}),
        lambda request: request.instructions,
        instructions=["One.", "Two.", dynamic, lambda ctx: None, "End."],
    )
    cache = PromptCache()
    for _ in range(2):
        result = await agent.run("go", ctx=RequestContext(document="a", prompt_cache=cache))
        assert result.output == "One.\n\nTwo.\n\non b\n\nEnd."
    assert (cache.stats.misses, cache.stats.hits) == (1, 1)


async def test_the_request_carries_images_settings_and_the_deadline():
    seen, image, settings = [], Image("https://example.org/a.png"), ModelSettings(temperature=0)
    agent = scripted(lambda request: seen.append(request) or "ok", settings=settings)
    await agent.run(["a", image, "b"], ctx=RequestContext(budget=Budget(timeout=60)))
    assert seen[0].messages == (Message("user", "a\n\nb", images=(image,)),)
    assert (seen[0].settings, seen[0].deadline > 0, seen[0].emit) == (settings, True, None)


async def test_only_this_turns_tools_are_offered_or_callable():
    class Changing:
        async def get_tools(self, ctx):
            return [add.fn] if ctx.document else [go_to]

    def offered(request):
        return ",".join(tool.name for tool in request.tools)

    agent = scripted(
        [ToolCall("go_to", {"document": "b"}), ADD],
        [ADD, ToolCall("where")],
        offered,
        tools=[Changing(), where],
        tool_filter=lambda ctx, tool: tool.name != "where" or ctx.owner == "admin",
    )
    result = await agent.run("go", ctx=(ctx := RequestContext(owner="ada")))
    assert results(result) == [
        "moved",
        "There is no tool 'add'. The tools are: go_to.",
        "3",
        "There is no tool 'where'. The tools are: add.",
    ]
    assert result.output == "add"
    assert sorted(call.status for call in ctx.calls) == ["error", "error", "ok", "ok"]
    assert (await agent.run("go", ctx=RequestContext(owner="admin"))).output == "add,where"


async def test_failures_go_to_the_model_but_an_exceptions_text_only_to_the_log(caplog):
    async def fail(how: str):
        if how == "exit":
            sys.exit(2)
        raise ToolError("Try again.") if how == "plain" else OSError("password=hunter2")

    calls = [ToolCall("fail", {"how": how}) for how in ("plain", "other", "exit")]
    result = await scripted([*calls, ToolCall("fail", '{"ho')], "ok", tools=[fail]).run("go")
    *told, cut_off = results(result)
    assert told == ["Try again.", "fail failed with OSError.", "fail failed with SystemExit."]
    assert "Invalid JSON" in cut_off
    assert all(m.is_error for m in result.messages if m.role == "tool")
    assert "hunter2" in caplog.text


async def test_a_huge_result_is_cut_and_one_that_is_not_json_still_succeeds():
    tools = [tool(lambda: "x" * 50_000_000, name="huge"), tool(lambda: b"\xff", name="raw")]
    result = await scripted([ToolCall("huge"), ToolCall("raw")], "ok", tools=tools).run("go")
    huge, raw = results(result)
    assert len(huge) == 100_000
    assert huge.endswith("[The result was cut: it had 50,000,000 characters.]")
    assert raw == r"b'\xff'"


async def test_each_call_gets_an_id_of_its_own():
    calls = [ToolCall("where", "", given) for given in ("call_2", "", "same", "same")]
    result = await scripted(calls, calls, "ok").run("go")
    ids = [call.id for message in result.messages for call in message.tool_calls]
    assert len(set(ids)) == len(results(result)) == 8
    assert (ids[0], ids[2], result.messages[1].tool_calls[0].arguments) == ("call_2", "same", {})


def test_run_sync_works_inside_a_tool_and_on_the_agents_executor():
    inner = scripted(ToolCall("where"), last)

    def outer():
        return f"{inner.run_sync('go').output} on {threading.current_thread().name}"

    async def blocking():
        return inner.run_sync("go").output

    with ThreadPoolExecutor(1, "mine") as pool, RequestContext(document="d"):
        calls = [ToolCall("outer"), ToolCall("blocking")]
        result = scripted(calls, "ok", tools=[outer, blocking], executor=pool).run_sync("go")
    assert results(result) == ["d on mine_0", "d"]


@pytest.mark.parametrize(
    ("budget", "steps", "reason", "calls"),
    [
        (None, [ADD] * 9, "max_turns", 4),
        (Budget(max_turns=2), [ADD] * 9, "budget", 2),
        (Budget(max_tokens=1), [ADD] * 9, "budget", 1),
        (Budget(max_tool_calls=2), [[ADD] * 5] * 9, "budget", 2),
        (Budget(max_tool_calls=2), [[ADD] * 5, "answer"], "done", 2),
        (Budget(timeout=0), [ADD], "timeout", 0),
        (None, [ModelReply(Message("assistant", "half"), truncated=True)], "length", 0),
    ],
)
async def test_how_a_run_stops(budget, steps, reason, calls):
    result = await scripted(*steps, max_turns=4).run("go", ctx=RequestContext(budget=budget))
    assert (result.stop_reason, results(result).count("3")) == (reason, calls)
    if reason != "done":
        with pytest.raises(IncompleteRunError, match=reason):
            _ = result.output


async def test_a_childs_budget_only_tightens_and_its_usage_counts_upward():
    agent = scripted(*[ModelReply(Message("assistant", "", (ADD,)), 10, 2, 4)] * 9)
    with RequestContext(budget=Budget(max_turns=3, timeout=60)) as ctx:
        tight, loose = ctx.child(budget=Budget(max_turns=1)), Budget(max_turns=8, timeout=999)
        assert (await agent.run("go", ctx=tight)).usage == tight.usage == Usage(1, 1, 10, 2, 4)
        assert ctx.child(budget=loose).snapshot()["budget"]["timeout"] <= 60
        assert (await agent.run("go", ctx=ctx.child(budget=loose))).usage.turns == 2
    assert (ctx.usage, ctx.usage.tokens) == (Usage(3, 3, 30, 6, 12), 36)


async def test_a_failed_model_hands_over_the_run_so_far():
    with pytest.raises(ModelError, match="needs step 2") as caught:
        await scripted(Message("assistant", "Adding.", (ADD,))).run("go")
    result = caught.value.result
    assert (result.stop_reason, result.text, results(result)) == ("error", "Adding.", ["3"])
    with pytest.raises(ModelError, match="must return ModelReply"):
        await scripted(Message("user", "wrong role")).run("go")


async def test_a_sub_agent_has_its_own_context_and_spends_the_same_limits():
    once = tool(add.fn, max_calls=1)
    steps = [ADD, ToolCall("go_to", {"document": "sub's"})], lambda r: r.messages[-2].content
    sub = scripted(*steps, tools=[once, go_to], name="sub")
    boss = ScriptedModel([ADD, ToolCall("sub", {"prompt": "go"}), last])
    with RequestContext(document="d", model=boss):
        result = await Agent(tools=[once, sub.as_tool()]).run("go")
    assert "add was skipped" in result.output
    assert (result.document, result.usage.turns) == ("d", 5)


async def test_a_sub_agent_without_a_model_uses_the_requests_and_reports_stopping_short():
    def step(request):
        return ToolCall("helper", {"prompt": "inner"}) if last(request) == "outer" else ADD

    helper = Agent(tools=[add], max_turns=1).as_tool(name="helper", max_calls=1)
    with RequestContext(model=ScriptedModel([step, last])):
        assert "stopped short (max_turns)" in (await Agent(tools=[helper]).run("outer")).output


async def test_the_agent_asks_its_approver():
    risky = tool(add.fn, needs_approval=True)
    calls = [ADD, ToolCall("add", {"a": 9, "b": 9})]
    agent = scripted(calls, "ok", tools=[risky], approve=lambda ctx, call: call.arguments["a"] < 5)
    assert results(await agent.run("go")) == ["3", "add was denied: the call was not approved."]


async def test_a_finished_run_leaves_nothing_behind():
    seen = []

    async def keep(ctx: RequestContext):
        seen.append(weakref.ref(ctx))

    async with scripted(ToolCall("keep"), "ok", tools=[keep]) as agent:
        with RequestContext(budget=Budget(timeout=600)):
            await agent.run("go")
            await asyncio.sleep(0)
            gc.collect()
            assert seen[0]() is None
    assert repr(agent) == "Agent(name='agent')"


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Agent(tools=add), r"tools=\[tool\]"),
        (lambda: Agent(tools=[add, add.fn]), "Two tools are named add"),
        (lambda: Agent(hooks=[print]), "ringfence.Hook"),
        (lambda: Agent(instructions=7), "must be text"),
        (lambda: Agent(model="gpt-5"), "openai:"),
        (lambda: Agent(settings={"temperature": 0}), "ModelSettings"),
        (lambda: Agent(max_turns=0), "1 or more"),
        (lambda: Agent(output=threading.Thread), "pydantic can check"),
        (lambda: Agent().run(None), "list of text"),
        (lambda: Agent().run("go", ctx="ada"), "RequestContext"),
        (lambda: Agent().run("go", conversation="chat-1"), r"Conversation\(store, id\)"),
    ],
)
def test_a_mistake_names_its_fix(mistake, fix):
    with pytest.raises(UsageError, match=fix):
        mistake()


def test_an_agent_cannot_be_changed():
    with pytest.raises(AttributeError, match="RequestContext"):
        Agent().model = "ollama:other"
