"""What the model is shown when an agent has a memory."""

import asyncio
import re
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfence import Agent, Conversation, Message, RequestContext, ToolCall
from ringfence._messages.saved import check_history
from ringfence.errors import ToolError, UsageError
from ringfence.memory import TieredMemory
from ringfence.models import (
    Image,
    ModelRequest,
    ScriptedModel,
)
from ringfence.store import open_store
from tests.models.server import FakeServer, Turn


class Watched:
    def __init__(self, steps):
        self.script, self.requests = ScriptedModel(steps), []

    async def respond(self, request):
        self.requests.append(request)
        return await self.script.respond(request)


def tokens(request):
    calls = (str(dict(c.arguments)) for m in request.messages for c in m.tool_calls)
    texts = (request.instructions, *(m.content for m in request.messages), *calls)
    return sum(len(text.encode()) for text in texts) / 4


async def echo(text: str, times: int = 1) -> str:
    return text * times


@pytest.fixture
def ada():
    return RequestContext(owner="ada")


@pytest.fixture
def store():
    return open_store("memory:")


async def shown(memory, ctx, messages, instructions=""):
    async def proceed(request):
        return request

    return await memory.on_model(ctx, ModelRequest(instructions, tuple(messages)), proceed)


async def recall(memory, ctx, **arguments):
    (tool,) = await memory.get_tools(ctx)
    return await tool.invoke(ctx, arguments)


def chat(turns, start=0):
    return [
        message
        for n in range(start, start + turns)
        for message in (Message("user", f"question q{n}q " * 9), Message("assistant", f"a{n}a"))
    ]


async def test_500_turns_stay_within_the_budget_and_the_first_is_recalled(store, ada):
    memory, conversation = TieredMemory(store), Conversation()
    model = Watched([ToolCall("echo", {"text": "lorem ", "times": 60}), "Noted."])
    agent = Agent("Be brief. " * 100, tools=[echo], model=model, memory=memory)
    await agent.run("My locker code is 4711.", ctx=ada, conversation=conversation)
    for n in range(499):
        await agent.run(f"Message {n} is about my day.", ctx=ada, conversation=conversation)
    sizes = [*map(tokens, model.requests)]
    assert 5000 < max(sizes) <= 8000
    assert min(sizes[200:]) > 2500
    assert len(conversation.messages) == 2000
    last = model.requests[-1]
    assert "recall" in last.instructions
    assert "recall" not in model.requests[0].instructions
    # The very objects, which keep their wire form, and a start that seldom moves.
    assert set(map(id, last.messages)) <= set(map(id, conversation.messages))
    assert len({id(request.messages[0]) for request in model.requests}) < 50

    steps = [
        ToolCall("recall", {"query": "what is my locker code"}),
        lambda r: r.messages[-1].content,
    ]
    asker = Agent(model=ScriptedModel(steps), memory=memory)
    result = await asker.run("My code?", ctx=ada, conversation=conversation)
    assert "4711" in result.output.split("\n\n")[0]
    result = await asker.run("Her code?", ctx=RequestContext(owner="bob"))
    assert result.output.startswith("Nothing matches")


async def test_one_long_run_keeps_its_prompt_its_script_and_a_valid_wire_form(store, ada):
    memory = TieredMemory(store, hot_tokens=500)
    steps = [ToolCall("echo", {"text": f"step-{n}-x ", "times": 20}) for n in range(200)]
    model = Watched([*steps, "End."])
    agent = Agent(tools=[echo], model=model, memory=memory, max_turns=201)
    assert (await agent.run("The goal.", ctx=ada)).output == "End."
    assert max(map(tokens, model.requests)) <= 500
    assert {request.messages[0].content for request in model.requests} == {"The goal."}
    for wire in ("openai", "anthropic"):
        with FakeServer(Turn("ok")) as server:
            async with server.model(wire) as provider:
                await provider.respond(model.requests[-1])
        sent = server.requests[0].json["messages"]
        roles = "".join(message["role"][0] for message in sent)
        assert re.fullmatch("s?u(a[tu]){1,9}", roles)
    assert "step-117-x" in memory.search(ada, "step 117")[0][1]


@pytest.mark.parametrize("text", ["filler ", "日本語"])
async def test_an_oversized_result_is_cut_and_can_be_read_back_whole(store, ada, text):
    memory, whole = TieredMemory(store), text * 9000 + " needle " + text * 3000
    call = ToolCall("echo", {"text": ""}, "c1")
    history = [Message("user", "Go."), Message("assistant", "", (call,))]
    history.append(Message("tool", whole, (), "c1", True))
    request = await shown(memory, ada, history)
    stub = request.messages[-1]
    assert tokens(request) < 1100
    assert (stub.tool_call_id, stub.is_error, stub.content[:50]) == ("c1", True, whole[:50])
    key, offset, parts = re.search(r'key="(.+?)"', stub.content)[1], 0, []
    while offset is not None:
        page = await recall(memory, ada, key=key, offset=offset)
        found = re.fullmatch(r"\[.*?]\n(.*?)(?:\n\[More: .* offset=(\d+)\)])?", page, re.DOTALL)
        parts.append(found[1])
        offset = found[2] and int(found[2])
    assert "".join(parts) == whole
    assert " needle " in await recall(memory, ada, query="needle")
    store.close()  # The next turn needs no store.
    assert (await shown(memory, ada, history)).messages[-1] == stub


async def test_many_parallel_results_share_the_room(store, ada):
    calls = [ToolCall("echo", {"text": f"{n} ", "times": 1500}) for n in range(20)]
    model = Watched([[*calls, ToolCall("echo", {"text": "small"})], "End."])
    await Agent(tools=[echo], model=model, memory=TieredMemory(store)).run("Go.", ctx=ada)
    assert tokens(model.requests[-1]) < 4500
    assert model.requests[-1].messages[-1].content == "small"


STEP = st.one_of(
    st.tuples(st.sampled_from(["user", "fix", "assistant"]), st.integers(0, 200)),
    st.tuples(st.just("calls"), st.lists(st.integers(0, 3000), min_size=1, max_size=3)),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(STEP, max_size=40), st.booleans())
def test_any_history_stays_valid_and_loses_nothing(steps, forgetful):
    ada, store = RequestContext(owner="ada"), open_store("memory:")
    memory = TieredMemory(store, hot_tokens=400, max_chars=1 if forgetful else 10**7)

    async def main():
        history = [Message("user", "first")]
        for n, (kind, size) in enumerate(steps):
            if kind == "calls":
                calls = tuple(ToolCall("t", {}, f"{n}-{i}") for i in range(len(size)))
                history.append(Message("assistant", "", calls))
                for call, length in zip(calls, size, strict=True):
                    history.append(Message("tool", f"<{call.id}>" + "x" * length, (), call.id))
            else:
                role = "assistant" if kind == "assistant" else "user"
                history.append(Message(role, f"<{n}>" + "x" * size, is_error=kind == "fix"))
            request = await shown(memory, ada, history)
            messages = check_history(request.messages)
            assert messages[0].is_prompt
            assert tokens(request) <= 400
            assert since_prompt(messages) == since_prompt(history)
            kept = "\n".join(m.content for m in messages)
            kept += "\n".join(r.data["text"] for r in store.list("ada", "memory", limit=999))
            assert all(message.content in kept for message in history)

    asyncio.run(main())


def since_prompt(messages):
    at = max(i for i, message in enumerate(messages) if message.is_prompt)
    return messages[at], [message.role for message in messages[at:]].count("assistant")


async def test_a_turn_costs_the_same_however_much_was_archived(store, ada, monkeypatch):
    work, get = [], store.get
    monkeypatch.setattr(store, "get", lambda *args: work.append(1) or get(*args))
    memory = TieredMemory(
        store, hot_tokens=400, count_tokens=lambda text: work.append(1) or len(text) // 4
    )
    history, costs = [], []
    for n in range(600):
        history += chat(1, n)
        work.clear()
        await shown(memory, ada, history)
        costs.append(len(work))
    assert sum(costs[500:]) <= sum(costs[100:200]) * 1.1


async def test_a_worker_that_loads_the_history_cuts_alike_and_archives_nothing_twice(store, ada):
    first, history = TieredMemory(store, hot_tokens=400), []
    for n in range(60):
        history += chat(1, n)
        request = await shown(first, ada, history)
        before = store.list("ada", "memory")
        assert await shown(TieredMemory(store, hot_tokens=400), ada, chat(n + 1)) == request
        assert store.list("ada", "memory") == before


async def test_histories_that_share_messages_are_each_archived(store, ada):
    memory, seed = TieredMemory(store, hot_tokens=400), Message("user", "Hello.")
    same = Message("assistant", "OK")
    for word in ("apple", "melon"):
        history = [seed, same, Message("user", word), same]
        history += [m for n in range(500) for m in (Message("user", "Go on. " * 9), same)]
        await shown(memory, ada, history)
    assert len(memory.search(ada, "apple melon")) == 2
    assert (await shown(memory, ada, [seed])).messages == (seed,)


async def test_images_count_and_recall_results_are_not_archived_again(store, ada):
    memory = TieredMemory(store, hot_tokens=1200)
    history = [
        Message("user", "Look.", images=(Image("https://localhost/a.png"),)),
        Message("assistant", "", (ToolCall("recall", {"query": "copy"}, "r"),)),
        Message("tool", "a copy", (), "r"),
        *chat(8),
    ]
    assert not any(message.images for message in (await shown(memory, ada, history)).messages)
    assert "an image" in await recall(memory, ada, query="look")
    assert memory.search(ada, "copy") == []


async def test_long_instructions_leave_half_and_the_latest_prompt_is_never_cut(store, ada):
    memory = TieredMemory(store, hot_tokens=400)
    history = chat(3)
    assert (await shown(memory, ada, history, "x" * 9000)).messages == tuple(history)
    history.append(Message("user", "y" * 9000))
    assert (await shown(memory, ada, history)).messages == (history[-1],)


async def test_a_token_count_may_be_a_fraction(store, ada):
    model = Watched([ToolCall("echo", {"text": "long ", "times": 999}), "End."])
    memory = TieredMemory(store, hot_tokens=400, count_tokens=lambda text: len(text) / 3.5)
    await Agent(tools=[echo], model=model, memory=memory).run("Go.", ctx=ada)
    assert tokens(model.requests[-1]) < 400


async def test_a_result_shorter_than_its_note_stays(store, ada):
    calls = [ToolCall("echo", {"text": "short"})] * 10
    model = Watched([calls, "End."])
    memory = TieredMemory(store, hot_tokens=40)
    await Agent(tools=[echo], model=model, memory=memory).run("Go.", ctx=ada)
    assert model.requests[-1].messages[-1].content == "short"


@pytest.mark.parametrize("arguments", [{}, {"query": "?"}, {"key": "absent" * 99}])
async def test_recall_tells_the_model_what_is_wrong(store, ada, arguments):
    with pytest.raises(ToolError, match="query"):
        await recall(TieredMemory(store), ada, **arguments)


async def test_an_empty_history_passes_through(store, ada):
    assert await shown(TieredMemory(store), ada, []) == ModelRequest()


async def test_a_run_with_no_owner_is_refused_at_its_first_turn(store):
    with pytest.raises(UsageError, match="owner"):
        await Agent(model=ScriptedModel(["x"]), memory=TieredMemory(store)).run("Hello.")


async def test_a_database_is_never_used_on_the_event_loop(tmp_path, ada, monkeypatch):
    threads = set()
    with open_store(f"sqlite:///{tmp_path}/m.db") as store:
        check = store._check
        monkeypatch.setattr(
            store, "_check", lambda *a: threads.add(threading.get_ident()) or check(*a)
        )
        memory = TieredMemory(store, hot_tokens=200)
        await shown(memory, ada, chat(30))
        memory.flush()
        key = re.match(r"\[([\w-]+)", await recall(memory, ada, query="q3q"))[1]
        memory.flush()
        assert "a3a" in await recall(memory, ada, key=key)
    assert threads
    assert threading.get_ident() not in threads


async def test_one_history_is_archived_for_each_owner_who_runs_it(store, ada):
    memory, history = TieredMemory(store, hot_tokens=200), chat(30)
    for ctx in (ada, RequestContext(owner="bob")):
        await shown(memory, ctx, history)
        assert len(memory.search(ctx, "q3q")) == 1
