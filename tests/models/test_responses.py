import json
from dataclasses import replace

import openai
import pytest

from ringfence.errors import ModelError, UsageError
from ringfence.models import Message, ModelSettings, ToolCall
from tests.models.asking import PROMPT, Watcher, add, ask
from tests.models.server import KEY, Raw, Turn, error, response, said, sse
from tests.models.test_wire import ROUGH, STREAMS, our_reading
from tests.models.vendors import judged

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "add", "arguments": "{}"}


async def echoed(server, *items, change=lambda message: message, **how):
    """The reply to these items, and the items in which it is sent back."""
    server.play(Raw(sse(response(*items, **how))))
    reply = await ask(model := server.model("responses"))
    await ask(model, PROMPT, change(reply.message))
    return reply, judged("responses", server.requests[1].json)["input"][1:]


@pytest.mark.parametrize("case", STREAMS)
async def test_openais_parser_agrees(server, case):
    ours = await our_reading(server, "responses", case)
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        events = [event async for event in await client.responses.create(stream=True)]
    theirs = events[-1].response
    calls = [item for item in theirs.output if item.type == "function_call"]
    assert ours.message.content == theirs.output_text
    assert ours.message.tool_calls == tuple(ToolCall(c.name, c.arguments, c.call_id) for c in calls)
    assert ours.input_tokens + ours.output_tokens == theirs.usage.total_tokens
    assert server.requests[0].path == server.requests[1].path


@pytest.mark.parametrize("choice", [None, "none", "required", "add"])
async def test_a_rough_history_makes_a_valid_request(server, choice):
    settings = ModelSettings(tool_choice=choice)
    await ask(server.model("responses"), *ROUGH, instructions="Be", tools=(add,), settings=settings)
    body = judged("responses", server.requests[0].json)
    ids = [item["call_id"] for item in body["input"] if "call_id" in item]
    assert (ids[:4], len(set(ids)), body["store"]) == (ids[4:], 4, False)


async def test_every_item_goes_back_in_its_place(server):
    search = {"type": "web_search_call", "id": "ws", "status": "completed"}
    search["action"] = {"type": "search", "query": "sums"}
    first, last = said("I will.", phase="commentary"), said("Done", "msg_2", phase="final_answer")
    items = [THOUGHT, first, search, THOUGHT, CALL, last]
    reply, sent = await echoed(server, *items)
    assert (reply.message.content, sent) == ("I will.\n\nDone", items)


async def test_reasoning_that_cannot_stand_is_left_out(server):
    bare = {**THOUGHT, "encrypted_content": None}
    reply, sent = await echoed(server, bare, said("Half"), THOUGHT, incomplete="max_output_tokens")
    assert (reply.truncated, sent) == (True, [said("Half")])
    _, sent = await echoed(server, THOUGHT, CALL, change=lambda m: replace(m, tool_calls=()))
    assert sent == []


async def test_what_a_hook_redacts_stays_redacted(server):
    _, sent = await echoed(
        server, THOUGHT, said("secret"), change=lambda m: replace(m, content="x")
    )
    assert sent == [THOUGHT, said("x")]


async def test_reasoning_of_another_key_and_a_forbidden_summary_are_given_up(server):
    reply, _ = await echoed(server, THOUGHT, said("Hi"))
    refusals = "The encrypted content could not be verified.", "Verify to get reasoning summaries."
    server.play(*(error(400, text) for text in refusals), Turn("ok"))
    model = server.model("responses", settings=ModelSettings(reasoning="low"))
    for _ in range(2):
        await ask(model, PROMPT, reply.message, PROMPT)
    sent = [(b"c2ln" in r.body, "summary" in r.json["reasoning"]) for r in server.requests]
    assert sent == [(True, True), (False, True), (False, False), (True, False)]


REFUSAL = {**said(""), "content": [{"type": "refusal", "refusal": "I will not"}]}
FAILED = {"type": "response.failed", "response": {"error": {"code": "invalid_prompt"}}}


@pytest.mark.parametrize(
    ("events", "code"),
    [
        (response(REFUSAL), "refused"),
        (response(said("Half"), incomplete="content_filter"), "refused"),
        ([FAILED], "refused"),
        ([{"type": "error", "code": "rate_limit_exceeded", "message": "Slow"}], "rate_limited"),
        ([{"type": "error", "error": {"code": "context_length_exceeded"}}], "too_long"),
        ([*response(said("Half"))[:-1], "[DONE]"], "model_unavailable"),
    ],
)
async def test_a_reply_that_is_not_whole_is_an_error(server, events, code):
    server.play(Raw(sse(events)))
    with pytest.raises(ModelError) as caught:
        await ask(server.model("responses", max_retries=0))
    assert caught.value.code == code


async def test_a_server_that_sends_only_the_end_is_read(server):
    server.play(Raw(sse(response(said("Hello"), CALL)[-1:])))
    reply = await ask(server.model("responses"), emit=(watcher := Watcher()))
    assert reply.message == Message("assistant", "Hello", (ToolCall("add", "{}", "c"),))
    assert watcher.shown() == "Hello"


async def test_summaries_are_set_apart(server):
    delta = {"type": "response.reasoning_summary_text.delta", "delta": "Hm"}
    part = {"type": "response.reasoning_summary_part.added", "summary_index": 1}
    server.play(Raw(sse([delta, part, delta, *response(said("Hi"))])))
    assert (await ask(server.model("responses"))).message.reasoning == "Hm\n\nHm"


async def test_fields_written_for_chat_are_carried_over(server):
    form = {"name": "a", "schema": {}}
    extra = {"reasoning_effort": "xhigh", "max_completion_tokens": 99, "stream_options": None}
    extra |= {"verbosity": "low", "response_format": {"type": "json_schema", "json_schema": form}}
    settings = ModelSettings(extra_body=extra | {"reasoning": {"summary": None}})
    await ask(server.model("responses"), settings=settings)
    body = judged("responses", json.loads(server.requests[0].body))
    assert (body["reasoning"], body["max_output_tokens"]) == ({"effort": "xhigh"}, 99)
    assert body["text"] == {"verbosity": "low", "format": {"type": "json_schema", **form}}


def test_an_unknown_api_is_refused(server):
    with pytest.raises(UsageError, match="auto, chat or responses"):
        server.model(api="messages")
