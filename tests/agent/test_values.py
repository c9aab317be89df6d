"""Agents, results and conversations as values: replaced, copied, pickled, and with media."""

import copy
import inspect
import json
import pickle

import pytest

from ringfence import (
    Agent,
    Conversation,
    Event,
    Message,
    RequestContext,
    RunRegistry,
    ToolCall,
    tool,
)
from ringfence.agent.spec import Options
from ringfence.durable import DurableRuns
from ringfence.errors import UsageError
from ringfence.limits import Quota, RateLimit
from ringfence.models import File, Image, OpenAIModel, ScriptedModel
from ringfence.store import open_store
from tests.agent.kit import add, last, scripted

ADD = ToolCall("add", {"a": 1, "b": 2})
PICTURE, PDF = Image("https://example.org/a.png"), File.load(b"%PDF-1.4 x")


async def test_replace_changes_only_what_is_named():
    class Mine(Agent):
        def __init__(self, team):
            super().__init__(["Be brief."], tools=iter([add]), model=ScriptedModel([ADD, last]))
            vars(self)["team"] = team

    agent = Mine("blue")
    other = agent.replace(name="other", max_turns=1)
    assert (type(other), other.team, other.name, agent.name) == (Mine, "blue", "other", "agent")
    assert (await other.run("go")).messages[-1].content == (await agent.run("go")).output == "3"
    assert (await other.run("go")).stop_reason == "max_turns"
    with pytest.raises(UsageError, match="no argument 'hook'"):
        agent.replace(hook=[])


def test_an_agents_copy_is_itself_and_its_pickle_is_explained():
    agent = scripted()
    assert copy.copy(agent) is copy.deepcopy(agent) is agent
    with pytest.raises(UsageError, match="module level"):
        pickle.dumps(agent)
    with pytest.raises(UsageError, match=r"calls agent\.run"):
        agent.as_tool(parameters={"type": "object"})


async def test_results_and_conversations_copy_and_pickle_without_a_key():
    keyed, chat = OpenAIModel("m", api_key="sk-secret"), Conversation()

    async def switch(ctx: RequestContext, a: int):
        ctx.model = keyed

    with RequestContext(owner="ada"):
        agent = scripted(ToolCall("switch", {"a": 1}), tools=[switch], max_turns=1)
        result = await agent.run("go", conversation=chat)
    for value in (result, chat):
        saved = pickle.dumps(value)
        assert b"sk-secret" not in saved
        thawed, twin = pickle.loads(saved), copy.deepcopy(value)
        assert thawed.messages == twin.messages == copy.copy(value).messages == value.messages
        assert (thawed.model, twin.model) == (None, keyed)
        twin.messages[1].tool_calls[0].arguments["a"] = 2
        assert value.messages[1].tool_calls[0].arguments == {"a": 1}
    assert pickle.loads(pickle.dumps(result)).problem == result.problem


async def test_a_stored_conversations_copy_is_on_the_same_store():
    chat, ctx = Conversation(open_store("memory:"), "c"), RequestContext(owner="ada")
    await scripted("one").run("go", ctx=ctx, conversation=chat)
    result = await scripted("two").run("go", ctx=ctx, conversation=copy.deepcopy(chat))
    assert len(result.messages) == 4
    with pytest.raises(UsageError, match="Send its id"):
        pickle.dumps(chat)


@pytest.mark.parametrize("odd", ["\ud800", float("nan"), {1: 2}, {(1, 2): {3}}])
def test_any_arguments_can_be_sent_to_a_client(odd):
    for event in (
        Event(1, "tool_call", call=ToolCall("t", {"a": odd})),
        Event(1, "data", data=odd),
    ):
        sent = json.dumps(event.to_dict(), allow_nan=False)
        assert json.loads(sent) == event.to_dict()


async def test_media_reach_the_model_in_order_and_raise_the_format(store):
    seen = []
    tools = [tool(lambda: PICTURE, name="one"), tool(lambda: ["x" * 200_000, PDF, "y"], name="two")]
    steps = (
        [ToolCall("one"), ToolCall("two")],
        lambda request: seen.extend(request.messages) or "ok",
    )
    with RequestContext(owner="ada") as ctx:
        await scripted("ok").run(["a", PICTURE], conversation=Conversation(store, "c"))
        assert store.get("ada", "conversation", "c").data["version"] == 1
        await scripted(*steps, tools=tools).run([PDF, "b"], conversation=Conversation(store, "c"))
        saved = Conversation.load(ctx, store, "c")
    prompt, _, one, two = seen[2:]
    assert (prompt.parts, one.parts, two.parts[1:]) == ((PDF, "b"), (PICTURE,), (PDF,))
    assert len(two.content) == 100_000
    assert json.loads(saved.to_json())["version"] == 2
    assert Conversation.from_json(saved.to_json()).messages[2:-1] == tuple(seen[2:])


def test_a_role_that_no_model_takes_is_refused_before_it_is_saved():
    with pytest.raises(UsageError, match="instructions="):
        Conversation(open_store("memory:"), messages=[Message("system", "Be brief.")])


def test_type_checkers_are_told_of_every_argument():
    taken = inspect.signature(Agent).parameters.keys()
    assert taken == {"instructions", "output", *Options.__annotations__}


def test_what_requests_share_copies_as_itself_and_does_not_pickle(store):
    quota, limit = Quota(store, max_tokens=1), RateLimit(store, "key", requests_per_minute=1)
    for shared in (store, RunRegistry(), DurableRuns(store, []), quota, limit):
        assert copy.deepcopy(shared) is shared
        with pytest.raises(UsageError, match="module level"):
            pickle.dumps(shared)


async def test_an_own_loop_can_pass_on_an_agents_events():
    async def relay(ctx, prompt):
        async for event in scripted("hello").stream(prompt):
            yield event

    async with RunRegistry() as registry, RequestContext() as ctx:
        events = [e async for e in registry.events(ctx, registry.start(relay, "go").id)]
    assert [event.data["type"] for event in events[:-1]] == ["text", "done"]
    assert events[-1].result.stop_reason == "done"
