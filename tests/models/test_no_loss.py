"""Replies that are cut off, stall, or think aloud, in every format."""

import asyncio
import json
from itertools import repeat

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from ringfence import Agent, Conversation
from ringfence._messages import partial_reply
from ringfence.errors import ModelError
from ringfence.models import (
    FallbackModel,
    Image,
    Message,
    ModelRequest,
    ModelSettings,
    OpenAIModel,
    Price,
    ToolCall,
)
from ringfence.models.formats.chat_reply import ChatReader
from ringfence.models.formats.thought import InlineThought
from ringfence.models.formats.turn import Turn as Asked
from tests.clock import steady
from tests.models.asking import PROMPT, Watcher, add, ask, written
from tests.models.server import Raw, Turn, chunk, error, framed, sse
from tests.models.test_sse import cut, quick

TEXT = "word " * 40


def half(wire, end="close"):
    return Raw(framed(wire, Turn(TEXT).events(wire)[:20]), end=end)


async def test_a_cut_off_reply_keeps_its_text_and_is_charged(server, any_wire):
    server.play(half(any_wire, "whole"))
    with pytest.raises(ModelError) as caught:
        await ask(server.model(any_wire, price=Price(1, 1)), emit=(watcher := Watcher()))
    partial = partial_reply(caught.value)
    assert partial.message.content == watcher.shown() != ""
    assert min(partial.input_tokens, partial.output_tokens - 15, partial.cost) > 0


async def test_text_that_came_with_the_error_is_shown_and_kept(server):
    async def seen():
        while not watcher:
            await asyncio.sleep(0.001)

    watcher = []
    rest = sse([chunk({"content": "b"}), {"error": "out of memory"}])
    server.play(Raw([sse([chunk({"content": "a"})]), seen, rest]))
    with pytest.raises(ModelError, match="out of memory") as caught:
        await ask(server.model(), emit=lambda _, text: asyncio.sleep(0, watcher.append(text)))
    assert partial_reply(caught.value).message.content == "".join(watcher) == "ab"


@pytest.mark.parametrize("wrap", [lambda model: model, FallbackModel])
async def test_a_cancelled_reply_is_charged(server, any_wire, wrap):
    server.play(half(any_wire, "hang"))

    async def emit(*_):
        asyncio.current_task().cancel()

    async def cancelled():
        try:
            await ask(wrap(server.model(any_wire)), emit=emit)
        except asyncio.CancelledError as error:
            return partial_reply(error)

    partial = await asyncio.create_task(cancelled())
    assert TEXT.startswith(partial.message.content)
    assert partial.output_tokens > 0


async def test_an_attempt_that_nobody_saw_is_still_paid_for(server):
    server.play(half("openai", "whole"), Turn("ok"))
    reply = await ask(server.model())
    assert (reply.message.content, reply.truncated, reply.output_tokens) == ("ok", False, 19 + 7)


@pytest.mark.parametrize(
    ("wire", "beat"),
    [
        ("openai", b": ping\n\n"),
        ("openai", sse([chunk({"content": ""})])),
        ("openai", b"d"),
        ("anthropic", sse([{"type": "ping"}])),
        ("responses", sse([{"type": "keepalive"}])),
        ("ollama", b"\n"),
    ],
)
async def test_only_progress_keeps_a_reply_alive(server, wire, beat):
    server.play(Raw(part for _ in repeat(0) for part in (beat, lambda: asyncio.sleep(0.01))))
    with pytest.raises(ModelError, match="idle_timeout"):
        await ask(server.model(wire, idle_timeout=0.1, max_retries=0))


@steady
async def test_a_slow_reply_that_makes_progress_is_not_idle(server):
    events = Turn("x" * 40).events("openai")
    server.play(Raw([part for e in events for part in (sse([e]), lambda: asyncio.sleep(0.1))]))
    assert (await ask(server.model(idle_timeout=0.9))).message.content == "x" * 40


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (error(401), "model_auth"),
        (error(400, "API key not valid."), "model_auth"),
        (error(429, "insufficient_quota"), "model_auth"),
        (error(404), "model_unavailable"),
        (error(503), "model_unavailable"),
        (error(429), "rate_limited"),
        (error(413), "too_long"),
        (error(429, "Request too large for gpt-6-sol on tokens per min"), "too_long"),
        (error(400, "prompt is too long: 250000 tokens > 200000 maximum"), "too_long"),
        (error(400, "This model's maximum context length is 8192 tokens."), "too_long"),
        (error(400, "The input token count (9) exceeds the maximum allowed"), "too_long"),
        (error(500, "the request exceeds the available context size"), "too_long"),
        (error(400, "Your prompt was flagged as violating our policy"), "refused"),
        (error(400, "Could not process image"), "refused"),
        (error(400, "failed_to_download_image"), "refused"),
        (error(400, "The prompt (length 9) is longer than the maximum model length"), "too_long"),
        (error(400, "The initial prompt is greater than the context length"), "too_long"),
        (error(400, "Your request exceeded model token limit: 8192"), "too_long"),
        (error(500, "Context size has been exceeded."), "too_long"),
        (error(500, "context deadline exceeded"), "model_unavailable"),
    ],
)
async def test_a_failure_has_its_code(server, fault, code):
    server.play(fault)
    with pytest.raises(ModelError) as caught:
        await ask(server.model(max_retries=0))
    assert (caught.value.code, partial_reply(caught.value)) == (code, None)


async def test_one_refused_prompt_does_not_spoil_a_conversation(server):
    server.play(lambda r: error(400, "prompt is too long") if b"huge" in r.body else Turn("ok"))
    agent, chat = Agent(model=server.model()), Conversation()
    with pytest.raises(ModelError):
        await agent.run("huge", conversation=chat)
    assert (await agent.run("small", conversation=chat)).output == "ok"


@pytest.mark.parametrize(
    "refusal",
    [
        error(400, "messages[3]: unknown variant `image_url`, expected `text`"),
        error(400, "Qwen/Qwen3-8B is not a multimodal model"),
        error(404, "No endpoints found that support image input"),
        error(400, "Image input is not enabled for this model"),
        error(500, "image input is not supported"),
    ],
)
async def test_a_model_that_cannot_see_gets_a_note_for_a_picture(server, any_wire, refusal):
    server.play(lambda request: refusal if b"R0lGODlh" in request.body else Turn("ok"))
    model, picture = server.model(any_wire), Image.load(b"GIF89a")
    call = Message("assistant", "", (ToolCall("look", {}, "call_0"),))
    await ask(model, PROMPT, call, Message("tool", "", tool_call_id="call_0", images=(picture,)))
    assert b"cannot read it: a picture" in server.requests[1].body
    with pytest.raises(ModelError, match="cannot read a picture") as caught:
        await ask(model, Message("user", "See", images=(picture,)))
    assert (caught.value.code, len(server.requests)) == ("refused", 3)


@pytest.mark.parametrize("name", ["gpt-prod", "gpt-4o-healthcare"])
def test_an_azure_deployment_is_not_taken_for_a_newer_model(name):
    url = f"https://x.openai.azure.com/openai/deployments/{name}"
    model = OpenAIModel(name, base_url=url, api_key="k", settings=ModelSettings(temperature=0))
    post = written(model)
    assert (post.url, json.loads(post.body)["temperature"]) == (f"{url}/chat/completions", 0)


async def test_mistral_on_azure_gets_the_fields_that_it_asks_for(server):
    order = error(400, "Unexpected role 'user' after role 'tool'")
    server.play(error(422, "max_completion_tokens: Extra inputs are not permitted"), order, Turn())
    model = server.model(settings=ModelSettings(max_tokens=9))
    model._set_vendor("azure")
    call = Message("assistant", "", (ToolCall("look", {}, "call_0"),))
    await ask(model, PROMPT, call, Message("tool", "1", tool_call_id="call_0"), PROMPT)
    body = server.requests[2].json
    assert (body["max_tokens"], body["messages"][3]["role"]) == (9, "assistant")


class Number(BaseModel):
    n: int


@pytest.mark.parametrize("opening", ["<think>", "\n <think>"])
async def test_inline_thought_is_not_the_answer(server, any_wire, opening):
    draft = '```json\n{"n": 1}\n```'
    server.play(Turn(f'{opening}{draft}</think>\n\n{{"n": 2}}'))
    agent = Agent(model=server.model(any_wire), tools=[add], output=Number)
    events = [event async for event in agent.stream("Count")]
    shown = {k: "".join(e.text for e in events if e.type == k) for k in ("text", "reasoning")}
    assert (events[-1].result.output.n, shown) == (2, {"text": '{"n": 2}', "reasoning": draft})
    assert events[-1].result.messages[-1].reasoning == draft


async def test_a_thought_with_no_opening_tag_is_not_a_typed_answer(server):
    server.play(Turn('Maybe {"n": 1}\n</think>\n{"n": 2}'))
    assert (await Agent(model=server.model(), output=Number).run("Count")).output.n == 2


async def test_inline_thought_goes_back_beside_its_calls(server):
    server.play(Turn("<think>Hm</think>", [("add", {"a": 1})]))
    reply = await ask(model := server.model())
    await ask(model, PROMPT, reply.message, Message("tool", "1", tool_call_id="call_0"))
    assert server.requests[1].json["messages"][1]["content"] == "<think>Hm</think>\n\n"


@quick
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", "</th", "ink>", " ", "\n", "a"])),
    st.lists(st.integers(0, 99)),
)
def test_thought_is_split_the_same_however_it_is_cut(words, places):
    text, inline, found = "".join(words), InlineThought(), []
    for piece, last in (*((piece, False) for piece in cut(text, places)), ("", True)):
        found.append(("", piece) if inline.over else inline.feed(piece, last=last))
    thought, _, answer = text.lstrip().removeprefix("<think>").partition("</think>")
    whole = (thought, answer.lstrip()) if text.lstrip().startswith("<think>") else ("", text)
    assert tuple(map("".join, zip(*found, strict=True))) == whole


def test_reasoning_details_are_joined_once():
    reader = ChatReader(Asked("m", "host", "", ModelRequest(), ModelSettings()))
    event = sse([chunk({"reasoning_details": [{"type": "reasoning.text", "text": "ab"}]})])[6:]
    for _ in range(1000):
        reader.feed(event)
    assert reader._details[0][0]["text"] == "ab"  # Not grown piece by piece, which is quadratic.
    [detail] = reader.finish().extra["openai:host"]["reasoning_details"]
    assert detail["text"] == "ab" * 1000
