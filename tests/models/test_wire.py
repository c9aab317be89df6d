"""Requests in Chat Completions and Messages, with the vendors' own SDKs as the judges."""

import json
import re
from itertools import pairwise
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import anthropic
import openai
import pytest

from ringfence.errors import UsageError
from ringfence.models import Image, Message, ModelSettings, ToolCall
from tests.models.asking import PROMPT, Watcher, add, ask, note, written
from tests.models.server import KEY, Raw, Turn
from tests.models.vendors import judged

PICTURES = (Image.load(b"\x89PNG...."), Image("https://pictures.test/cat.png"))
ODD_CALLS = (
    ToolCall("add", '{"a": ', "functions.add:0"),
    ToolCall("multi.tool", "[1]", "long" * 30, extra={"openai:other.test": {"seal": 1}}),
    ToolCall("", MappingProxyType({"a": float("nan")}), "\ud800"),
    ToolCall("note", {"text": "\ud800", "n": float("inf")}, "ok"),
)
ROUGH = (
    Message("user", "The document"),
    Message("user", ""),
    Message("user", "Half a \ud83d", images=PICTURES),
    Message("user", "", images=PICTURES),
    Message("assistant", ""),
    Message("user", "Try again", is_error=True),
    Message("assistant", "\n", ODD_CALLS, reasoning="Hm", extra={"anthropic:other.test": {}}),
    *(Message("tool", "", tool_call_id=call.id, is_error=True) for call in ODD_CALLS),
    Message("user", " "),
    Message("assistant", "Done"),
    PROMPT,
)


def judge(wire, request):
    return judged(wire, json.loads(request.body.decode(), parse_constant=pytest.fail))


@pytest.mark.parametrize("choice", [None, "auto", "none", "required", "add"])
async def test_a_rough_history_makes_a_valid_request(server, wire, choice):
    settings = ModelSettings(tool_choice=choice, max_tokens=50)
    await ask(server.model(wire), *ROUGH, instructions="Be", tools=(add, note), settings=settings)
    messages = judge(wire, server.requests[0])["messages"]
    assert all(a["role"] != b["role"] or a["role"] == "tool" for a, b in pairwise(messages))
    if wire == "openai":
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        results = [message["tool_call_id"] for message in messages if message["role"] == "tool"]
        assert max(map(len, results)) <= 40
        names = [call["function"]["name"] for call in calls]
        given = [json.loads(call["function"]["arguments"]) for call in calls]
    else:
        blocks = [block for message in messages for block in message["content"]]
        assert all(block.get("text", "x").strip() for block in blocks)
        calls = [block for block in blocks if block["type"] == "tool_use"]
        results = [block["tool_use_id"] for block in blocks if block.get("is_error")]
        names, given = [call["name"] for call in calls] + results, [call["input"] for call in calls]
    assert [call["id"] for call in calls] == results
    assert len(set(results)) == 4
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)
    assert given == [{}, {}, {"a": None}, {"text": "\ufffd", "n": None}]
    kinds = [part["type"].removesuffix("_url") for part in messages[wire == "openai"]["content"]]
    assert kinds.count("image") == 4
    assert "Half a \ufffd".encode() in server.requests[0].body


STREAMS = {
    "text": ("Caf\u00e9 \U0001f642", [], False),
    "call": ("", [("add", {"a": 17, "b": 25})], False),
    "cut": ("One, two,", [], True),
    "made up": ("Adding.", [("add", {"a": 1, "b": 2}), ("note", {"text": '"}{'})], False),
}


async def our_reading(server, wire, case):
    """Play a real server's stream, or a made-up one for what the recorded model cannot do."""
    text, calls, cut = STREAMS[case]
    if case == "made up":
        server.play(Turn(text, calls, "Let me see"))
    else:
        [path] = Path(__file__).parent.glob(f"recorded/{wire}-{case}.*")
        server.play(Raw(path.read_bytes()))
    if (wire, case) == ("responses", "cut"):  # That API's least limit is 16 tokens.
        text += " three, four, five, six, seven, eight,"
    watcher = Watcher()
    reply = await ask(server.model(wire), tools=(add,), emit=watcher)
    assert (reply.message.content, watcher.shown(), reply.truncated) == (text, text, cut)
    assert [(c.name, json.loads(c.arguments)) for c in reply.message.tool_calls] == calls
    return reply


@pytest.mark.parametrize("case", STREAMS)
async def test_openais_parser_agrees(server, case):
    ours = await our_reading(server, "openai", case)
    async with (
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client,
        client.chat.completions.stream(model="m", messages=[]) as stream,
    ):
        await stream.until_done()
        theirs = stream.current_completion_snapshot  # The final form raises if it was cut.
    [choice], usage = theirs.choices, theirs.usage
    assert ours.message.content == choice.message.content
    assert ours.message.tool_calls == tuple(
        ToolCall(c.function.name, c.function.arguments, c.id)
        for c in choice.message.tool_calls or ()
    )
    assert ours.truncated == (choice.finish_reason == "length")
    assert (ours.input_tokens, ours.output_tokens) == (usage.prompt_tokens, usage.completion_tokens)
    assert ours.cached_tokens == getattr(usage.prompt_tokens_details, "cached_tokens", 0)
    assert len({(r.path, r.headers["authorization"]) for r in server.requests}) == 1


@pytest.mark.parametrize("case", STREAMS)
async def test_anthropics_parser_agrees(server, case):
    ours = await our_reading(server, "anthropic", case)
    async with (
        anthropic.AsyncAnthropic(base_url=server.url, api_key=KEY) as client,
        client.messages.stream(model="m", messages=[], max_tokens=1) as stream,
    ):
        theirs = await stream.get_final_message()
    await ask(server.model("anthropic", base_url=server.url), PROMPT, ours.message, PROMPT)
    sent = judge("anthropic", server.requests[2])["messages"][1]["content"]
    assert sent == [block.model_dump(exclude_none=True) for block in theirs.content]
    assert ours.truncated == (theirs.stop_reason == "max_tokens")
    usage = theirs.usage
    cached, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    assert (ours.cached_tokens, ours.output_tokens) == (cached, usage.output_tokens)
    assert ours.input_tokens == usage.input_tokens + written + cached
    assert len({(r.path, r.headers["authorization"]) for r in server.requests}) == 1
    assert server.requests[0].headers["anthropic-version"] == "2023-06-01"


async def test_user_messages_in_a_row_become_one(server):
    await ask(server.model(), Message("user", 'a"'), Message("assistant"), Message("user", "b\\"))
    assert server.requests[0].json["messages"] == [{"role": "user", "content": 'a"\n\nb\\'}]


async def test_the_agents_settings_win_field_by_field(server, wire):
    mine = ModelSettings(
        temperature=1,
        max_tokens=9,
        extra_body={"top_p": 0.5, "seed": 1},
        extra_headers={"A": "model", "B": "model"},
    )
    body = {"seed": 2, "stream_options": None, "tools": [{"own": 1}]}
    theirs = ModelSettings(temperature=0, extra_body=body, extra_headers={"b": "agent"})
    await ask(server.model(wire, settings=mine), settings=theirs, tools=(add,))
    [request] = server.requests
    assert request.body.count(b'"tools"') == 1
    assert {**request.json, "messages": None} == {
        "model": "m",
        "stream": True,
        "messages": None,
        "tools": [{"own": 1}],
        "temperature": 0,
        "max_tokens": 9,
        "top_p": 0.5,
        "seed": 2,
    }
    assert (request.headers["a"], request.headers["b"]) == ("model", "agent")


async def test_a_forced_tool_binds_only_the_first_turn(server, wire):
    model = server.model(wire, settings=ModelSettings(tool_choice="add"))
    later = Message("assistant", "", (ToolCall("add", id="x"),)), Message("tool", tool_call_id="x")
    await ask(model, tools=(add,))
    await ask(model, PROMPT, *later, tools=(add,))
    await ask(model)
    assert ["add" in str(r.json.get("tool_choice")) for r in server.requests] == [
        True,
        False,
        False,
    ]
    with pytest.raises(UsageError, match="no such tool"):
        await ask(model, tools=(note,))


async def test_a_value_that_is_not_json_fails_before_anything_is_sent(server, wire):
    with pytest.raises(UsageError, match="extra_body"):
        await ask(server.model(wire), settings=ModelSettings(extra_body={"a": object()}))
    assert not server.requests


@pytest.mark.parametrize(
    ("host", "fields"),
    [
        ("models.test", {"max_tokens"}),
        ("mine.openai.azure.com", {"max_completion_tokens", "tool_choice", "tools"}),
        ("api.openai.com", {"max_completion_tokens", "tool_choice", "tools"}),
    ],
)
def test_openais_own_servers_get_their_own_fields(server, host, fields):
    settings = ModelSettings(max_tokens=5, tool_choice="none")
    post = written(server.model(base_url=f"https://{host}/v1"), tools=(add,), settings=settings)
    usual = {"model", "messages", "stream", "stream_options"}
    assert judge("openai", post).keys() - usual == fields


async def test_cache_markers_end_each_stable_part(server):
    model = server.model("anthropic")
    for _ in range(2):
        await ask(model, *ROUGH, instructions="Be", tools=(add, note))
    body = server.requests[1].json
    for marked in (body["tools"], body["system"], body["messages"][-1]["content"]):
        assert marked[-1]["cache_control"] == {"type": "ephemeral"}
    assert server.requests[1].body.count(b"cache_control") == 3
    off = ModelSettings(extra_body={"cache_control": None})
    await ask(model, *ROUGH, instructions="Be", tools=(add, note), settings=off)
    assert b"cache_control" not in server.requests[2].body


async def test_anthropics_token_limit_leaves_room_for_thinking(server):
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 10_000}}
    await ask(server.model("anthropic"), settings=ModelSettings(extra_body=thinking))
    assert server.requests[0].json["max_tokens"] == 18_192


async def test_a_schema_is_made_acceptable_and_left_unchanged(server):
    branches = [{"properties": {"a": {}}}, {"required": ["b"]}]
    odd = SimpleNamespace(name="t", description="", parameters={"anyOf": branches})
    for wire in ("anthropic", "openai"):
        await ask(server.model(wire), tools=(odd,))
    first, second = (request.json["tools"][0] for request in server.requests)
    assert first["input_schema"] == {"type": "object", "properties": {"a": {}}}
    assert second["function"]["parameters"] == {
        "type": "object",
        "properties": {},
        "anyOf": branches,
    }
