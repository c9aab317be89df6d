import json

import pytest

from ringfence.errors import ModelError
from ringfence.models import Message, ModelSettings
from tests.models.asking import PROMPT, Watcher, add, ask, note
from tests.models.server import FakeServer, Raw, Turn, chunk, sse


def stream(*deltas, stop="stop"):
    return Raw(sse([*map(chunk, deltas), chunk({}, stop), "[DONE]"]))


def part(name=None, text=None, **more):
    return {"function": {"name": name, "arguments": text}, **more}


A, B = '{"a": 1}', '{"a": 2}'
BOTH = [("add", A), ("add", B)]


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        ([part("add", A, id="")], [("add", A)]),
        ([part("add", "")], [("add", "{}")]),
        ([part("add")], [("add", "{}")]),
        ([part("add", {"a": 1})], [("add", A)]),
        ([part("add", '{"a": ')], [("add", '{"a": ')]),
        ([part("add", A, index=0, id="x"), part("add", B, index=0, id="y")], BOTH),
        ([part("add", A, index=0, id="x"), part("add", B, index=0, id="x")], BOTH),
        ([part("add", A, index=0), part("add", B, index=0)], BOTH),
        ([part("add", A), part("add", B)], BOTH),
        ([part("add", A), part("add", "")], [("add", A)]),
        ([part("add", A), part("add", ""), part(None, B)], BOTH),
        ([part("add", ""), part("note", "")], [("add", "{}"), ("note", "{}")]),
        ([[part("note", ""), part("note", "")]], [("note", "{}")] * 2),
        (
            [
                part("add", index=0),
                part("add", index=1),
                part("", A, index=0),
                part("", B, index=1),
            ],
            BOTH,
        ),
        (
            [part("add", id="x"), part("add", id="y"), part("", A, id="x"), part("", B, id="y")],
            BOTH,
        ),
        ([part("add", '{"a"', index=0, id="x"), part(None, ": 1}", id="other")], [("add", A)]),
        ([part("add", A, id="x"), part("add", "", id="x")], [("add", A)]),
        ([part("note", '{"text": "}'), part("note", '{"}')], [("note", '{"text": "}{"}')]),
        ([{"index": 0, "id": "x"}, part("add", A, index=0)], [("add", A)]),
    ],
)
async def test_calls_as_real_servers_stream_them(server, fragments, calls):
    server.play(stream(*({"tool_calls": f if isinstance(f, list) else [f]} for f in fragments)))
    reply = await ask(server.model())
    assert [(call.name, call.arguments) for call in reply.message.tool_calls] == calls


@pytest.mark.parametrize("text", ["", " ", '{"a": 1'])
async def test_a_call_cut_by_the_token_limit_never_parses(server, wire, text):
    server.play(Turn(calls=[("add", {"a": 1}), ("note", text)], cut=True))
    reply = await ask(server.model(wire))
    whole, cut = reply.message.tool_calls
    assert (reply.truncated, whole.arguments) == (True, A)
    with pytest.raises(json.JSONDecodeError):
        json.loads(cut.arguments)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (stream({"refusal": "I will "}, {"refusal": "not"}), "refused to answer: I will not"),
        (stream({"content": "Half of"}, stop="content_filter"), "content filter"),
        (stream({"content": "Half of"}, stop="error"), "finish reason is error"),
        (stream({"content": "Half of"}, stop="abort"), "finish reason is abort"),
    ],
)
async def test_a_withheld_reply_is_not_an_answer(server, step, message):
    server.play(step)
    with pytest.raises(ModelError, match=message):
        await ask(server.model())


async def test_other_choices_and_empty_chunks_are_skipped(server):
    other = {"choices": [{"index": 1, "delta": {"content": "no"}, "finish_reason": "length"}]}
    server.play(Raw(sse([{"choices": None}, other, chunk({"content": "yes"}, "stop")])))
    reply = await ask(server.model())
    assert (reply.message.content, reply.truncated, reply.input_tokens) == ("yes", False, 0)


async def test_a_surrogate_pair_split_over_two_events_is_one_character(server):
    server.play(stream({"content": "\ud83d"}, {"content": "\ude42 \udc00"}))
    watcher = Watcher()
    reply = await ask(server.model(), emit=watcher)
    assert reply.message.content == watcher.shown() == "\U0001f642 \ufffd"


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_unknown_fields_go_back_to_their_sender_alone(server, field):
    signed = {"google": {"thought_signature": "c2ln"}}
    text = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "c2ln", "index": 0}
    call = {"id": "x", "extra_content": signed, "function": {"name": "add", "seal": 1}}
    server.play(
        stream(
            {field: "Let me ", "reasoning_details": [{**text, "text": "Let me "}]},
            {field: "add", "reasoning_details": [{**text, "text": "add", "signature": None}]},
            {"reasoning_details": [{**text, "signature": "c2ln"}, sealed]},
            {"tool_calls": [call], "extra_content": signed},
        )
    )
    watcher = Watcher()
    message = (await ask(server.model(), emit=watcher)).message
    assert message.reasoning == watcher.shown("reasoning") == "Let me add"
    history = (PROMPT, message, Message("tool", "1", tool_call_id="x"))
    await ask(server.model(), *history)
    call["function"]["arguments"] = "{}"
    assert server.requests[1].json["messages"][1] == {
        "role": "assistant",
        "content": None,
        field: "Let me add",
        "reasoning_details": [{**text, "text": "Let me add", "signature": "c2ln"}, sealed],
        "extra_content": signed,
        "tool_calls": [{**call, "type": "function"}],
    }
    with FakeServer(Turn("ok")) as other:
        for wire in ("openai", "anthropic"):
            await ask(other.model(wire), *history)
            assert not any(x in other.requests[-1].body for x in (b"c2ln", b"seal", b"Let me"))


CALL = '{"name": "add", "arguments": {"a": 1}}'
XML = "<tool_call>\n<function=%s>\n%s</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "prose", "calls"),
    [
        (CALL, "", [("add", A)]),
        (f" [{CALL}, {CALL}]\n", "", [("add", A)] * 2),
        (f"```json\n{CALL}\n```", "", [("add", A)]),
        (f"[TOOL_CALLS] [{CALL}]", "", [("add", A)]),
        ('<|python_tag|>{"name": "add", "parameters": {"a": 1}}', "", [("add", A)]),
        (json.dumps({"name": "add", "arguments": A}), "", [("add", A)]),
        (f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>[{CALL}]", "", [("add", A)] * 2),
        (f"I will add.\n<tool_call>{CALL}</tool_call>", "I will add.", [("add", A)]),
        (f"<think><tool_call>?</think>{CALL}", "", [("add", A)]),
        (XML % ("add", "<parameter=a>\n1\n</parameter>\n"), "", [("add", A)]),
        (
            XML % ("note", '<parameter=text>7</parameter><parameter=tags>["x"]</parameter>'),
            "",
            [("note", '{"text": "7", "tags": ["x"]}')],
        ),
    ],
)
async def test_a_call_written_as_text_is_recovered(server, text, prose, calls):
    server.play(Turn(text))
    watcher = Watcher()
    message = (await ask(server.model(), tools=(add, note), emit=watcher)).message
    assert [(call.name, call.arguments) for call in message.tool_calls] == calls
    assert message.content == prose
    assert prose or not watcher.shown()


@pytest.mark.parametrize(
    "text",
    [
        CALL.replace("add", "delete"),
        f"[{CALL}, {CALL.replace('add', 'delete')}]",
        XML % ("delete", ""),
        '{"name": "add"}',
        '{"name": "add", "description": "Add.", "parameters": {}}',
        f"You could write {CALL}",
        f"Like so:\n```\n<tool_call>{CALL}</tool_call>",
        f"<tool_call>{CALL}</tool_call> is what the document says.",
        CALL[:-1],
        "[]",
        "```python\nprint()\n```",
        pytest.param("[" * 5000, id="deep"),
    ],
)
async def test_other_text_stays_text(server, text):
    server.play(Turn(text))
    watcher = Watcher()
    message = (await ask(server.model(), tools=(add,), emit=watcher)).message
    assert (message.content, watcher.shown(), message.tool_calls) == (text, text, ())


@pytest.mark.parametrize(
    ("options", "cut"),
    [
        ({"recover_calls": False}, False),
        ({"settings": ModelSettings(tool_choice="none")}, False),
        ({}, True),
    ],
)
async def test_when_no_call_is_recovered(server, options, cut):
    server.play(Turn(CALL, cut=cut))
    assert (await ask(server.model(**options), tools=(add,))).message == Message("assistant", CALL)
