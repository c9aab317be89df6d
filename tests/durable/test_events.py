import asyncio

import pytest

from ringfence import Agent, Hook, Message
from ringfence.durable import DurableRuns, scope
from ringfence.errors import ModelError, UsageError
from ringfence.models import ModelReply
from ringfence.store import open_store
from tests.durable.kit import ada, events, finished, lapse, text_of


@pytest.fixture(autouse=True)
def quick_batches(monkeypatch):
    monkeypatch.setattr(scope, "BATCH_SECONDS", 0)


class Talker:
    """Says "Hel", and then waits to be told how to go on."""

    def __init__(self):
        self.orders = asyncio.Queue()

    async def respond(self, request):
        await request.emit("text", "Hel")
        if isinstance(order := await self.orders.get(), Exception):
            raise order
        await request.emit("text", order)
        return ModelReply(Message("assistant", "Hel" + order))


async def talking(store, **options):
    agent = Agent(model=(talker := Talker()), **options)
    runs = DurableRuns(store, [agent])
    await runs.start(ada(), agent, "go", id="r", conversation="c")
    working = asyncio.create_task(runs.resume(ada(), "r"))
    assert (await anext(runs.events(ada(), "r"))).text == "Hel"
    return runs, talker, working


async def test_a_reply_that_is_asked_for_again_is_withdrawn(store):
    runs, talker, working = await talking(store)
    await lapse(store, "r")
    await working
    talker.orders.put_nowait("lo")
    await runs.resume(ada(), "r")
    seen = await events(runs, "r")
    assert [(e.type, e.text) for e in seen[:2]] == [("text", "Hel"), ("reset", "Hel")]
    assert text_of(seen) == seen[-1].result.output == "Hello"
    for after in range(len(seen) + 1):
        assert await events(runs, "r", after) == seen[after:]
    with pytest.raises(UsageError, match="has"):
        await events(runs, "r", len(seen) + 1)


async def test_a_hooks_retry_withdraws_the_failed_reply():
    class Retry(Hook):
        async def on_model(self, ctx, request, proceed):
            try:
                return await proceed(request)
            except ModelError:
                return await proceed(request)

    runs, talker, working = await talking(open_store("memory:"), hooks=[Retry()])
    for order in (ModelError("broke"), "p"):
        talker.orders.put_nowait(order)
    assert (await working).result.output == text_of(await events(runs, "r")) == "Help"


@pytest.mark.parametrize("how", ["cancel", ModelError("broke"), OSError()])
async def test_a_stopped_answer_is_kept_and_marked(store, how):
    runs, talker, working = await talking(store)
    await runs.cancel(ada(), "r") if how == "cancel" else talker.orders.put_nowait(how)
    await working
    result = (await runs.get(ada(), "r")).result
    assert result.messages[1:] == (Message("assistant", "Hel", is_error=True),)
    assert result.text == text_of(await events(runs, "r")) == "Hel"
    assert store.get("ada", "conversation", "c").data["parts"] == 1


async def test_a_long_answer_is_stored_in_few_entries():
    class Chatty:
        async def respond(self, request):
            for _ in range(20_000):
                await request.emit("text", "x")
            await request.emit("text", "")
            return ModelReply(Message("assistant", "x" * 20_000))

    store = open_store("memory:")
    run = await finished(store, Agent(model=Chatty()))
    assert text_of(await events(DurableRuns(store, []), run.id)) == "x" * 20_000
    assert len(store.export("ada")["journals"][0]["entries"]) < 10
