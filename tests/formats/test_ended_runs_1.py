"""Durable runs that have ended, a conversation whose worker died, and the export of them all."""

import json
import shutil
from pathlib import Path

import pytest

from ringfence import Agent, Conversation, RequestContext
from ringfence.durable import DurableRuns
from ringfence.store import open_store

HERE = Path(__file__).parent


@pytest.fixture
def saved(tmp_path):
    with open_store(f"sqlite:///{shutil.copy(HERE / 'ended-runs-1.sqlite', tmp_path)}") as store:
        yield store


async def test_a_run_that_was_approved_and_corrected_and_one_that_failed(saved):
    runs = DurableRuns(saved, [Agent(output=list[int], name="support")])
    broken, done = await runs.list(ctx := RequestContext(owner="ada"))
    result = done.result
    assert (result.output, result.document, result.usage.cost) == ([7], "orders", 0.000264)
    assert "result of refund: Paid.\nassistant: no\ncorrection: " in done.transcript()
    assert (broken.result.problem.code, broken.result.text) == ("busy", "Hel")
    kinds = [event.type async for event in runs.events(ctx, "broken")]
    assert kinds == ["text", "reset", "text", "done"]


async def test_a_conversation_that_was_held_and_had_a_model_object(saved):
    chat = Conversation.load(RequestContext(owner="ada"), saved, "killed")
    assert "outcome unknown" in chat.messages[-1].content
    assert json.loads(chat.to_json())["had_model"]


def test_an_export_keeps_its_shape(saved):
    assert saved.export("ada") == json.loads((HERE / "export-1.json").read_text())
