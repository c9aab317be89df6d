import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence import Agent, Budget, RequestContext, RequestVar, RingfenceError, ToolCall, tool
from ringfence.errors import LimitError, UsageError
from ringfence.models import ScriptedModel

tenant = RequestVar("tenant", default="public", portable=True)
trail = RequestVar("trail", factory=list, portable=True, shared=True)
secret = RequestVar("secret", default=None)


def through_json(ctx, **options):
    return RequestContext.restore(json.loads(json.dumps(ctx.snapshot())), **options)


def test_it_carries_the_request_as_this_task_sees_it_and_nothing_private():
    with RequestContext(owner="ada", model="ollama:m", values={secret: "sk-123"}) as root:
        trail.get().append("a")
        with root.child(document="d") as ctx, tenant.override("acme"):
            assert "sk-123" not in json.dumps(ctx.snapshot())
            copy = through_json(ctx)
        with trail.override(["b"]), root.child() as ctx:
            assert trail.get(ctx=through_json(ctx)) == ["b"]
    with copy:
        assert (copy.owner, copy.document, copy.model) == ("ada", "d", "ollama:m")
        assert (tenant.get(), trail.get(), secret.get()) == ("acme", ["a"], None)


def test_two_restores_share_nothing():
    snapshot = RequestContext(values={trail: ["a"]}).snapshot()
    trail.get(ctx=RequestContext.restore(snapshot)).append("b")
    assert trail.get(ctx=RequestContext.restore(snapshot)) == ["a"]
    assert tenant.get(ctx=RequestContext.restore(snapshot, values={tenant: "x"})) == "x"


async def test_it_carries_what_is_left_of_the_limits():
    once = tool(lambda: "sent", name="once", max_calls=1)
    agent = Agent(tools=[once], model=ScriptedModel([ToolCall("once"), "done"]))
    ctx = RequestContext(budget=Budget(max_turns=5, max_tool_calls=3, timeout=600))
    await agent.run("go", ctx=ctx)
    budget = ctx.snapshot()["budget"]
    assert 0 < budget.pop("timeout") < 600
    assert budget == {"max_turns": 3, "max_tool_calls": 2, "max_tokens": None}
    copy = through_json(ctx)
    await agent.run("go", ctx=copy)
    assert [call.status for call in copy.calls] == ["skipped"]
    assert (await agent.run("go", ctx=copy)).stop_reason == "budget"
    assert through_json(ctx, budget=Budget(max_turns=9)).snapshot()["budget"]["max_turns"] == 9


@pytest.mark.parametrize("value", [(1, 2), {1: "a"}, {"a"}, float("nan"), object()])
def test_a_value_that_would_not_arrive_the_same_is_refused(value):
    with pytest.raises(UsageError, match="tenant must travel as JSON"):
        RequestContext(values={tenant: value}).snapshot()


def test_a_model_object_and_an_oversized_value_are_refused():
    with pytest.raises(UsageError, match="endpoint"):
        RequestContext(model=ScriptedModel([])).snapshot()
    with pytest.raises(LimitError, match="1 MiB"):
        RequestContext(values={tenant: "x" * 2**20}).snapshot()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"version": 2}, "quota"),
        ({"made": ["nothing"]}, "made values"),
        ({"version": None}, "not a snapshot"),
        ({"owner": 1}, "owner"),
        ({"calls": {"send": None}}, "count for 'send'"),
        ({"budget": {"coins": 1}}, "unknown field"),
    ],
)
def test_a_bad_snapshot_is_explained(change, message):
    with pytest.raises(UsageError, match=message):
        RequestContext.restore(RequestContext().snapshot() | change)


names = st.sampled_from(
    [*RequestContext().snapshot(), "made", "quota", "timeout", "max_turns", "max_cost", "tenant"]
)
leaf = st.none() | st.booleans() | st.integers() | st.floats() | names | st.just(9**999)
anything = leaf | st.lists(leaf, max_size=2) | st.dictionaries(names, leaf, max_size=2)


@given(st.dictionaries(names, anything, max_size=2))
def test_a_damaged_snapshot_is_refused_or_is_a_working_request(damage):
    ctx = None
    with suppress(RingfenceError):
        ctx = RequestContext.restore(RequestContext().snapshot() | damage)
    assert ctx is None or through_json(ctx).owner == ctx.owner


def test_a_huge_timeout_is_refused():
    with pytest.raises(UsageError):
        RequestContext.restore(RequestContext().snapshot() | {"budget": {"timeout": 9**999}})


def nested(depth):
    value = []
    for level in range(depth - 1):
        value = [value] if level % 2 else {"in": value}
    return value


def test_a_snapshot_may_nest_100_deep():
    deepest = nested(98)  # The snapshot and its values are two more.
    assert tenant.get(ctx=through_json(RequestContext(values={tenant: deepest}))) == deepest


@pytest.mark.parametrize("depth", [99, 1200, 30_000])
def test_deeper_nesting_is_refused_at_both_ends(depth):
    with pytest.raises(LimitError, match="nests over 100 deep"):
        RequestContext(values={tenant: nested(depth)}).snapshot()
    with pytest.raises(LimitError, match="nests over 100 deep"):
        RequestContext.restore(RequestContext().snapshot() | {"values": {"tenant": nested(depth)}})
