"""Usage, cost, what remains, quotas and deadlines."""

import asyncio
import copy
import copyreg
import pickle
import time
from dataclasses import astuple

import pytest

from ringfence import Agent, Budget, RequestContext, ToolCall, Usage
from ringfence.context import inner
from ringfence.errors import UsageError
from ringfence.models import ScriptedModel


class Quota:
    async def spent(self, ctx):
        return Usage()


def test_usages_add_up():
    priced, unpriced = Usage(1, 2, 3, 4, 1, cost=0.1), Usage(1, 0, 5, 5)
    assert sum([priced] * 3, Usage()) == sum([priced] * 3) == Usage(3, 6, 9, 12, 3)
    assert sum([priced] * 3, Usage()).cost == 0.3
    assert (Usage().cost, unpriced.cost, (priced + unpriced).cost) == (0, None, None)
    for wrong in (lambda: priced + 1, lambda: 1 + priced):
        with pytest.raises(TypeError):
            wrong()


def test_the_cost_is_kept_by_copies_and_is_no_field():
    usage = Usage(1, cost=0.25)
    assert (pickle.loads(pickle.dumps(usage)).cost, copy.deepcopy(usage).cost) == (0.25, 0.25)
    assert (usage, astuple(usage)) == (Usage(1), (1, 0, 0, 0, 0))
    assert ("cost=0.25" in repr(usage), "cost" in repr(Usage(1))) == (True, False)


def test_values_that_were_pickled_with_no_cost_open():
    budget, usage = (copyreg.__newobj__(kind) for kind in (Budget, Usage))
    budget.__setstate__([5, None, None, None])
    usage.__setstate__([1, 0, 2, 3, 0])
    assert (budget, usage.tokens, usage.cost) == (Budget(max_turns=5), 5, None)
    assert not hasattr(budget, "max_coins")


def test_a_cost_limit_refuses_the_turn_after_it_is_reached():
    ctx = RequestContext(budget=Budget(max_cost=0.8))
    meter = inner.meter(ctx.child(budget=Budget(max_turns=100)))
    while meter.take_turn() is None:
        meter.charge(10, 5, 2, 0.1)
    assert (ctx.usage, ctx.usage.cost, meter.limits_cost()) == (Usage(8, 0, 80, 40, 16), 0.8, True)
    meter.charge(1, 1, 0, None)
    assert (ctx.usage.cost, ctx.remaining.max_cost) == (None, 0)
    assert not inner.meter(RequestContext(budget=Budget(max_turns=1))).limits_cost()
    with pytest.raises(UsageError, match="US dollars"):
        Budget(max_cost="5")


def test_what_remains_is_the_tightest_of_each_limit():
    ctx = RequestContext(budget=Budget(max_turns=2, max_tokens=100, max_cost=1, timeout=60))
    child = ctx.child(budget=Budget(max_turns=5, max_tool_calls=3, max_tokens=50, timeout=600))
    meter = inner.meter(child)
    meter.take_turn(), meter.take_call("look", None), meter.charge(10, 5, 0, 0.3)
    left = child.remaining
    assert (left.max_turns, left.max_tool_calls, left.max_tokens, left.max_cost) == (1, 2, 35, 0.7)
    assert 0 < left.timeout <= 60
    assert RequestContext().remaining == Budget()


def test_earlier_attempts_show_in_the_usage_and_spend_nothing():
    ctx = RequestContext(budget=Budget(max_turns=1))
    meter = inner.meter(child := ctx.child())
    meter.carry_in(Usage(5, cost=0.5))
    assert meter.take_turn() is None
    assert (child.usage.turns, child.usage.cost, ctx.usage.turns) == (6, 0.5, 1)


def test_no_turn_starts_after_the_deadline():
    assert inner.meter(RequestContext(budget=Budget(timeout=0))).take_turn() == "timeout"


def test_a_quota_stays_with_its_request():
    ctx = RequestContext(owner="ada", quota=(quota := Quota()))
    saved = ctx.child().fork().snapshot()
    for kept in (ctx.child(), ctx.fork(), RequestContext.restore(saved, quota=quota)):
        assert inner.quota(kept) is quota
    for mistake in (lambda: RequestContext.restore(saved), lambda: RequestContext(quota=5)):
        with pytest.raises(UsageError, match="quota"):
            mistake()


def test_only_a_new_limit_makes_a_snapshot_of_the_new_format():
    plain = RequestContext(budget=Budget(max_turns=1)).snapshot()
    assert (plain["version"], "quota" in plain, "max_cost" in plain["budget"]) == (1, False, False)
    saved = RequestContext(budget=Budget(max_cost=0.5)).child().snapshot()
    assert (saved["version"], RequestContext.restore(saved).remaining.max_cost) == (2, 0.5)


@pytest.fixture
def clock(monkeypatch):
    """`time.monotonic`, which a test moves by hand."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_a_deadline_follows_a_faked_clock_whatever_its_zero(request):
    ctx = RequestContext(budget=Budget(timeout=600))
    clock = request.getfixturevalue("clock")
    for zero, left in ((1.8e9, 500), (0, 400)):
        clock[0] = zero
        assert inner.meter(ctx).take_turn() is None
        clock[0] += 100
        assert ctx.remaining.timeout == pytest.approx(left, abs=20)

    def wait() -> None:
        clock[0] += 500

    agent = Agent(tools=[wait], model=ScriptedModel([ToolCall("wait"), "Done"]))
    assert agent.run_sync("Go", ctx=ctx).stop_reason == "timeout"


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock starts at 0, and leaps over every wait."""

    now = 0.0

    def __init__(self):
        super().__init__()
        self._selector.select = self.leap

    def leap(self, timeout):
        self.now += timeout or 0
        return []

    def time(self):
        return self.now


@pytest.mark.parametrize("made_on_the_loop", [False, True])
def test_a_deadline_follows_an_event_loops_own_clock(made_on_the_loop):
    async def wait() -> None:
        await asyncio.sleep(400)

    agent = Agent(tools=[wait], model=ScriptedModel([ToolCall("wait"), "Done"]))

    async def main(ctx):
        ctx = ctx or RequestContext(budget=Budget(timeout=600))
        reasons = [(await agent.run("Go", ctx=ctx)).stop_reason for _ in range(2)]
        return reasons, asyncio.get_running_loop().time()

    early = None if made_on_the_loop else RequestContext(budget=Budget(timeout=600))
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(main(early)) == (["done", "timeout"], pytest.approx(600, abs=20))
