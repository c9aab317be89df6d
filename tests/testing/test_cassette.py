import asyncio
import json
from pathlib import Path

import pytest
from hypothesis import given, strategies

from ringfence import Agent, ToolCall
from ringfence.errors import ModelError, UsageError
from ringfence.models import Image, Message, ModelSettings, ScriptedModel
from ringfence.testing import Cassette
from tests.models.asking import add, ask
from tests.models.server import KEY, FakeServer, Turn
from tests.support import in_threads

ECHO = ScriptedModel([lambda request: request.messages[-1].content])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tapes" / "triage.json"


@pytest.mark.parametrize("wire", ["openai", "anthropic"])
async def test_it_records_once_with_no_key_and_then_replays_with_no_server(path, wire):
    secrets = ModelSettings(extra_headers={"x-key": KEY}, extra_body={"key": KEY}, temperature=0)
    prompt = ["Add, café.", Image("https://example.org/a.png")]

    async def play(model):
        agent = Agent("Be exact.", tools=[add], model=Cassette(path, model), settings=secrets)
        events = [event async for event in agent.stream(prompt)]
        result = events[-1].result
        return "".join(e.text for e in events if e.type == "text"), result.messages, result.usage

    with FakeServer(Turn(calls=[("add", {"a": 1})], reasoning="Hm."), Turn("It is 1.")) as server:
        async with server.model(wire) as model:
            recorded = await play(model)
            assert await play(model) == recorded
        assert len(server.requests) == 2
    assert await play(None) == await play("anthropic:needs-no-key") == recorded
    assert recorded[0] == "It is 1."
    assert KEY not in path.read_text("utf-8")
    assert [file.name for file in path.parent.iterdir()] == [path.name]


async def test_it_records_a_model_given_by_name(path, monkeypatch):
    with FakeServer(Turn("Served.")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        cassette = Cassette(path, "openai:m")
        assert (await ask(cassette)).message.content == "Served."
        await cassette.aclose()
    assert (cassette.name, repr(cassette)) == ("openai:m", f"Cassette({str(path)!r})")


async def test_a_request_that_was_not_recorded_shows_what_differs_from_the_nearest(path):
    cassette = Cassette(path, ECHO)
    await ask(cassette, Message("user", "Other"), instructions="Other")
    await ask(cassette, instructions="Be kind.\nIt is Monday.", tools=(add,))
    before = path.read_bytes()
    with pytest.raises(AssertionError, match="Delete it to record it again") as caught:
        await ask(Cassette(path, ECHO), instructions="Be kind.\nIt is Friday.", tools=(add,))
    assert [line for line in str(caught.value).splitlines()[3:] if line[0] in "+-"] == [
        "-instructions: 'It is Monday.'",
        "+instructions: 'It is Friday.'",
    ]
    assert path.read_bytes() == before
    with pytest.raises(AssertionError, match="Give it a model"):
        await ask(Cassette(path.with_name("new.json")))


async def test_an_error_is_not_recorded(path):
    with pytest.raises(ModelError):
        await ask(Cassette(path, ScriptedModel([ModelError("429")])))
    assert not path.exists()


async def test_runs_that_race_for_one_request_all_go_on_from_the_stored_reply(path):
    both, numbers = asyncio.Barrier(2), iter("12")

    async def step(request):
        await both.wait()
        return ToolCall("add", {"a": [next(numbers)]})

    cassette = Cassette(path, ScriptedModel([step]))
    one, two = (r.message.tool_calls[0] for r in await asyncio.gather(ask(cassette), ask(cassette)))
    assert one == two
    assert one.arguments is not two.arguments


def test_threads_with_cassettes_of_their_own_lose_no_reply(path):
    def recorder(cassette, name):
        return lambda: [asyncio.run(ask(cassette, Message("user", f"{name}{n}"))) for n in range(8)]

    in_threads(*(recorder(Cassette(path, ECHO), name) for name in "abcd"))
    assert len(json.loads(path.read_bytes())["turns"]) == 32


def test_the_tests_of_one_run_record_together_on_any_worker_and_a_later_run_cannot(run):
    source = """
        import pytest
        from ringfence import Agent
        from ringfence.models import ScriptedModel
        from ringfence.testing import Cassette

        @pytest.mark.parametrize("n", range(%d))
        def test_it(n):
            model = ScriptedModel([lambda request: request.messages[-1].content + %r])
            assert Agent(model=Cassette("tape.json", model)).run_sync(str(n)).output == f"{n} live"
    """
    assert run(source % (12, " live"), "-p", "xdist", "-n", "2")[0] == {"passed": 12}
    assert run(source % (13, " again"))[0] == {"passed": 12, "failed": 1}


@given(strategies.text(strategies.characters()))
def test_any_text_is_replayed_as_it_was(tmp_path_factory, text):
    path, prompt = tmp_path_factory.mktemp("tape") / "a.json", Message("user", text)
    for model in (ECHO, None):
        assert asyncio.run(ask(Cassette(path, model), prompt)).message.content == text


SAMPLE = Path(__file__).parents[1] / "formats/cassette-1.json"


@given(strategies.data())
def test_a_damaged_file_opens_or_is_refused_by_name(tmp_path_factory, data):
    holder = tape = json.loads(SAMPLE.read_bytes())
    while True:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        key = data.draw(strategies.sampled_from(keys))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(FLIP)):
            break
        holder = holder[key]
    holder[key] = data.draw(strategies.sampled_from([None, 2, "x", [], [1], {}]))
    (path := tmp_path_factory.mktemp("tape") / "a.json").write_text(json.dumps(tape))
    try:
        Cassette(path)
    except UsageError as error:
        assert str(path) in str(error)  # noqa: PT017


FLIP = strategies.booleans()


@pytest.mark.parametrize(
    ("text", "why"),
    [("", "cannot be read"), ("<<<<<<< HEAD", "delete the file"), ('{"version": 2}', "Upgrade")],
)
def test_a_file_that_is_no_cassette_is_refused_and_kept(tmp_path, text, why):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(UsageError, match=why):
        Cassette(path, ECHO)
    assert path.read_text() == text


@pytest.mark.parametrize("arguments", [(ECHO, "a.json"), ("a.json", 7), ("a.json", "nobody:x")])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(UsageError):
        Cassette(*arguments)
