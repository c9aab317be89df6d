import asyncio
import logging
from dataclasses import replace

import pytest
from pydantic import BaseModel

from ringfence import Agent, Budget, Hook, RequestContext, RequestVar, RunResult, ToolCall, tool
from ringfence.durable import DurableRuns
from ringfence.errors import (
    ConflictError,
    ModelError,
    NotFoundError,
    Refused,
    StoreError,
    UsageError,
)
from ringfence.models import ScriptedModel
from ringfence.store import open_store
from ringfence.store.inner import Change, Key, journals
from tests.durable.kit import REFUND, Gate, ada, agent_of, events, finished, refunder, said, text_of

ECHO = agent_of(said)
tenant = RequestVar("tenant", default="", portable=True)
secret = RequestVar("secret", default="")


@pytest.fixture
def memory():
    return open_store("memory:")


async def test_a_run_is_started_in_one_place_and_worked_on_in_another(store):
    async def where(ctx: RequestContext):
        return f"{ctx.owner} {ctx.document} {tenant.get()} {secret.get()}."

    agent = agent_of(ToolCall("where"), said, tools=[where])
    web, ctx = DurableRuns(store, [agent]), ada(document="d", values={tenant: "t", secret: "s"})
    run = await web.start(ctx, agent, "go")
    assert (run.status, run.result, run.pending, run.prompt) == ("queued", None, (), "go")
    async with DurableRuns(store, [agent]):
        run = await web.wait(ctx, run.id)
    assert (run.status, run.result.output, run.result.document) == ("ended", "go|ada d t .", "d")
    assert (run.result.usage.turns, run.result.usage.tool_calls) == (2, 1)
    assert run == await web.get(ctx, run.id)


async def test_no_call_reaches_another_owners_run(memory):
    agent = refunder([])
    runs, eve = DurableRuns(memory, [agent]), RequestContext(owner="eve")
    run = await runs.resume(ada(), (await runs.start(ada(), agent, "go", id="r")).id)
    for call in (runs.get, runs.wait, runs.cancel, runs.resume):
        with pytest.raises(NotFoundError):
            await call(eve, "r")
    with pytest.raises(NotFoundError):
        await runs.decide(eve, "r", run.pending[0].id, approve=True)
    with pytest.raises(NotFoundError):
        await anext(runs.events(eve, "r"))
    with pytest.raises(UsageError, match="this request has none"):
        await runs.list(RequestContext())
    assert await runs.list(eve) == []
    assert (await runs.start(eve, agent, "hers", id="r")).prompt == "hers"
    assert await runs.list(ada()) == [run]


async def test_the_same_id_gives_the_same_run(store):
    paid = []
    agent = refunder(paid, needs_approval=False)
    async with DurableRuns(store, [agent, other := ECHO.replace(name="other")]) as runs:
        await asyncio.gather(*(runs.start(ada(), agent, "go", id="r") for _ in range(5)))
        await runs.wait(ada(), "r")
        assert (await runs.start(ada(), agent, "go", id="r")).result.output == "go|paid 7"
        for arguments in ((agent, "more"), (other, "go")):
            with pytest.raises(ConflictError, match="new id"):
                await runs.start(ada(), *arguments, id="r")
    assert len(paid) == 1


async def test_an_ended_run_goes_after_keep_and_its_id_gets_new_keys(store):
    paid = []
    agent = refunder(paid, needs_approval=False)
    runs = DurableRuns(store, [agent], keep=0)
    for _ in range(2):
        await runs.start(ada(), agent, "go", id="r")
        await runs.resume(ada(), "r")
        with pytest.raises(NotFoundError, match="expired"):
            await runs.get(ada(), "r")
        assert await runs.list(ada()) == []
    assert paid[0][2] != paid[1][2]
    async with DurableRuns(store, []):
        while store.export("ada")["journals"]:
            await asyncio.sleep(0.01)


async def test_list_is_newest_first_and_filters(memory):
    waits = refunder([], name="waits")
    runs = DurableRuns(memory, [ECHO, waits])
    for id, agent in (("a", ECHO), ("b", waits), ("c", ECHO)):
        await runs.start(ada(), agent, "go", id=id)
    await asyncio.gather(runs.resume(ada(), "a"), runs.resume(ada(), "b"))
    found = [(run.id, run.agent, run.status) for run in await runs.list(ada())]
    assert found == [("c", "agent", "queued"), ("b", "waits", "waiting"), ("a", "agent", "ended")]
    assert [run.id for run in await runs.list(ada(), status="waiting")] == ["b"]
    assert [run.id for run in await runs.list(ada(), limit=1)] == ["c"]


async def test_two_resumes_at_once_run_it_once(store):
    gate = Gate()
    agent = agent_of(ToolCall("gate"), said, tools=[gate.tool])
    runs = DurableRuns(store, [agent])
    await runs.start(ada(), agent, "go", id="r")
    both = [asyncio.create_task(runs.resume(ada(), "r")) for _ in range(2)]
    [loser], [winner] = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    gate.open.set()
    assert (loser.result().status, (await winner).status, gate.calls) == ("running", "ended", 1)


async def test_cancel_from_elsewhere_stops_the_worker(sql_url):
    gate = Gate()
    agent = agent_of(ToolCall("gate"), "never", tools=[gate.tool])
    with open_store(sql_url) as one, open_store(sql_url) as other:
        runs, elsewhere = DurableRuns(one, [agent], lease=3000), DurableRuns(other, [])
        await runs.start(ada(), agent, "go", id="r")
        working = asyncio.create_task(runs.resume(ada(), "r"))
        await gate.entered.wait()
        run = await elsewhere.cancel(ada(), "r")
        assert (run.result.stop_reason, run.result.usage.tool_calls) == ("cancelled", 1)
        assert "outcome unknown" in run.result.messages[-1].content
        assert (await working).result.messages == run.result.messages
        assert await elsewhere.cancel(ada(), "r") == run


async def test_a_cancelled_resume_hands_the_run_back(memory):
    gate = Gate(idempotent=True)
    agent = agent_of(ToolCall("gate"), said, tools=[gate.tool])
    runs = DurableRuns(memory, [agent])
    await runs.start(ada(), agent, "go", id="r")
    working = asyncio.create_task(runs.resume(ada(), "r"))
    await gate.entered.wait()
    working.cancel()
    await asyncio.wait([working])
    assert (working.cancelled(), (await runs.get(ada(), "r")).status) == (True, "queued")
    gate.open.set()
    assert (await runs.resume(ada(), "r")).result.output == "go|through"


async def test_erasing_the_owner_stops_a_run_and_leaves_nothing(store):
    gate = Gate()
    agent = agent_of(ToolCall("gate"), "never", tools=[gate.tool])
    async with DurableRuns(store, [agent]) as runs:
        await runs.start(ada(), agent, "private", id="r", conversation="c")
        await gate.entered.wait()
        store.erase("ada")
        gate.open.set()
        with pytest.raises(NotFoundError):
            await runs.wait(ada(), "r")
    assert (store.export("ada")["records"], store.export("ada")["journals"]) == ([], [])


async def test_context_gives_what_cannot_travel_at_each_attempt(memory):
    made, model = [], ScriptedModel([REFUND, lambda _: f"tenant's {secret.get()}"])

    def context(snapshot):
        made.append(ctx := RequestContext.restore(snapshot, values={secret: "key"}))
        ctx.model = model
        return ctx

    agent = refunder([])
    runs = DurableRuns(memory, [agent], context=context)
    run = await runs.resume(ada(), (await runs.start(ada(model="ollama:a"), agent, "go")).id)
    await runs.decide(ada(), run.id, run.pending[0].id, approve=True)
    result = (await runs.resume(ada(), run.id)).result
    assert (result.output, result.model) == ("tenant's key", "ollama:a")
    assert [ctx.closed for ctx in made] == [True, True]


def fail(_):
    raise OSError("password=hunter2")


async def cancel_itself(_):
    raise asyncio.CancelledError


def unauthorized(_):
    raise ModelError("401", status=401)


@pytest.mark.parametrize(
    ("step", "context", "code"),
    [
        ("ok", fail, "internal"),
        ("ok", lambda _: RequestContext(owner="eve"), "internal"),
        (fail, None, "internal"),
        (cancel_itself, None, "internal"),
        (unauthorized, None, "model_auth"),
    ],
)
async def test_a_failure_ends_the_run_with_a_problem(memory, caplog, step, context, code):
    result = (await finished(memory, agent_of(step), context=context)).result
    assert (result.stop_reason, result.problem.code) == ("error", code)
    assert "hunter2" not in str(memory.export("ada"))
    assert logging.ERROR in [record.levelno for record in caplog.records]


@pytest.mark.parametrize("what", ["model", "variable"])
async def test_what_cannot_be_stored_ends_the_run_and_loses_no_result(memory, caplog, what):
    async def spoil(ctx: RequestContext):
        if what == "model":
            ctx.model = ScriptedModel(["other", "other"])
        else:
            tenant.set({1, 2})
        return "spoiled"

    result = (await finished(memory, agent_of(ToolCall("spoil"), "no", tools=[spoil]))).result
    assert (result.problem.code, result.messages[-1].content) == ("internal", "spoiled")
    assert ("model=fn" if what == "model" else "must travel as JSON") in caplog.text


class Report(BaseModel):
    title: str


async def test_typed_output_is_corrected_and_read_back(memory):
    run = await finished(memory, agent_of("{}", '{"title": "Q3"}', output=Report))
    assert run.result.output == Report(title="Q3")
    assert "correction: That answer is not valid" in run.transcript()
    for agents in ([], [agent_of(output=list[int])]):
        assert (
            await DurableRuns(memory, agents).get(ada(), run.id)
        ).result.output == run.result.text


async def test_the_journal_holds_what_the_hooks_left(memory):
    class Guard(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            if prompt.content == "cached":
                return RunResult("done", "from the cache", (), ctx.usage, None, None)
            result = await proceed(replace(prompt, content="redacted"))
            if prompt.content == "bad":
                raise Refused("Not that.")
            return result

        async def on_tool(self, ctx, call, proceed):
            return replace(await proceed(call), content="checked")

    agent = refunder([], needs_approval=False, hooks=[Guard()])
    runs = DurableRuns(memory, [agent])
    for prompt, text in (("go", "redacted|checked"), ("cached", "from the cache")):
        id = (await finished(memory, agent, prompt)).id
        assert (await runs.get(ada(), id)).result.output == text_of(await events(runs, id)) == text
    refused = (await runs.get(ada(), (await finished(memory, agent, "bad")).id)).result
    assert (refused.problem.message, refused.text) == ("Not that.", "")


async def test_limits_outlive_an_attempt(memory):
    @tool(max_calls=1, per="run")
    async def once():
        return "once"

    @tool(needs_approval=True)
    async def ask():
        return "asked"

    steps = ToolCall("once"), ToolCall("ask"), ToolCall("once"), "never"
    agent = agent_of(*steps, tools=[once, ask])
    run = await finished(memory, agent, ctx=ada(budget=Budget(max_turns=3)))
    runs = DurableRuns(memory, [agent])
    await runs.decide(ada(), run.id, run.pending[0].id, approve=True)
    result = (await runs.resume(ada(), run.id)).result
    assert (result.stop_reason, result.usage.turns) == ("budget", 3)
    assert "once was skipped" in result.messages[-1].content


@pytest.mark.parametrize(
    ("entry", "message"), [('["open",2]', "Upgrade"), ('["start",[],null]', "damaged")]
)
async def test_a_newer_or_damaged_journal_is_named(memory, entry, message):
    change = Change(key=Key("ada", "run", "r"), entries=[entry], state="queued", lane="2:agent")
    await journals(memory).commit(replace(change, due_in=0))
    async with DurableRuns(memory, [ECHO]) as runs:
        with pytest.raises(StoreError, match=message):
            await runs.get(ada(), "r")


def test_sync_code_has_the_same_calls(store):
    paid = []
    agent = refunder(paid)
    with DurableRuns(store, [agent]).sync as runs:
        with pytest.raises(UsageError, match="already"):
            runs.__enter__()
        run = runs.wait(ada(), runs.start(ada(), agent, "go").id)
        assert runs.list(ada(), status="waiting") == [runs.get(ada(), run.id)]
        runs.decide(ada(), run.id, run.pending[0].id, approve=True)
        assert list(runs.events(ada(), run.id))[-1].result.output == "go|paid 7"
    assert runs.resume(ada(), run.id) == runs.cancel(ada(), run.id)


class Quota:
    async def spent(self, ctx): ...


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda s, r: DurableRuns("memory:", []), "open_store"),
        (lambda s, r: DurableRuns(s, ECHO), r"\[agent\]"),
        (lambda s, r: DurableRuns(s, [ECHO, Agent()]), "Two agents"),
        (lambda s, r: DurableRuns(s, [], lease=0), "above 0"),
        (lambda s, r: r.start(ada(), Agent(), "go"), "agents="),
        (lambda s, r: r.start(RequestContext(), ECHO, "go"), "owner="),
        (lambda s, r: r.start("ada", ECHO, "go"), "RequestContext"),
        (lambda s, r: r.start(ada(), ECHO, "go", id=7), "200 characters"),
        (lambda s, r: r.start(ada(), ECHO, "go", if_busy="wait"), "'queue' or 'refuse'"),
        (lambda s, r: r.start(ada(model=ScriptedModel([])), ECHO, "go"), "model=fn"),
        (lambda s, r: r.start(ada(quota=Quota()), ECHO, "go"), "quota=quota"),
        (lambda s, r: r.list(ada(), status="done"), "waiting or ended"),
        (lambda s, r: r.decide(ada(), "r", "c", approve="yes"), "True or False"),
    ],
)
async def test_a_mistake_names_its_fix(memory, mistake, fix):
    with pytest.raises(UsageError, match=fix):
        await mistake(memory, DurableRuns(memory, [ECHO]))


async def test_a_users_own_store_and_an_odd_id_are_refused(own_store, memory):
    with pytest.raises(UsageError, match="open_store"):
        DurableRuns(own_store, [])
    with pytest.raises(NotFoundError):
        await DurableRuns(memory, []).get(ada(), None)
