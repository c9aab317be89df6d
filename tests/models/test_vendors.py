"""Today's models, on stand-ins that refuse what the vendors refuse."""

import json
import re
import typing
from itertools import count, permutations
from pathlib import Path

import pytest
from pydantic import BaseModel, Field

from ringfence import Agent, Conversation, tool
from ringfence.errors import ModelError, UsageError
from ringfence.models import FallbackModel, File, Image, Message, ModelSettings, ToolCall
from ringfence.models.names import ModelNames
from tests.models import vendors
from tests.models.asking import PROMPT, add, ask, written
from tests.models.server import Raw, Turn, chunk, error, sse
from tests.models.vendors import CLAUDE, GPT, nodes

PNG, PDF = Image.load(b"\x89PNG...."), File.load(b"%PDF-1.7 ...", "invoice.pdf")
LEVELS = (None, "none", "low", "medium", "high")
FOREIGN = (
    PROMPT,
    Message("assistant", "", (ToolCall("add", {"a": 1}, "toolu_01/a"),), reasoning="Private"),
    Message("tool", "1", tool_call_id="toolu_01/a"),
)


class Place(BaseModel):
    city: str = Field(min_length=2)
    floor: int | None = Field(None, ge=0)


class Trip(BaseModel):
    stops: list[Place]


@tool
def show(lines: tuple[int, int]) -> list:
    """Show some lines."""
    return ["Here:", PNG, PDF]


def two_turns(answer="Done"):
    def reply(request):
        if re.search(rb'"(tool|tool_result|function_call_output)"', request.body):
            return Turn(answer, reasoning="So")
        return Turn(calls=[("show", {"lines": [1, 2]})], reasoning="Hm")

    return reply


@pytest.fixture
def named(server, monkeypatch):
    for prefix in ("GEMINI", "MISTRAL", "OPENROUTER", "AZURE_OPENAI"):
        monkeypatch.setenv(f"{prefix}_API_KEY", "key")
        monkeypatch.setenv(f"{prefix}_{'ENDPOINT' if '_' in prefix else 'BASE_URL'}", server.url)
    return ModelNames().get


@pytest.mark.parametrize("name", GPT)
async def test_each_gpt_model_takes_each_level_with_no_refusal(server, named, name):
    server.play(step := vendors.openai(Turn("ok")))
    for level in LEVELS:
        settings = ModelSettings(reasoning=level, temperature=0, max_tokens=5)
        for tools in ((), (show,)):
            await ask(named(f"azure:{name}"), tools=tools, settings=settings)
    assert step.refusals == []


@pytest.mark.parametrize(
    ("name", "fields", "path"),
    [
        ("gpt-5.5", {"tools": (add,)}, "chat/completions"),
        ("gpt-6-sol", {}, "chat/completions"),
        ("gpt-6-sol", {"tools": (add,)}, "responses"),
        ("gpt-6-rosalind", {}, "responses"),
        ("gpt-oss-pro", {}, "chat/completions"),
        (
            "gpt-6-sol",
            {"tools": (add,), "settings": ModelSettings(extra_body={"reasoning_effort": "none"})},
            "chat/completions",
        ),
    ],
)
def test_chat_is_kept_wherever_it_works(server, name, fields, path):
    model = server.model(name=name, base_url="https://api.openai.com/v1")
    assert written(model, **fields).url == f"https://api.openai.com/v1/{path}"
    assert written(server.model(name=name), **fields).url.endswith("chat/completions")


@pytest.mark.parametrize("name", ["gpt-5.6-sol", "gpt-5.5-pro"])
async def test_a_gateways_refusal_is_learned_and_reasoning_is_carried(server, name):
    server.play(step := vendors.openai(two_turns()))
    settings = ModelSettings(temperature=0)
    agent = Agent(tools=[show], model=server.model(name=name), settings=settings)
    assert (await agent.run("Show")).output == "Done"
    kinds = [item.get("type") for item in server.requests[-1].json["input"]]
    assert kinds == [None, "reasoning", "function_call", "function_call_output"]
    await agent.run("Again")
    assert len(step.refusals) == 2  # One for the API, and one for the temperature.


async def test_a_chosen_api_is_not_left(server):
    server.play(vendors.openai(Turn("ok")))
    with pytest.raises(ModelError, match="v1/responses"):
        await ask(server.model(name="gpt-5.5-pro", api="chat"))
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", CLAUDE)
async def test_each_claude_model_takes_each_level_with_no_refusal(server, name):
    server.play(step := vendors.anthropic(Turn("ok")))
    model = server.model("anthropic", name)
    for level in LEVELS:
        for most, history in ((None, (PROMPT,)), (1500, FOREIGN), (1500, (PROMPT,))):
            settings = ModelSettings(reasoning=level, temperature=0, max_tokens=most)
            await ask(model, *history, tools=(show,), settings=settings)
        thinking = server.requests[-1].json.get("thinking", {}).get("type")
        assert (thinking in ("enabled", "adaptive")) == (level not in (None, "none"))
    forced = ModelSettings(reasoning="high", tool_choice="show")
    if CLAUDE[name][2]:
        await ask(model, tools=(show,), settings=forced)
    else:
        with pytest.raises(UsageError, match="forced tool_choice"):
            await ask(model, tools=(show,), settings=forced)
    assert step.refusals == []


async def test_too_few_tokens_to_think_in_are_refused_before_sending(server):
    with pytest.raises(UsageError, match="Raise max_tokens"):
        await ask(server.model("anthropic"), settings=ModelSettings(reasoning="low", max_tokens=99))


@pytest.mark.parametrize(("level", "kept"), [(None, True), ("high", True), ("none", False)])
async def test_thinking_that_is_bound_to_an_old_prefix_is_dropped(server, level, kept):
    server.play(step := vendors.anthropic(Turn("ok", reasoning="Hm")))
    settings = ModelSettings(reasoning=level, extra_headers={"anthropic-beta": "mine"})
    model, clock = server.model("anthropic", "claude-sonnet-5-5", settings=settings), count()
    agent, chat = Agent(lambda ctx: f"It is {next(clock)}.", model=model), Conversation()
    for _ in range(3):
        assert (await agent.run("Hi", conversation=chat)).output == "ok"
    last = server.requests[-1]
    assert (b'"signature"' in last.body, len(step.refusals)) == (kept, 1 if kept else 2)
    assert last.headers["anthropic-beta"].startswith("mine")


async def test_an_unchanged_prefix_keeps_its_thinking(server):
    server.play(step := vendors.anthropic(two_turns()))
    agent = Agent("Be", tools=[show], model=server.model("anthropic", "claude-opus-5-5"))
    chat = Conversation()
    for _ in range(2):
        await agent.run("Show", conversation=chat)
        chat = Conversation.from_json(chat.to_json())
    assert (step.refusals, server.requests[-1].body.count(b'"signature"')) == ([], 2)


@pytest.mark.parametrize(
    ("vendor", "name"),
    [
        ("gemini", "gemini:gemini-3-flash-preview"),
        ("mistral", "mistral:mistral-small-latest"),
        ("deepseek", "deepseek-v4-flash"),
    ],
)
async def test_anothers_calls_are_taken_over_by_name_or_by_refusal(server, named, vendor, name):
    server.play(step := getattr(vendors, vendor)(Turn("ok")))
    for level in LEVELS:
        model = named(name) if ":" in name else server.model(name=name)
        await ask(model, *FOREIGN, tools=(add,), settings=ModelSettings(reasoning=level))
    assert step.refusals == []
    await ask(server.model(name="an-alias"), *FOREIGN, tools=(add,))
    *_, asked, answered = server.requests[-1].json["messages"]
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert step.refusals
    assert b"Private" not in server.requests[-1].body


async def test_deepseek_is_forced_to_call_without_thinking(server):
    server.play(vendors.deepseek(Turn("ok")))
    await ask(server.model(), tools=(add,), settings=ModelSettings(tool_choice="add"))
    assert server.requests[-1].json["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize(
    ("host", "level", "fields"),
    [
        ("api.deepseek.com", "none", {"thinking": {"type": "disabled"}}),
        ("openrouter.ai", "low", {"reasoning": {"effort": "low"}}),
        ("models.test", "low", {"reasoning_effort": "low"}),
    ],
)
def test_each_host_is_told_the_level_in_its_own_way(server, host, level, fields):
    model = server.model(base_url=f"https://{host}/v1", settings=ModelSettings(reasoning="high"))
    body = json.loads(written(model, settings=ModelSettings(reasoning=level)).body)
    assert {k: v for k, v in body.items() if re.match("reason|think", k)} == fields


@pytest.mark.parametrize(
    ("name", "sent"),
    [
        ("magistral-medium-latest", "none high high high"),
        ("mistral-small-latest", "none high high high"),
        ("mistral-large-latest", "low low medium high"),
        ("zai-glm-5-3", "low low high high"),
    ],
)
def test_each_of_mistrals_models_gets_a_level_that_it_takes(server, name, sent):
    model = server.model(name=name, base_url="https://api.mistral.ai/v1")
    levels = (ModelSettings(reasoning=level) for level in ("none", "low", "medium", "high"))
    bodies = (json.loads(written(model, settings=settings).body) for settings in levels)
    assert [body["reasoning_effort"] for body in bodies] == sent.split()


async def test_a_run_changes_provider_between_any_two_turns(server, named):
    rules = {"gpt": vendors.openai, "claude": vendors.anthropic, "gemini": vendors.gemini}
    rules |= {"mistral": vendors.mistral, "deepseek": vendors.deepseek, "think": vendors.ollama}
    steps = {family: make(two_turns()) for family, make in rules.items()}
    server.play(lambda request: steps[request.json["model"].partition("-")[0]](request))
    models = [named(name) for name in ("azure:gpt-6-sol", "gemini:gemini-3", "mistral:mistral-m")]
    models += [server.model(name="deepseek-v4"), server.model("ollama", "think")]
    models.append(server.model("anthropic", "claude-haiku-4-5-20251001"))
    for pair in map(iter, permutations(models, 2)):
        settings = ModelSettings(reasoning="low")
        agent = Agent(tools=[show], model=lambda ctx, p=pair: next(p), settings=settings)
        assert (await agent.run("Show")).output == "Done"
        assert PNG.url.partition(",")[2].encode() in server.requests[-1].body
    assert [refusal for step in steps.values() for refusal in step.refusals] == []


@pytest.mark.parametrize(
    ("wire", "name", "kinds"),
    [
        ("openai", "gpt-5.5", "text file text image_url"),
        ("responses", "gpt-5.5", "input_text input_file input_text input_image"),
        ("anthropic", "claude-opus-5", "text document text image"),
        ("gemini", "gemini:m", "text image_url text image_url"),
        ("mistral", "mistral:m", "text document_url text image_url"),
    ],
)
async def test_a_prompts_parts_keep_their_order(server, named, wire, name, kinds):
    server.play(getattr(vendors, wire, vendors.openai)(Turn("ok")))
    model = named(name) if ":" in name else server.model(wire, name)
    await Agent(model=model).run(["Check this", PDF, "against", PNG])
    [request] = server.requests
    [said] = request.json.get("messages") or request.json["input"]
    assert [part["type"] for part in said["content"]] == kinds.split()
    assert PDF.url.partition(",")[2].encode() in request.body


async def test_a_file_that_chat_cannot_carry_moves_openai_to_responses(server, named):
    server.play(vendors.openai(Turn("ok")))
    sheet = File.load(b"PK\3\4\0\0\xff\xfe" * 9, "sums.xlsx")
    await Agent(model=named("azure:gpt-5.5")).run([File("https://files.test/a.pdf"), sheet])
    first, second = server.requests[0].json["input"][0]["content"]
    assert (first["file_url"], second["filename"]) == ("https://files.test/a.pdf", "sums.xlsx")


async def test_a_text_file_and_a_picture_file_go_to_any_model(server, any_wire):
    files = File.load("naïve,1\n".encode("utf-16"), "a.csv"), File.load(b"GIF89a")
    await ask(server.model(any_wire), Message("user", "Read", files=files[:1]))
    await ask(server.model(any_wire), Message("user", "Look", files=files[1:]))
    assert r"<file name=\"a.csv\">\nnaïve,1\n".encode() in server.requests[0].body
    assert b"image" in server.requests[1].body
    with pytest.raises(UsageError, match="not base64"):
        await ask(server.model(any_wire), Message("user", files=(File("data:text/x;base64,a"),)))


async def test_a_file_that_cannot_be_read_is_refused_once_and_then_left_out(server):
    prompt, local = Message("user", "Read", files=(PDF,)), server.model("ollama")
    with pytest.raises(ModelError, match="cannot read a file of type application/pdf") as caught:
        await ask(local, prompt)
    assert (caught.value.code, server.requests) == ("refused", [])
    reply = await ask(FallbackModel(local, spare := server.model()), prompt)
    await ask(local, prompt, reply.message, PROMPT)
    assert reply.model is spare
    assert b"Left out" in server.requests[-1].body


@pytest.mark.parametrize(
    ("wire", "name"),
    [("openai", "gpt-5.5"), ("responses", "gpt-6-sol"), ("anthropic", "claude-opus-5")],
)
async def test_typed_output_uses_the_vendors_own_where_the_schema_fits(server, wire, name):
    answers = {Trip: '{"stops": [{"city": "Oslo", "floor": null}]}', dict[str, int]: '{"a": 1}'}
    for kind, text in answers.items():
        server.play(step := getattr(vendors, wire, vendors.openai)(Turn(text)))
        result = await Agent(model=server.model(wire, name), output=kind).run("Plan")
        held = any(node.get("type") == "json_schema" for node in nodes(server.requests[0].json))
        assert (result.stop_reason, held, step.refusals) == ("done", kind is Trip, [])


async def test_a_refused_schema_falls_back_to_the_instructions_for_that_schema_alone(server):
    server.play(error(400, "Invalid schema for response_format 'answer'"), Turn('{"stops": []}'))
    model = server.model(name="gpt-5.5")
    for schema in (Trip, Trip, Place):
        await ask(model, output_schema=schema.model_json_schema())
    assert ["response_format" in r.json for r in server.requests] == [True, False, False, True]


async def test_mistrals_parts_are_text_and_reasoning_and_go_back(server):
    def thought(text, **more):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}

    deltas = [[thought("Let ")], [thought("me", signature="s"), {"type": "text", "text": "It "}]]
    server.play(
        Raw(sse([*(chunk({"content": d}) for d in deltas), chunk({"content": "is"}, "stop")]))
    )
    reply = (await ask(server.model())).message
    assert (reply.content, reply.reasoning) == ("It is", "Let me")
    await ask(server.model(), PROMPT, reply, PROMPT)
    sent = server.requests[1].json["messages"][1]["content"]
    assert sent == [thought("Let me", signature="s"), {"type": "text", "text": "It is"}]


async def test_geminis_thinking_is_charged(server):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 1015}
    server.play(Raw(sse([chunk({"content": "a"}, "stop") | {"usage": usage}])))
    reply = await ask(server.model())
    assert (reply.input_tokens, reply.output_tokens) == (10, 1005)


async def test_cached_tokens_are_read_in_the_form_of_databricks(server):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "cache_read_input_tokens": 8}
    server.play(Raw(sse([chunk({"content": "a"}, "stop") | {"usage": usage}])))
    assert (await ask(server.model())).cached_tokens == 8


def test_the_models_that_we_name_are_current():
    from anthropic.types import Model
    from openai.types.shared import ChatModel, chat_model

    root = Path(__file__).parents[2]
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("examples/**/*.py")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    names = set(re.findall(r"\b(?:gpt-\d|claude-[a-z]+-\d)[\w.-]*\w", text))
    retiring = Path(chat_model.__file__).read_text(encoding="utf-8").partition("Deprecated")[2]
    current = {name for name in typing.get_args(ChatModel) if f'"{name}"' not in retiring}
    assert names
    assert names - current - set(typing.get_args(typing.get_args(Model)[0])) == set()


async def test_a_tools_picture_follows_the_last_result_and_stays_there(server):
    calls = ToolCall("show", id="a"), ToolCall("add", id="b")
    results = (
        Message("tool", tool_call_id="a", images=(PNG,)),
        Message("tool", "1", tool_call_id="b"),
    )
    turn = PROMPT, Message("assistant", "", calls), *results
    await ask(server.model(), *turn)
    await ask(server.model(), *turn, Message("assistant", "Red"), PROMPT)
    first, second = (request.json["messages"] for request in server.requests)
    assert [said["role"] for said in first] == ["user", "assistant", "tool", "tool", "user"]
    assert (first[-1]["content"][-1]["image_url"]["url"], second[:5]) == (PNG.url, first)
