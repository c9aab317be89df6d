import json
from dataclasses import replace

import pytest

from ringfence.errors import ModelError
from ringfence.models import Message
from tests.models.asking import PROMPT, ask
from tests.models.server import FakeServer, Raw, Turn, call_block, message, sse, text_block


def thinking(text, signature, **more):
    deltas = [
        {"type": "thinking_delta", "thinking": text},
        {"type": "signature_delta", "signature": signature},
    ]
    return {"type": "thinking", "thinking": "", "signature": "", **more}, deltas


async def sent_back(server, reply):
    await ask(server.model("anthropic"), PROMPT, reply, PROMPT)
    return server.requests[-1].json["messages"][1]["content"]


async def test_blocks_go_back_unchanged_and_in_order_to_their_sender_alone(server):
    hidden = {"type": "redacted_thinking", "data": "c2ln"}
    blocks = (
        thinking("First", "c2ln", novel=1),
        text_block("One. "),
        call_block("x", "add", {"a": 1}, caller={"type": "direct"}),
        (hidden, []),
        call_block("s", "web_search", {"query": "q"}, type="server_tool_use"),
        text_block("Two."),
        call_block("y", "note", ""),
    )
    server.play(Raw(sse([{"type": "novel"}, *message(*blocks, stop="tool_use")])))
    reply = (await ask(server.model("anthropic"))).message
    assert (reply.content, reply.reasoning) == ("One. Two.", "First")
    stored = replace(reply, extra=json.loads(json.dumps(reply.extra)))
    assert await sent_back(server, stored) == [
        {"type": "thinking", "thinking": "First", "signature": "c2ln", "novel": 1},
        {"type": "text", "text": "One. "},
        {**blocks[2][0], "input": {"a": 1}},
        hidden,
        {**blocks[4][0], "input": {"query": "q"}},
        {"type": "text", "text": "Two."},
        blocks[6][0],
    ]
    edited = await sent_back(server, replace(reply, content="[removed]", tool_calls=()))
    assert "".join(block.get("text", "") for block in edited) == "[removed]"
    with FakeServer(Turn("ok")) as other:
        kinds = [block["type"] for block in await sent_back(other, reply)]
        assert kinds == ["text", "tool_use", "tool_use"]
        assert b"caller" not in other.requests[0].body


@pytest.mark.parametrize("stop", ["max_tokens", "model_context_window_exceeded", "pause_turn"])
async def test_thinking_that_was_cut_short_is_not_sent_back(server, stop):
    blocks = thinking("Whole", "c2ln"), text_block("So"), thinking("Hal", "")
    server.play(Raw(sse(message(*blocks, stop=stop))))
    reply = await ask(server.model("anthropic"))
    assert reply.truncated
    sent = await sent_back(server, reply.message)
    assert [block.get("thinking") for block in sent] == ["Whole", None]


@pytest.mark.parametrize(
    ("stop", "said", "requests"),
    [("refusal", "refused to answer: Policy", 1), ("schema_enforcement_failed", "schema", 4)],
)
async def test_a_withheld_reply_is_not_an_answer(server, stop, said, requests):
    details = {"type": "refusal", "explanation": "Policy"}
    server.play(Raw(sse(message(text_block("Half"), stop=stop, stop_details=details))))
    with pytest.raises(ModelError, match=said):
        await ask(server.model("anthropic"))
    assert len(server.requests) == requests


async def test_the_ways_of_other_servers(server):
    whole = {"type": "tool_use", "name": "add", "input": {"a": 1}}
    events = message(({"type": "text", "text": "Hi"}, []), (whole, []), stop="tool_use")
    events[-2]["usage"] = {"input_tokens": 100, "output_tokens": 7, "cache_read_input_tokens": None}
    server.play(Raw(sse(events)))
    reply = await ask(server.model("anthropic"))
    [call] = reply.message.tool_calls
    assert (call.arguments, call.id, reply.input_tokens) == ('{"a": 1}', "", 120)
    assert replace(reply.message, tool_calls=()) == Message("assistant", "Hi")
