"""What a release stored must open in every later one. Never change the files beside this test."""

import json
import shutil
from pathlib import Path

from ringfence import Agent, Conversation, Message, RequestContext, RequestVar, ToolCall
from ringfence.documents import Documents
from ringfence.memory import TieredMemory
from ringfence.models import Image, ScriptedModel
from ringfence.plans import PlanLifecycle
from ringfence.store import open_store

HERE = Path(__file__).parent
SIGNED = {"openai:example.org": {"signature": "s"}}
EDIT = ToolCall("edit_document", {"find": "teh", "replace": "the"}, "c1", SIGNED)


def check_conversation(conversation):
    prompt, call, result, answer = conversation.messages
    assert prompt == Message("user", "Fix it.", images=(Image("https://example.org/cat.png"),))
    assert call == Message("assistant", "Fixing.", (EDIT,), reasoning="A typo.")
    assert (result.tool_call_id, answer.content) == ("c1", "Fixed.")
    agent = Agent(model=ScriptedModel(["More."]))
    result = agent.run_sync("Go on.", ctx=RequestContext(owner="ada"), conversation=conversation)
    assert len(result.messages) == 6
    assert result.document is not None


def test_a_saved_conversation_of_format_1():
    check_conversation(Conversation.from_json((HERE / "conversation-1.json").read_text()))


def test_a_snapshot_of_format_1():
    saved = json.loads((HERE / "snapshot-1.json").read_text())
    with RequestContext.restore(saved) as ctx:
        assert (ctx.owner, ctx.document, ctx.model) == ("ada", saved["document"], "ollama:qwen3")
        assert RequestVar("tenant", portable=True).get() == "acme"
        assert RequestVar("trail", portable=True, shared=True).get() == ["start"]
        again = ctx.snapshot()
    assert (again["budget"]["max_turns"], again["calls"]) == (16, {"edit_document": 2})


def test_a_database_of_format_1(tmp_path):
    path = shutil.copy(HERE / "database-1.sqlite", tmp_path)
    with open_store(f"sqlite:///{path}") as store, RequestContext(owner="ada") as ctx:
        assert store.get("ada", "note", "a").data == {"text": "mine"}
        assert TieredMemory(store).read(ctx, "diet") == "Ada eats no meat."
        check_conversation(Conversation.load(ctx, store, "chat"))

        documents = Documents(store)
        [note] = documents.list(ctx)
        assert note.title == "Café"
        assert documents.get(ctx, note.id, version=1).content == "Feed teh cat.\r\n"

        plans = PlanLifecycle(store, documents, Agent())
        ready, waiting = plans.list(ctx)
        assert (ready.goal, ready.status, waiting.status) == ("Use a dog", "apply", "strategize")
        plans.apply(ctx, ready.id)
        assert documents.get(ctx, note.id).content == "Feed the dog.\r\n"
