"""A program written for the first release. Each of its acts may be played by either version.

Run it as `app.py ACT STORE_URL FOLDER`.
"""

import json
import sys
from pathlib import Path

from ringfence import Agent, Budget, Conversation, RequestContext, RequestVar, ToolCall
from ringfence.assign import Assigner
from ringfence.documents import Documents
from ringfence.errors import NotFoundError
from ringfence.memory import TieredMemory
from ringfence.models import Image, Message, ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import Write, open_store

TENANT = RequestVar("tenant", portable=True)
TRAIL = RequestVar("trail", portable=True, shared=True)
CAT = Image("https://example.org/cat.png")
SIGNED = {"openai:example.org": {"signature": "s"}}
EDIT = ToolCall("edit_document", {"find": "teh", "replace": "the"}, "c1", SIGNED)
SCRIPT = [
    Message("assistant", "Fixing.", (EDIT,), reasoning="A typo."),
    ToolCall("assign_to_agent", {"issue_number": 7}),
    "Fixed \U0001f408.",
]


async def backend(ctx, target, agent):
    pass


def planner(store, documents):
    model = ScriptedModel([ToolCall("edit_document", {"find": "cat", "replace": "dog"}), "Done."])
    return PlanLifecycle(store, documents, Agent(tools=[documents], model=model))


def say(text, conversation, ctx):
    Agent(model=ScriptedModel([text])).run_sync("Go on.", ctx=ctx, conversation=conversation)


def write(store, folder):
    """Store one of everything."""
    documents, memory = Documents(store), TieredMemory(store)
    budget = Budget(max_turns=20, max_tool_calls=9, max_tokens=10**6, timeout=3600)
    values = {TENANT: "acme", TRAIL: ["start"]}
    with RequestContext(owner="ada", budget=budget, values=values) as ctx:
        store.write("ada", Write("note", "a", {"text": "mine\0"}))
        ctx.document = documents.create(ctx, "Café", "Feed teh cat.\r\n").id
        documents.create(ctx, "Long", "A line.\n" * 50_000)
        memory.write(ctx, "diet", "Ada eats no meat.")
        memory.flush()
        agent = Agent(tools=[documents, Assigner(backend).tool], model=ScriptedModel(SCRIPT))
        chat = Conversation(store, "chat")
        agent.run_sync(["Fix it.", CAT], conversation=chat)
        plans = planner(store, documents)
        plans.execute(ctx, plans.create(ctx, "Use a dog").id)
        plans.create(ctx, "Wait")
        plans.cancel(ctx, plans.create(ctx, "Never mind").id)
        ctx.model = "ollama:qwen3"
        save(folder, chat, ctx)


def go_on(store, folder):
    """Read all that `write` stored, and change each thing."""
    documents, memory = Documents(store), TieredMemory(store)
    with restored(folder) as ctx:
        assert store.get("ada", "note", "a").data == {"text": "mine\0"}
        assert documents.get(ctx, ctx.document, version=1).content == "Feed teh cat.\r\n"
        assert [hit for hit in memory.search(ctx, "meat") if "no meat" in str(hit)]
        memory.write(ctx, "drink", "Ada drinks tea.")
        memory.flush()
        plans = planner(store, documents)
        ready, waiting, cancelled = plans.list(ctx)
        assert (ready.status, waiting.status, cancelled.status) == STATUSES
        assert "+Feed the dog." in plans.diff(ctx, ready.id)
        plans.apply(ctx, ready.id)
        plans.cancel(ctx, waiting.id)
        for chat in chats(ctx, store, folder):
            assert len(chat.messages) == 6
            with ctx.child(model=None) as child:
                say("More.", chat, child)
        TRAIL.set([*TRAIL.get(), "second"])
        save(folder, chat, ctx)


def finish(store, folder):
    """Read what both have stored, and delete some of it."""
    documents, memory = Documents(store), TieredMemory(store)
    with restored(folder) as ctx:
        assert TRAIL.get() == ["start", "second"]
        texts = {d.title: documents.get(ctx, d.id).content for d in documents.list(ctx)}
        assert texts == {"Café": "Feed the dog.\r\n", "Long": "A line.\n" * 50_000}
        assert memory.read(ctx, "diet") == "Ada eats no meat."
        assert memory.read(ctx, "drink") == "Ada drinks tea."
        statuses = [plan.status for plan in planner(store, documents).list(ctx)]
        assert statuses == ["applied", "cancelled", "cancelled"]
        for chat in chats(ctx, store, folder):
            assert [m.content for m in chat.messages[5:]] == [SCRIPT[-1], "Go on.", "More."]
            with ctx.child(model=None) as child:
                say("Last.", chat, child)
            chat.delete(ctx)
        try:
            Conversation.load(ctx, store, "chat")
        except NotFoundError:
            print("finished")


STATUSES = ("apply", "strategize", "cancelled")


def save(folder, chat, ctx):
    (folder / "chat.json").write_text(chat.to_json(), "utf-8")
    (folder / "snapshot.json").write_text(json.dumps(ctx.snapshot()), "utf-8")


def restored(folder):
    ctx = RequestContext.restore(json.loads((folder / "snapshot.json").read_text("utf-8")))
    assert (ctx.owner, ctx.model, TENANT.get(ctx=ctx)) == ("ada", "ollama:qwen3", "acme")
    again = ctx.snapshot()
    assert (again["budget"]["max_tool_calls"], again["calls"]["edit_document"]) == (6, 2)
    return ctx


def chats(ctx, store, folder):
    text = (folder / "chat.json").read_text("utf-8")
    for chat in (Conversation.load(ctx, store, "chat"), Conversation.from_json(text)):
        prompt, call, result, _, assigned, answer = chat.messages[:6]
        assert (prompt.content, prompt.images, call) == ("Fix it.", (CAT,), SCRIPT[0])
        assert (result.tool_call_id, answer.content) == ("c1", SCRIPT[-1])
        assert json.loads(assigned.content)["success"]
        assert chat.document == ctx.document
        yield chat


if __name__ == "__main__":
    act, url, folder = sys.argv[1:]
    with open_store(url) as opened:
        globals()[act](opened, Path(folder))
