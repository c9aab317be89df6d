import asyncio
import time

import pytest

from ringfence import Agent, Conversation, Hook, Message, RequestContext, ToolCall
from ringfence.agent.conversations import value
from ringfence.durable import DurableRuns
from ringfence.durable.story import Story
from ringfence.errors import ConflictError, LimitError, ModelError, StoreError
from ringfence.store import Write, open_store
from ringfence.store.inner import Change, Held, Key, journals
from tests.durable.kit import Gate, ada, agent_of, refunder, said

ECHO = agent_of(said)


def prompts(store):
    return [m.content for m in Conversation.load(ada(), store, "c").messages if m.is_prompt]


async def test_runs_of_one_conversation_go_in_order_and_see_each_other(store):
    runs = DurableRuns(store, [ECHO])
    await ECHO.run("plain", ctx=ada(), conversation=Conversation(store, "c"))
    for prompt in "abcd":
        await runs.start(ada(), ECHO, prompt, id=prompt, conversation="c")
    assert (await runs.resume(ada(), "c")).status == "queued"
    await runs.cancel(ada(), "b")
    async with runs, DurableRuns(store, [ECHO]):
        last = (await runs.wait(ada(), "d")).result
    assert (last.output, prompts(store)) == ("plain|a|c|d", ["plain", "a", "c", "d"])
    assert last.messages == Conversation.load(ada(), store, "c").messages
    assert [len(run.result.messages) for run in await runs.list(ada())] == [8, 6, 0, 4]
    Conversation(store, "c").delete(ada())
    assert len((await runs.get(ada(), "d")).result.messages) == 2


async def test_a_waiting_run_keeps_its_conversation_from_everyone(store):
    agent = refunder([])
    runs = DurableRuns(store, [agent], keep=5000)
    run = await runs.resume(ada(), (await runs.start(ada(), agent, "go", conversation="c")).id)
    until = store.get("ada", "conversation", "c").data["lease"]
    assert until == pytest.approx(time.time() + 5000, abs=60)
    with pytest.raises(ConflictError, match="one at a time"):
        await ECHO.run("no", ctx=ada(), conversation=Conversation(store, "c"))
    with pytest.raises(ConflictError):
        Conversation(store, "c").delete(ada())
    with pytest.raises(ConflictError, match="one at a time"):
        await runs.start(ada(), agent, "no", conversation="c", if_busy="refuse")
    same = await runs.start(ada(), agent, "go", conversation="c", id=run.id, if_busy="refuse")
    assert same == run
    await runs.cancel(ada(), run.id)
    after = await ECHO.run("next", ctx=ada(), conversation=Conversation(store, "c"))
    assert after.output == "go|The call was cancelled; it was not run.|next"


async def test_of_many_that_refuse_to_wait_one_starts(store):
    runs = DurableRuns(store, [ECHO])
    starts = (runs.start(ada(), ECHO, "go", conversation="c", if_busy="refuse") for _ in range(8))
    outcomes = await asyncio.gather(*starts, return_exceptions=True)
    assert sum(isinstance(outcome, ConflictError) for outcome in outcomes) == 7


async def test_a_run_waits_for_a_plain_one(store):
    gate = Gate()
    slow = agent_of(ToolCall("gate"), "ok", tools=[gate.tool])
    plain = asyncio.create_task(slow.run("plain", ctx=ada(), conversation=Conversation(store, "c")))
    await gate.entered.wait()
    async with DurableRuns(store, [ECHO]) as runs:
        run = await runs.start(ada(), ECHO, "later", conversation="c")
        assert (await runs.resume(ada(), run.id)).status == "queued"
        gate.open.set()
        assert (await runs.wait(ada(), run.id)).result.output == "plain|through|later"
    assert (await plain).output == "ok"


async def test_a_later_run_that_slipped_in_does_not_wait_for_the_one_that_waits_for_it(store):
    runs, early = DurableRuns(store, [ECHO]), Key("ada", "run", "early")
    await runs.start(ada(), ECHO, "0", id="first", conversation="c")
    await runs.start(ada(), ECHO, "early", id="early", conversation="c")
    await runs.resume(ada(), "first")
    await journals(store).commit(Change(key=early, queue=""))  # As if it were not stored yet.
    await runs.start(ada(), ECHO, "late", id="late", conversation="c")
    await journals(store).commit(Change(key=early, queue="c"))
    async with runs:
        assert (await runs.wait(ada(), "early")).result.output == "0|late|early"


async def test_the_document_is_carried_as_for_a_plain_run(store):
    async def move(ctx: RequestContext):
        ctx.document = f"{ctx.document}+"

    agent = agent_of(ToolCall("move"), "ok", tools=[move])
    async with DurableRuns(store, [agent]) as runs:
        for given, expected in (("a", "a+"), ("a", "a++"), ("b", "b+")):
            run = await runs.start(ada(document=given), agent, "go", conversation="c")
            assert (await runs.wait(ada(), run.id)).result.document == expected
    assert Conversation.load(ada(), store, "c").document == "b+"


async def test_a_refused_prompt_is_not_kept():
    def picky(request):
        if "bad" in said(request):
            raise ModelError("no", code="refused")
        return "ok"

    store, agent = open_store("memory:"), agent_of(picky)
    async with DurableRuns(store, [agent]) as runs:
        for prompt in ("one", "bad", "two"):
            await runs.wait(ada(), (await runs.start(ada(), agent, prompt, conversation="c")).id)
    assert prompts(store) == ["one", "two"]


async def test_a_full_conversation_refuses_a_run_at_once_or_when_its_turn_comes(monkeypatch):
    monkeypatch.setattr(value, "MAX_MESSAGES", 2)
    runs = DurableRuns(open_store("memory:"), [ECHO])
    for id in "ab":
        await runs.start(ada(), ECHO, "go", id=id, conversation="c")
    await runs.resume(ada(), "a")
    assert (await runs.resume(ada(), "b")).result.problem.code == "too_long"
    with pytest.raises(LimitError):
        await runs.start(ada(), ECHO, "go", conversation="c")


@pytest.mark.parametrize("waits", [False, True])
async def test_a_conversation_that_an_old_worker_took_after_its_term_is_left_alone(caplog, waits):
    store = open_store("memory:")

    async def overtaken():
        head = store.get("ada", "conversation", "c").data | {"lease": 0}
        del head["holder"]
        store.write("ada", Write("conversation", "c", head))

    steps = ToolCall("overtaken"), *[ToolCall("gate")] * waits, "ok"
    agent = agent_of(*steps, tools=[overtaken, Gate(needs_approval=True).tool])
    runs = DurableRuns(store, [agent])
    run = await runs.resume(ada(), (await runs.start(ada(), agent, "go", conversation="c")).id)
    assert store.get("ada", "conversation", "c").data["lease"] == 0
    if waits:
        await runs.decide(ada(), run.id, run.pending[0].id, approve=False)
        run = await runs.resume(ada(), run.id)
    assert (run.result.output, prompts(store)) == ("ok", [])
    assert "lost its conversation" in caplog.text


@pytest.mark.parametrize("hooked", [False, True])
async def test_a_run_that_is_cancelled_before_its_first_reply_keeps_its_prompt(store, hooked):
    asked = asyncio.Event()

    class Silent:
        async def respond(self, request):
            asked.set()
            await asyncio.Event().wait()

    class Censor(Hook):
        async def on_run(self, ctx, agent, prompt, proceed):
            return await proceed(Message("user", "***"))

    agent = Agent(model=Silent(), hooks=[Censor()] * hooked)
    async with DurableRuns(store, [agent]) as runs:
        run = await runs.start(ada(), agent, "go", conversation="c")
        await asked.wait()
        result = (await runs.cancel(ada(), run.id)).result
    assert [m.content for m in result.messages] == prompts(store) == ["***" if hooked else "go"]


async def test_the_prompt_of_a_request_that_cannot_be_made_is_not_kept():
    runs = DurableRuns(store := open_store("memory:"), [ECHO], context=lambda snapshot: 1 / 0)
    run = await runs.resume(ada(), (await runs.start(ada(), ECHO, "go", conversation="c")).id)
    assert (run.result.stop_reason, prompts(store)) == ("error", [])


@pytest.mark.parametrize("harm", [{"entries": ["[]"]}, {"data": {}}])
async def test_cancelling_a_damaged_run_frees_its_conversation(store, harm, caplog):
    agent = refunder([])
    runs = DurableRuns(store, [agent, echo := ECHO.replace(name="echo")])
    await echo.run("before", ctx=ada(document="a.md"), conversation=Conversation(store, "c"))
    for id in ("holder", "in line"):
        await runs.start(ada(), agent, id, id=id, conversation="c")
        await runs.resume(ada(), id)
        await journals(store).commit(Change(key=Key("ada", "run", id), **harm))
    await runs.start(ada(), echo, "after", id="after", conversation="c")
    for id in ("in line", "holder"):
        assert (await runs.resume(ada(), "after")).status == "queued"
        run = await runs.cancel(ada(), id)
        assert (run.prompt, run.status, run.result.stop_reason) == (id, "ended", "cancelled")
    result = (await runs.resume(ada(), "after")).result
    assert (result.output, result.document) == ("before|after", "a.md")
    assert "lost its conversation" not in caplog.text


async def test_a_run_with_no_entry_to_read_is_cancelled_unless_it_is_a_newer_releases():
    runs = DurableRuns(store := open_store("memory:"), [ECHO])
    for id, entry, lane in (("old", "{", "1:agent"), ("new", '["open",2]', "2:agent")):
        key = Key("ada", "run", id)
        await journals(store).commit(Change(key=key, entries=[entry], state="queued", lane=lane))
    assert (await runs.cancel(ada(), "old")).status == "ended"
    with pytest.raises(StoreError, match="damaged"):
        await runs.cancel(ada(), "old")
    with pytest.raises(StoreError, match="Upgrade"):
        await runs.cancel(ada(), "new")


async def two_in_line():
    """The conversation is free, and the runs `b` and `c` wait for it."""
    runs = DurableRuns(store := open_store("memory:"), [ECHO])
    for id in "abc":
        await runs.start(ada(), ECHO, id, id=id, conversation="c")
    await runs.resume(ada(), "a")
    return store, runs


async def test_a_free_conversation_goes_to_the_first_in_line_only():
    _, runs = await two_in_line()
    assert (await runs.resume(ada(), "c")).status == "queued"


async def test_a_reservation_does_not_pass_a_lease_that_a_plain_run_has_renewed_since():
    store, runs = await two_in_line()
    log, key, books = journals(store), Key("ada", "conversation", "c"), runs._books
    _, reservation = await books.reserve(await books.read(Story(Key("ada", "run", "b"))))
    await log.commit(Change(key=key, lease=(lease := log.lease(key, 30)), take=True))
    lease.drop()
    with pytest.raises(Held):
        await log.commit(reservation)


async def test_a_conversation_that_is_taken_between_two_reads_is_busy():
    store = open_store("memory:")
    runs, rival = DurableRuns(store, [ECHO]), DurableRuns(store, [ECHO])
    read = runs._books.conversation

    async def overtaken(story):
        await rival.start(ada(), ECHO, "first", id="first", conversation="c")
        return await read(story)

    runs._books.conversation = overtaken
    with pytest.raises(ConflictError, match="one at a time"):
        await runs.start(ada(), ECHO, "second", conversation="c", if_busy="refuse")
