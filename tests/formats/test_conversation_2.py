"""Format 2, which adds files, and images in a tool's result: as JSON, and in a database."""

import shutil
from pathlib import Path

from ringfence import Agent, Conversation, RequestContext
from ringfence.models import File, Image, ScriptedModel
from ringfence.store import open_store

HERE = Path(__file__).parent
REPORT = File.load(b"%PDF-1.4 report", "report.pdf")
CHART = Image("https://example.org/chart.png")


def check(conversation):
    prompt, _, result, answer = conversation.messages
    assert list(prompt.parts) == ["Compare", REPORT, "with the chart."]
    assert (list(result.parts), answer.content) == (["Here:", CHART], "They agree.")
    agent, ctx = Agent(model=ScriptedModel(["More."])), RequestContext(owner="ada")
    after = agent.run_sync("Go on.", ctx=ctx, conversation=conversation).messages
    assert (after[0], len(after)) == (prompt, 6)


def test_as_json():
    check(Conversation.from_json((HERE / "conversation-2.json").read_text()))


def test_in_a_database(tmp_path):
    with open_store(f"sqlite:///{shutil.copy(HERE / 'conversation-2.sqlite', tmp_path)}") as store:
        assert store.get("ada", "conversation", "chat").data["version"] == 2
        check(Conversation.load(RequestContext(owner="ada"), store, "chat"))
