import json
from functools import partial
from typing import Literal

import ollama
import pytest
from pydantic import BaseModel

from ringfence import Agent, tool
from ringfence._messages import compose, partial_reply
from ringfence.errors import ModelError, UsageError
from ringfence.models import Image, Message, ModelSettings
from tests.models import vendors
from tests.models.asking import PROMPT, Watcher, add, ask
from tests.models.server import Raw, Turn, chunk, error, framed, sse
from tests.models.test_wire import STREAMS, our_reading

USER = partial(Message, "user")
LONG = Message("user", "A line of the file.\n" * 1150)


def contexts(server):
    return [request.json["options"].get("num_ctx") for request in server.requests]


async def test_the_context_grows_to_fit_and_then_stays(server):
    server.play(step := vendors.ollama(Turn("ok")))
    model = server.model("ollama")
    for message in (PROMPT, LONG, PROMPT):
        await ask(model, message)
    assert (contexts(server), step.refusals) == ([None, 16384, 16384], [])


async def test_text_that_is_denser_than_guessed_gets_more(server):
    server.play(vendors.ollama(Turn("ok"), characters=1))
    await ask(server.model("ollama"), LONG)
    assert contexts(server) == [16384, 32768]


@pytest.mark.parametrize(("options", "tried"), [({}, 3), ({"context": 4096}, 1)])
async def test_what_cannot_fit_is_refused_and_leaves_no_trace(server, options, tried):
    server.play(vendors.ollama(Turn("ok"), trained=4096))
    model = server.model("ollama", **options)
    with pytest.raises(ModelError, match=r"exceeds the context length\. Send less") as caught:
        await ask(model, LONG)
    await ask(model)
    assert (caught.value.code, contexts(server)[tried:]) == ("too_long", [options.get("context")])


def needing(tokens):
    """A step whose reply takes so many tokens, or else fills the context."""

    def step(request):
        room = request.json["options"].get("num_ctx", 4096) - 30
        *lines, last = Turn("words", cut=tokens > room).events("ollama")
        return Raw(framed("ollama", [*lines, last | {"eval_count": min(tokens, room)}]))

    return step


async def test_a_reply_that_fills_the_context_gets_more_within_bounds(server):
    server.play(needing(6000))
    reply = await ask(model := server.model("ollama"))
    assert (reply.truncated, reply.output_tokens) == (False, 4066 + 6000)
    assert contexts(server) == [None, 8192]
    server.play(needing(10**6))
    assert [(await ask(model)).truncated for _ in "ab"] == [True, True]
    assert contexts(server) == [8192, 16384, 16384]


async def test_a_full_reply_that_was_shown_stands_and_the_next_has_room(server):
    server.play(needing(6000))
    model, watcher = server.model("ollama"), Watcher()
    assert [(await ask(model, emit=watcher)).truncated for _ in "ab"] == [True, False]
    assert (watcher.shown(), contexts(server)) == ("words" * 2, [None, 8192])


async def test_a_prompt_that_chat_completions_cut_is_refused(server):
    usage = {"prompt_tokens": 4096, "completion_tokens": 1}
    server.play(Raw(sse([chunk({"content": "Half"}, "stop") | {"usage": usage}])))
    model = server.model("ollama", base_url=f"{server.url}/v1")
    with pytest.raises(ModelError, match="cut the prompt") as caught:
        await ask(model, LONG)
    assert (caught.value.code, partial_reply(caught.value).message.content) == ("too_long", "")
    assert (await ask(model, Message("user", "x" * 16000))).message.content == "Half"
    with pytest.raises(UsageError, match="Take /v1 off"):
        server.model("ollama", base_url=f"{server.url}/v1", context=8192)


@pytest.mark.parametrize(
    ("pages", "read", "cut"),
    [
        (["Word after word. " * 1400], 2050, True),  # Today's server keeps half the context.
        (["Word after word. " * 700] * 2, 3200, True),  # It dropped the first message.
        (["Word after word. " * 1400, "Go on"], 40, True),
        (["很长的文件" * 2000], 2050, True),
        (["Word after word. " * 700] * 2, 5600, False),
        (["=" * 40000], 700, False),
        (["Word after word. " * 1400], 30, False),  # Not a count that any cut could leave.
    ],
)
async def test_a_cut_shows_in_the_count_of_tokens(server, pages, read, cut):
    usage = {"prompt_tokens": read, "completion_tokens": 1}
    server.play(Raw(sse([chunk({"content": "ok"}, "stop") | {"usage": usage}])))
    asked = ask(server.model("ollama", base_url=f"{server.url}/v1"), *map(USER, pages))
    if cut:
        with pytest.raises(ModelError, match="cut the prompt"):
            await asked
    else:
        assert (await asked).message.content == "ok"


async def test_a_host_without_the_api_keeps_chat_but_a_missing_model_is_an_error(server):
    server.play(error(404, "model 'm' not found"), Raw(b"404 page not found", 404), Turn("ok"))
    model = server.model("ollama")
    with pytest.raises(ModelError, match="not found"):
        await ask(model)
    await ask(model)
    await ask(model)
    assert [request.wire for request in server.requests] == ["ollama"] * 2 + ["openai"] * 2


@pytest.mark.parametrize(
    ("extra", "fields"),
    [
        (
            {"top_p": 0.5, "stop": "x", "max_tokens": 3, "options": {"top_k": 1}},
            {"options": {"top_p": 0.5, "stop": ["x"], "num_predict": 3, "top_k": 1}},
        ),
        ({"reasoning_effort": "minimal"}, {"think": "low"}),
        ({"reasoning_effort": "xhigh"}, {"think": "max"}),
        ({"reasoning_effort": "none"}, {"think": False}),
        ({"reasoning": {"effort": "low"}, "keep_alive": 5}, {"think": "low", "keep_alive": 5}),
        ({"response_format": {"type": "json_object"}}, {"format": "json"}),
        ({"response_format": {"json_schema": {"schema": {"a": 1}}}}, {"format": {"a": 1}}),
    ],
)
async def test_fields_that_worked_on_chat_completions_still_do(server, extra, fields):
    await ask(server.model("ollama"), settings=ModelSettings(extra_body=extra))
    usual = {"model": "m", "stream": True, "truncate": False, "shift": False, "options": {}}
    assert (
        server.requests[0].json
        == usual | {"messages": [{"role": "user", "content": "Hi"}]} | fields
    )


async def test_a_level_is_said_as_the_model_can_take_it(server):
    refusals = 'think value "low" is not supported for this model', '"m" does not support thinking'
    server.play(*(error(400, text) for text in refusals), Turn("ok"))
    await ask(server.model("ollama"), settings=ModelSettings(reasoning="low"))
    assert [request.json.get("think") for request in server.requests] == ["low", True, None]


class Cat(BaseModel):
    kind: Literal["cat"]
    name: str


@pytest.mark.parametrize("path", ["", "/v1"])
async def test_a_nested_model_shows_its_fields(server, path):
    @tool
    def adopt(cat: Cat, others: list[Cat]) -> None:
        """Adopt."""

    await ask(server.model("ollama", base_url=server.url + path), tools=(adopt,))
    schema = server.requests[0].json["tools"][0]["function"]["parameters"]
    assert "$" not in json.dumps(schema)
    assert schema["properties"]["cat"]["properties"]["kind"]["enum"] == ["cat"]
    assert schema["properties"]["others"]["items"]["required"] == ["kind", "name"]


async def test_a_schema_holds_the_answer_only_where_it_cannot_stop_a_call(server):
    server.play(vendors.ollama(Turn('{"kind": "cat", "name": "Mo"}')))
    for tools in ([], [add]):
        await Agent(model=server.model("ollama"), tools=tools, output=Cat).run("Name one")
    assert ["format" in request.json for request in server.requests] == [True, False]


async def test_pictures_follow_their_text(server):
    picture = Image.load(b"GIF89a")
    await ask(server.model("ollama"), compose("user", ["a", picture, "b", picture, picture]))
    sent = [(m["content"], m["images"]) for m in server.requests[0].json["messages"]]
    assert sent == [("a", ["R0lGODlh"]), ("b", ["R0lGODlh"] * 2)]


async def test_ollamas_client_reads_the_same_and_thought_goes_back(server):
    server.play(Turn("Adding.", [("add", {"a": 1})], "Let me see"))
    model = server.model("ollama")
    ours = await ask(model, tools=(add,))
    async with ollama.AsyncClient(server.url) as client:
        theirs = [part async for part in await client.chat("m", stream=True)]
    assert ours.message.content == "".join(part.message.content for part in theirs)
    assert ours.message.reasoning == "".join(part.message.thinking or "" for part in theirs)
    assert (ours.input_tokens, ours.output_tokens) == (30, theirs[-1].eval_count)
    await ask(model, PROMPT, ours.message, Message("tool", "1", tool_call_id="call_0"))
    _, asked, answered = map(ollama.Message.model_validate, server.requests[-1].json["messages"])
    assert (asked.tool_calls, asked.thinking) == (theirs[-2].message.tool_calls, "Let me see")
    assert answered.tool_name == "add"


async def test_an_error_in_the_stream_has_its_status(server):
    server.play(Raw(b'{"error": "the input length exceeds the context length", "status": 400}\n'))
    with pytest.raises(ModelError) as caught:
        await ask(server.model("ollama", context=9))
    assert (caught.value.status, caught.value.code) == (400, "too_long")


@pytest.mark.parametrize("case", STREAMS)
async def test_a_real_servers_streams_are_read(server, case):
    assert (await our_reading(server, "ollama", case)).output_tokens > 0
