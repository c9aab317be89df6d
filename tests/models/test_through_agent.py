"""The providers under the real loop."""

import asyncio
import json

import pytest

from ringfence import Agent, RequestContext, tool
from ringfence.errors import ModelError
from ringfence.models import ModelSettings
from tests.models.asking import add
from tests.models.server import Raw, Turn, chunk, error, sse


@pytest.fixture
def sent():
    return []


@pytest.fixture
def send(sent):
    @tool
    async def send(to: str = "everyone") -> str:
        """Send a message."""
        sent.append(to)
        return "sent"

    return send


async def test_a_streamed_run_with_tools(server, wire):
    server.play(Turn("Adding. ", [("add", {"a": 1, "b": 41})], "Hm"), Turn("It is 42."))
    events = [event async for event in Agent(tools=[add], model=server.model(wire)).stream("Add")]
    result = events[-1].result
    assert "".join(event.text for event in events if event.type == "text") == "Adding. It is 42."
    assert (result.output, result.usage.input_tokens) == ("It is 42.", 60)
    assert b'"content":"42"' in server.requests[1].body
    assert server.connections == 1


async def test_calls_without_ids_get_results_that_match(server):
    calls = [
        {"id": "", "index": 0, "function": {"name": "add", "arguments": {"a": n}}} for n in (1, 2)
    ]
    events = [chunk({"tool_calls": [call]}) for call in calls]
    server.play(Raw(sse([*events, chunk({}, "stop")])), Turn("Done"))
    await Agent(tools=[add], model=server.model()).run("Add")
    _, asked, *results = server.requests[1].json["messages"]
    given = {c["id"]: json.loads(c["function"]["arguments"])["a"] for c in asked["tool_calls"]}
    assert given == {result["tool_call_id"]: int(result["content"]) for result in results}
    assert len(given) == 2


@pytest.mark.parametrize("text", ["", '{"to": "ad'])
async def test_a_cut_call_does_not_run(server, wire, send, sent, text):
    server.play(Turn(calls=[("send", text)], cut=True), Turn("Sorry"))
    result = await Agent(tools=[send], model=server.model(wire)).run("Send")
    assert (sent, result.messages[2].is_error, result.output) == ([], True, "Sorry")


async def test_a_retry_repeats_the_model_call_and_never_the_tool(server, wire, send, sent):
    server.play(Turn(calls=[("send", "")]), error(500), error(401))
    with pytest.raises(ModelError, match="401") as caught:
        await Agent(tools=[send], model=server.model(wire)).run("Send")
    assert (sent, caught.value.result.messages[-1].content) == (["everyone"], "sent")


async def test_each_tenants_key_serves_that_tenant_alone(server):
    server.play(lambda request: Turn(request.headers["authorization"]))
    agent = Agent(model=lambda ctx: server.model(api_key=ctx.owner))

    async def run(owner):
        with RequestContext(owner=owner):
            return (await agent.run("Who?")).output

    owners = [f"tenant-{number}" for number in range(30)]
    assert await asyncio.gather(*map(run, owners)) == [f"Bearer {owner}" for owner in owners]


def test_a_name_and_settings_reach_the_server(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    agent = Agent(model="ollama:qwen3", settings=ModelSettings(temperature=0))
    assert [agent.run_sync("Hi").output for _ in range(2)] == ["Hello", "Hello"]
    assert [(r.json["model"], r.json["options"]) for r in server.requests] == [
        ("qwen3", {"temperature": 0})
    ] * 2
