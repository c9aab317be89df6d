import asyncio
import copy
import threading
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from ringfence import Agent, Message, RequestContext, ToolCall, Usage
from ringfence._messages import keep_partial
from ringfence.errors import ConflictError, ModelError, StoreError, UsageError
from ringfence.limits import Quota, ledger
from ringfence.limits import quota as module
from ringfence.models import FallbackModel, ModelReply, Price, ScriptedModel
from ringfence.store import Write, open_store
from tests.durable.kit import finished
from tests.models.server import FakeServer, Raw, Turn, chunk, sse
from tests.services import until

DOLLAR = Price(input=10_000, output=0)  # for one `reply()`


def reply():
    return ModelReply(Message("assistant", "ok"), input_tokens=100, output_tokens=10)


class Model:
    def __init__(self, before=None, price=DOLLAR):
        self.before, self.price, self.calls = before, price, 0

    async def respond(self, request):
        self.calls += 1
        if self.before:
            await self.before()
        return reply()


def run(quota, model=None, owner="ada", **options):
    ctx = RequestContext(owner=owner, quota=quota)
    return Agent(model=model or Model(), **options).run("Go.", ctx=ctx)


def spent(quota, owner="ada"):
    return quota.spent(RequestContext(owner=owner))


@pytest.fixture
def sqlite(tmp_path):
    with open_store(f"sqlite:///{tmp_path}/db") as store:
        yield store


@pytest.fixture
def clock(monkeypatch):
    def move(*moment):
        now = datetime(*moment, tzinfo=UTC).timestamp()
        monkeypatch.setattr(module, "time", SimpleNamespace(time=lambda: now))

    move(2026, 12, 25)
    return move


pytestmark = pytest.mark.usefixtures("clock")


@pytest.mark.parametrize("limit", [{"max_cost": 2}, {"max_tokens": 200}])
async def test_a_spent_quota_ends_the_run_and_spares_other_owners(any_store, limit):
    quota, model = Quota(any_store, **limit), Model()
    results = [await run(quota, model) for _ in range(3)]
    assert [r.stop_reason for r in results] == ["done", "done", "budget"]
    assert (results[2].problem.code, model.calls) == ("quota", 2)
    assert [r.usage.turns for r in results] == [1, 1, 0]
    usage = await spent(Quota(any_store))
    assert (usage, usage.cost) == (Usage(2, 0, 200, 20), 2)
    assert (await run(quota, owner="bo")).output == "ok"


async def test_a_limit_may_be_a_function_of_the_context(store):
    async def plan(ctx):
        return {"ada": 0, "bo": None, "cy": "ten"}[ctx.owner]

    quota = Quota(store, max_cost=plan, max_tokens=lambda ctx: 1000)
    assert [(await run(quota, owner=o)).stop_reason for o in ("ada", "bo")] == ["budget", "done"]
    with pytest.raises(UsageError, match="max_cost is 'ten'"):
        await run(quota, owner="cy")
    assert copy.deepcopy(quota) is quota
    assert "per='day'" in repr(quota)


async def test_calls_under_way_count(store):
    go, quota = asyncio.Event(), Quota(store, max_tokens=2500)
    model = Model(go.wait)
    runs = [asyncio.ensure_future(run(quota, model)) for _ in range(20)]
    while sum(task.done() for task in runs) + model.calls < 20:
        await asyncio.sleep(0.001)
    assert (model.calls, (await spent(quota)).tokens) == (3, 3 * 1005)
    go.set()
    await asyncio.gather(*runs)
    assert (await spent(quota)).tokens == 330


async def test_a_sub_agent_is_charged_too(store):
    quota = Quota(store, max_cost=1)
    helper = Agent(model=Model(), name="helper").as_tool(description="Helps.")
    boss = ScriptedModel([ToolCall(helper.name, {"prompt": "go"}), "never"], price=Price(0, 0))
    assert (await run(quota, boss, tools=[helper])).problem.code == "quota"


async def test_each_member_of_a_fallback_is_settled_at_its_own_price(store):
    async def fail():
        raise ModelError("down")

    async def cut():
        error = ModelError("cut off")
        keep_partial(error, reply())
        raise error

    quota = Quota(store, max_cost=50)
    result = await run(quota, FallbackModel(Model(fail), Model(cut), Model(price=Price(1e5, 0))))
    usage = await spent(quota)
    assert (usage.turns, usage.cost, result.usage.cost) == (2, 11, 11)


@pytest.mark.parametrize("begun", [True, False])
async def test_a_cancelled_call_is_charged_what_had_come(store, begun):
    quota, entered = Quota(store), asyncio.Event()

    async def hang():
        entered.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError as error:
            keep_partial(error, reply() if begun else None)
            raise

    task = asyncio.ensure_future(run(quota, Model(hang)))
    await entered.wait()
    task.cancel()
    await asyncio.wait([task])
    assert (await spent(quota)).cost == begun


@pytest.mark.parametrize(("write", "cost"), [(1, 0), (2, 1)], ids=["reserving", "settling"])
async def test_a_cancel_during_a_write_leaves_the_right_total(sqlite, monkeypatch, write, cost):
    quota, go, writes, real = Quota(sqlite), threading.Event(), [], sqlite.write

    def slow(*args):
        writes.append(args)
        assert len(writes) != write or go.wait(10)
        real(*args)

    monkeypatch.setattr(sqlite, "write", slow)
    task = asyncio.ensure_future(run(quota))
    await asyncio.to_thread(until, lambda: len(writes) == write)
    queued = asyncio.ensure_future(run(quota))
    await asyncio.sleep(0)
    for waiting in (task, queued):
        waiting.cancel()
    await asyncio.wait([task, queued])
    go.set()
    await asyncio.to_thread(until, lambda: len(writes) == 2)
    usage = await spent(quota)
    assert (usage.turns, usage.cost) == (cost, cost)


@pytest.mark.parametrize(
    ("per", "last"),
    [("minute", (1, 0, 0)), ("hour", (1, 0, 59)), ("day", (1, 23, 59)), ("month", (31, 23, 59))],
)
async def test_a_period_ends_in_utc(clock, per, last):
    quota = Quota(open_store("memory:"), per, max_cost=1)
    clock(2027, 1, 1)
    await run(quota)
    clock(2027, 1, *last, 59)
    assert (await run(quota)).stop_reason == "budget"
    clock(2027, *{"minute": (1, 1, 0, 1), "hour": (1, 1, 1), "day": (1, 2), "month": (2, 1)}[per])
    assert (await run(quota)).stop_reason == "done"


async def test_a_call_is_settled_in_its_own_period_and_old_ones_go(store, clock):
    quota = Quota(store)

    async def midnight():
        clock(2026, 12, 26)

    await run(quota, Model(midnight))
    assert (await spent(quota)).cost == 0
    await run(quota)
    clock(2026, 12, 25)
    assert (await spent(quota)).cost == 1
    clock(2026, 12, 27)
    await run(quota)
    (record,) = store.export("ada")["records"]
    assert {*record["data"]["periods"]} == {"2026-12-26", "2026-12-27"}


async def test_a_worker_whose_clock_is_far_ahead_wipes_no_total(clock):
    quota = Quota(open_store("memory:"), max_cost=2)
    for day in ((2027, 6, 1), (2026, 12, 25), (2026, 12, 26), (2026, 12, 25), (2026, 12, 26)):
        clock(*day)
        await run(quota)
    assert (await run(quota)).stop_reason == "budget"


async def test_a_server_that_counts_no_tokens_is_not_free():
    quota = Quota(open_store("memory:"), max_tokens=100)
    with FakeServer(Raw(sse([chunk({"content": "x" * 400}, "stop"), "[DONE]"]))) as server:
        async with server.model() as model:
            assert (await run(quota, model)).usage.tokens == 0
            assert (await run(quota, model)).problem.code == "quota"
    assert (await spent(quota)).tokens == 105


@pytest.mark.parametrize("keeps", [True, False])
async def test_a_durable_run_cannot_leave_its_quota_behind(keeps, caplog):
    store, model = open_store("memory:"), Model()
    quota = Quota(store, max_cost=0)

    def context(snapshot):
        return RequestContext(owner=snapshot["owner"], quota=quota if keeps else None)

    ctx = RequestContext(owner="ada", quota=quota)
    ended = await finished(store, Agent(model=model), ctx=ctx, context=context)
    assert (ended.result.problem.code == "quota", model.calls) == (keeps, 0)
    assert ("pass it again" in caplog.text) is not keeps


async def test_a_call_takes_two_writes_at_most_and_a_refusal_none(sqlite, monkeypatch):
    writes, real = [], sqlite.write
    monkeypatch.setattr(sqlite, "write", lambda *args: writes.append(1) or real(*args))
    await run(None)
    await run(Quota(sqlite, max_cost=0))
    assert not writes
    await run(Quota(sqlite))
    assert len(writes) == 2
    await asyncio.gather(*(run(Quota(sqlite)) for _ in range(200)))
    assert len(writes) <= 402
    assert (await spent(Quota(sqlite))).cost == 201


async def test_with_the_store_down_it_refuses_but_keeps_a_reply_that_was_paid_for(sqlite, caplog):
    async def crash():
        sqlite.close()

    quota, model = Quota(sqlite, max_cost=5), Model(crash)
    assert (await run(quota, model)).output == "ok"
    assert "keeps a model call's estimate" in caplog.text
    errors = await asyncio.gather(*(run(quota, model) for _ in range(3)), return_exceptions=True)
    assert ({*map(type, errors)}, len({*map(id, errors)}), model.calls) == ({StoreError}, 3, 1)


async def test_endless_conflicts_end_in_an_error(sqlite, monkeypatch):
    def conflict(*args):
        raise ConflictError("again")

    monkeypatch.setattr(sqlite, "write", conflict)
    monkeypatch.setattr(ledger, "CONTENTION_SECONDS", 0.02)
    with pytest.raises(StoreError, match="Too many workers"):
        await run(Quota(sqlite))


async def test_a_call_under_way_writes_nothing_back_after_an_erase(store, caplog):
    quota = Quota(store)

    async def leave():
        store.erase("ada")
        assert store.export("ada")["records"] == []
        await asyncio.to_thread(lambda: asyncio.run(run(quota)))  # A new request may spend.

    old = RequestContext(owner="ada", quota=quota)
    await run(quota, Model(leave))
    with pytest.raises(StoreError, match="erased"):
        await Agent(model=Model()).run("Go.", ctx=old)
    assert ((await spent(quota)).cost, caplog.text) == (1, "")


async def test_an_unknown_price_is_never_a_free_pass(store):
    quota = Quota(store, max_cost=5)
    with FakeServer(Turn("ok")) as server, pytest.raises(UsageError, match="price"):
        await run(quota, server.model())
    assert server.requests == []
    with pytest.raises(UsageError, match="price"):
        await run(quota, Model(price=None))
    assert (await spent(quota)).cost is None


async def test_mistakes_are_named():
    store = open_store("memory:")
    for mistake, named in [
        (lambda: Quota("memory:"), "open_store"),
        (lambda: Quota(store, "week"), "per is"),
        (lambda: Quota(store, max_cost=-1), "max_cost"),
        (lambda: Quota(store, max_tokens=0.5), "max_tokens"),
    ]:
        with pytest.raises(UsageError, match=named):
            mistake()
    with pytest.raises(UsageError, match="quota is for an owner"):
        await run(Quota(store), owner=None)
    with pytest.raises(UsageError, match="ModelReply"):
        await run(Quota(store), SimpleNamespace(respond=lambda request: asyncio.sleep(0, "text")))
    store.write("ada", Write("ringfence.quota", "day", {"format": 2}))
    with pytest.raises(StoreError, match="newer release"):
        await run(Quota(store))
