import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfence import Agent, Conversation, Message, RequestContext, RingfenceError, ToolCall
from ringfence.agent.conversations import value as module
from ringfence.errors import ConflictError, LimitError, ModelError, NotFoundError, UsageError
from ringfence.models import Image, ScriptedModel
from ringfence.store import open_store
from tests.agent.kit import Hang, last, results, scripted

MOVE = scripted(ToolCall("go_to", {"document": "b"}), "moved")
WHERE = scripted(ToolCall("where"), last)
PROMPTS = scripted(lambda r: ",".join(m.content for m in r.messages if m.is_prompt))


async def say(agent, conversation, prompt="go", owner="ada", **context):
    with RequestContext(owner=owner, **context):
        return (await agent.run(prompt, conversation=conversation)).output


@pytest.fixture(params=["object", "json", "store"])
def reopen(request):
    """Gives the same conversation each time, by one of the three ways to keep it."""
    store, kept = open_store("memory:"), [Conversation()]

    def reopen():
        if request.param == "json":
            kept[0] = Conversation.from_json(kept[0].to_json())
        return Conversation(store, "c") if request.param == "store" else kept[0]

    return reopen


async def test_its_document_wins_until_the_callers_changes(reopen):
    await say(MOVE, reopen(), document="a")
    seen = [await say(WHERE, reopen(), document=given) for given in ("a", None, "a", "c", None)]
    assert seen == ["b", "b", "b", "c", "c"]


async def test_its_model_wins_until_the_callers_changes(reopen):
    async def switch(ctx: RequestContext):
        ctx.model = "ollama:b"

    def echo(ctx):
        return ScriptedModel([ctx.model])

    await say(
        Agent(tools=[switch], model=lambda ctx: ScriptedModel([ToolCall("switch"), "ok"])),
        reopen(),
        model="ollama:a",
    )
    seen = [await say(Agent(model=echo), reopen(), model=f"ollama:{name}") for name in "ac"]
    assert seen == ["ollama:b", "ollama:c"]


async def test_another_owner_is_told_that_it_does_not_exist():
    conversation = Conversation()
    await say(PROMPTS, conversation, "private")
    for stolen in (conversation, Conversation.from_json(conversation.to_json())):
        for owner in ("eve", None):
            with pytest.raises(NotFoundError):
                await say(PROMPTS, stolen, owner=owner)
        with pytest.raises(NotFoundError):
            stolen.delete(RequestContext(owner="eve"))


async def test_stored_ids_are_per_owner(store):
    await say(PROMPTS, Conversation(store, "c"), "ada's")
    with pytest.raises(NotFoundError):
        Conversation.load(RequestContext(owner="eve"), store, "c")
    assert await say(PROMPTS, Conversation(store, "c"), "eve's", owner="eve") == "eve's"
    loaded = Conversation.load(RequestContext(owner="ada"), store, "c")
    assert (loaded.id, loaded.messages[0].content, loaded.model) == ("c", "ada's", None)
    with pytest.raises(NotFoundError):
        await say(PROMPTS, loaded, owner="eve")
    with pytest.raises(UsageError, match="owner="):
        await say(PROMPTS, Conversation(store, "c"), owner=None)


async def test_one_run_at_a_time_and_a_cancelled_one_is_saved_whole(store):
    hang, first = Hang(), Conversation(store, "c")
    agent = scripted(ToolCall("where"), ToolCall("hang"), tools=[hang.tool])
    task = asyncio.create_task(say(agent, first, "one"))
    await hang.started.wait()
    assert len(Conversation.load(RequestContext(owner="ada"), store, "c").messages) == 5
    for second in (first, Conversation(store, "c")):
        with pytest.raises(ConflictError, match="one at a time"):
            await say(PROMPTS, second, "refused")
        with pytest.raises(ConflictError):
            second.delete(RequestContext(owner="ada"))
    task.cancel()
    await asyncio.wait([task])
    assert await say(PROMPTS, later := Conversation(store, "c"), "two") == "one,two"
    assert results(later)[1] == "The call was cancelled; outcome unknown."
    assert await say(PROMPTS, first, "three") == "one,two,three"


async def test_a_run_whose_lease_was_taken_over_cannot_interleave(store):
    slow = Conversation(store, "c", lease=0)

    async def overtaken():
        await say(PROMPTS, Conversation(store, "c"), "winner")

    with pytest.raises(ConflictError):
        await say(scripted(ToolCall("overtaken"), "late", tools=[overtaken]), slow, "loser")
    assert await say(PROMPTS, slow, "next") == "loser,winner,next"


async def test_a_failed_run_keeps_what_its_tools_did(store):
    with pytest.raises(ModelError):
        await say(scripted(ToolCall("go_to", {"document": "b"})), Conversation(store, "c"))
    saved = Conversation.load(RequestContext(owner="ada"), store, "c")
    assert (results(saved), saved.document) == (["moved"], "b")


async def test_a_long_one_is_read_in_pages_and_call_ids_stay_unique():
    store = open_store("memory:")
    conversation = Conversation(store, "c")
    for _ in range(60):
        await say(WHERE, conversation)
    await say(WHERE, Conversation(store, "c:0"))
    loaded = Conversation.load(RequestContext(owner="ada"), store, "c")
    assert loaded.messages == conversation.messages
    assert len({call.id for m in loaded.messages for call in m.tool_calls}) == 60


async def test_deleting_forgets_it_everywhere(store):
    stale, ctx = Conversation(store, "c"), RequestContext(owner="ada")
    await say(PROMPTS, stale, "old")
    Conversation(store, "c").delete(ctx)
    assert store.list("ada", "conversation") == store.list("ada", "conversation-part") == []
    await say(PROMPTS, Conversation(store, "c"), "new")
    assert await say(PROMPTS, stale, "newer") == "new,newer"
    unstored = Conversation(messages=[Message("user", "old")])
    unstored.delete(ctx)
    assert unstored.messages == ()


async def test_a_given_history_is_stored_unless_the_store_has_one(store):
    for seed, expected in (("first", "first,go"), ("ignored", "first,go,go")):
        conversation = Conversation(store, "c", messages=[Message("user", seed)])
        assert await say(PROMPTS, conversation) == expected


async def test_size_limits(monkeypatch):
    monkeypatch.setattr(module, "MAX_MESSAGES", 2)
    await say(PROMPTS, conversation := Conversation())
    with pytest.raises(LimitError, match="Start a new one"):
        await say(PROMPTS, conversation)
    assert len(conversation.messages) == 2
    text = conversation.to_json()
    monkeypatch.setattr(module, "MAX_JSON_CHARS", len(text) - 1)
    for too_large in (conversation.to_json, lambda: Conversation.from_json(text)):
        with pytest.raises(LimitError):
            too_large()


CALLS = (ToolCall("t", {"a": [1]}, "1", {"openai": {"x": 1}}), ToolCall("", '{"cut', "2"))
FULL = (
    Message("user", "\ud800\0é", images=(Image("https://example.org/a.png"),)),
    Message("assistant", "", CALLS, reasoning="hm", extra={"anthropic": [{"signature": "s"}]}),
    Message("tool", "ok", tool_call_id="1"),
    Message("tool", "bad", tool_call_id="2", is_error=True),
)


def test_json_keeps_every_field():
    assert Conversation.from_json(Conversation(messages=FULL).to_json()).messages == FULL


@given(st.data())
def test_damaged_json_is_refused_or_is_a_valid_conversation(data):
    saved = node = json.loads(Conversation(messages=FULL).to_json())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and data.draw(st.integers(0, 4))):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, 2, "", "x", [], [1], {}, True]))
    opened = None
    with suppress(RingfenceError):
        opened = Conversation.from_json(json.dumps(saved))
    assert opened is None or Conversation.from_json(opened.to_json()).messages == opened.messages


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: Conversation("chat-1"), "id="),
        (lambda: Conversation(id=7), "200 characters"),
        (lambda: Conversation(messages=[{"role": "user"}]), "Use Message"),
        (lambda: Conversation(messages=FULL[:3]), "needs one result"),
        (lambda: Conversation(messages=FULL[2:]), "at message 1"),
        (lambda: Conversation.from_json('{"version": 3}'), "Upgrade"),
        (lambda: Conversation.from_json("[" * 200_000), "to_json"),
    ],
)
def test_a_mistake_names_its_fix(mistake, fix):
    with pytest.raises(UsageError, match=fix):
        mistake()


@pytest.mark.parametrize("value", ["[" * 150 + "]" * 150, "1e999"], ids=["deep", "infinite"])
async def test_no_arguments_from_the_model_can_keep_it_from_being_saved(store, value):
    agent = scripted(ToolCall("where", f'{{"a": {value}}}'), "ok")
    await say(agent, Conversation(store, "c"), "one")
    assert await say(PROMPTS, Conversation(store, "c"), "two") == "one,two"


async def test_a_request_with_no_owner_does_not_claim_a_stored_one():
    conversation = Conversation(open_store("memory:"), "c")
    with pytest.raises(UsageError, match="owner="):
        await say(PROMPTS, conversation, owner=None)
    assert await say(PROMPTS, conversation) == "go"


def test_a_delete_that_a_run_overtakes_deletes_nothing(monkeypatch):
    store, ctx = open_store("memory:"), RequestContext(owner="ada")
    get = store.get

    def overtaken(*args):
        monkeypatch.undo()
        head = get(*args)
        PROMPTS.run_sync("winner", ctx=ctx, conversation=Conversation(store, "c"))
        return head

    monkeypatch.setattr(store, "get", overtaken)
    with pytest.raises(ConflictError):
        Conversation(store, "c").delete(ctx)
    assert Conversation.load(ctx, store, "c").messages[0].content == "winner"
