import copy
import pickle
import subprocess
import sys
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data_snapshot import get_snapshot

from ringfence import Agent, Budget, RequestContext
from ringfence.errors import ModelError, UsageError
from ringfence.models import FallbackModel, Message, ModelReply, ModelRequest, ModelSettings, Price
from ringfence.models.fallback import ask_each
from ringfence.models.formats.turn import Tokens
from ringfence.models.prices import estimate, members, require_price
from ringfence.models.tariff import Tariff, _at_list_price
from ringfence.testing import override_model
from tests.models.asking import add, ask
from tests.models.server import KEY, Raw, Turn, chunk, error, sse

DOLLAR = Price(1e6, 2e6)  # A dollar for a token in, and two for one out.


class Own:
    price = DOLLAR

    async def respond(self, request):
        return ModelReply(Message("assistant", "Mine"), 3, 4)


def reporting(**usage):
    return Raw(sse([chunk({"content": "a"}, "stop") | {"usage": {"prompt_tokens": 1, **usage}}]))


async def test_a_given_price_wins_and_counts_the_cache(server):
    assert (await ask(server.model(name="gpt-6-sol", price=DOLLAR))).cost == 44
    assert (await ask(server.model(price=Price(1e6, 2e6, cached=0)))).cost == 32
    server.play(reporting(cost=9))
    assert (await ask(server.model(price=DOLLAR))).cost == 1


@pytest.mark.parametrize(("hour", "cost"), [(0, 10 + 8 * 1.25 + 14), (6, 10 + 2 * 1.25 + 12 + 14)])
async def test_a_given_price_charges_cache_writes_as_the_list_does(server, hour, cost):
    events = Turn("Hi").events("anthropic")
    events[0]["message"]["usage"]["cache_creation"] = {"ephemeral_1h_input_tokens": hour}
    server.play(Raw(sse(events)))
    assert (await ask(server.model("anthropic", price=Price(1e6, 2e6, cached=0)))).cost == cost
    listed = server.model("anthropic", "claude-haiku-4-5")
    given = server.model("anthropic", price=Price(1, 5, cached=0.1))
    assert (await ask(given)).cost == pytest.approx((await ask(listed)).cost)


async def test_a_spare_is_charged_at_its_own_price_until_the_budget_is_spent(server, any_wire):
    server.play(error(503), Turn(calls=[("add", {"a": 1})]))
    dear = server.model(max_retries=0, price=Price(9e6, 9e6))
    agent = Agent(model=FallbackModel(dear, server.model(any_wire, price=DOLLAR)), tools=[add])
    with RequestContext(budget=Budget(max_cost=44)):
        result = await agent.run("Hi")
    cost = 46 if any_wire == "anthropic" else 44
    assert (result.stop_reason, result.usage.cost, len(server.requests)) == ("budget", cost, 2)


async def test_an_overriding_model_keeps_its_price(server):
    with override_model(server.model()), pytest.raises(UsageError, match="not known"):
        await Agent().run("Hi", ctx=RequestContext(budget=Budget(max_cost=1)))
    assert not server.requests


async def test_what_the_server_reports_comes_next(server):
    server.play(reporting(cost=0.25), reporting(cost=-1))
    model = server.model()
    with pytest.raises(UsageError, match=r"price=Price\("):
        require_price(model)
    assert [(await ask(model)).cost, (await ask(model)).cost] == [0.25, None]
    require_price(model)
    server.play(reporting(cost=True))
    assert (await ask(model)).cost is None
    server.play(reporting(cost=1, is_byok=True, cost_details={"upstream_inference_cost": 2}))
    assert (await ask(server.model(name="gpt-6-sol"))).cost == 3


@pytest.mark.parametrize(
    ("wire", "name", "written"), [("responses", "gpt-6-sol", 0), ("anthropic", "claude-opus-5", 8)]
)
async def test_the_list_price_comes_last(server, wire, name, written):
    usage = Usage(
        input_tokens=30, output_tokens=7, cache_read_tokens=12, cache_write_tokens=written
    )
    reply = await ask(model := server.model(wire, name))
    assert reply.cost == pytest.approx(float(calc_price(usage, name).total_price))
    assert reply.model is model


@pytest.mark.parametrize("size", [1000, 900_000])
def test_our_sum_is_the_librarys_for_every_model_of_the_main_vendors(size):
    used = Tokens(size, 500, cached=300, written=200, written_long=50, reasoning=100)
    usage = Usage(input_tokens=size, output_tokens=500, cache_read_tokens=300)
    usage += Usage(cache_write_tokens=200, cache_write_1h_tokens=50, output_reasoning_tokens=100)
    vendors = ("openai", "anthropic", "google", "mistral", "deepseek", "perplexity")
    models = [m for p in get_snapshot().providers if p.id in vendors for m in p.models]
    assert len(models) > 100
    for prices in (model.get_prices(datetime.now(UTC)) for model in models):
        theirs = float(prices.calc_price(usage)["total_price"])
        assert _at_list_price(vars(prices), used) == pytest.approx(theirs)


@pytest.mark.parametrize(
    ("name", "vendor", "url", "known"),
    [
        ("openai/gpt-oss-120b", "", "https://api.groq.com/openai/v1", True),
        ("gemini-3-flash-preview", "gemini", "http://gateway.test", True),
        ("gpt-6-sol", "", "https://gateway.test", True),
        ("anything", "openrouter", "https://openrouter.ai", True),
        ("gpt-oss-120b", "", "http://localhost:8000", False),
        ("gpt-6-sol", "ollama", "http://localhost:11434", False),
        ("my-deployment", "azure", "https://a.openai.azure.com", False),
    ],
)
def test_whose_price_is_known(name, vendor, url, known):
    assert Tariff(name, vendor, urlsplit(url), None).known is known


async def test_without_the_extra_a_cost_is_unknown(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices.data_snapshot", None)
    model = server.model(name="gpt-6-sol")
    assert (await ask(model)).cost is None
    with pytest.raises(UsageError, match=r"ringfence\[prices\]"):
        require_price(model)


def test_a_local_model_never_loads_the_list(server):
    code = (
        "import sys; from ringfence import Agent; from ringfence.models import OpenAIModel\n"
        f"Agent(model=OpenAIModel('m', base_url='{server.url}')).run_sync('Hi')\n"
        "assert 'genai_prices' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_server_that_never_counts_is_not_free(server):
    server.play(Raw(sse([chunk({"content": "x" * 40}, "stop"), "[DONE]"])))
    assert (await ask(server.model(price=DOLLAR))).cost == 5 + 2 * 10


async def test_a_cost_limit_needs_every_members_price_before_anything_is_sent(server):
    agent = Agent(model=FallbackModel(server.model(price=DOLLAR), FallbackModel(server.model())))
    with RequestContext(budget=Budget(max_cost=1)), pytest.raises(UsageError, match="not known"):
        await agent.run("Hi")
    with RequestContext(budget=Budget(max_cost=100)):
        assert (await Agent(model=Own()).run("Hi")).usage.cost == 11
    assert not server.requests


def test_an_estimate_is_the_dearest_members(server):
    request = ModelRequest(messages=(Message("user", "x" * 400),))
    cheap = server.model(price=Price(0, 0), settings=ModelSettings(max_tokens=6))
    assert estimate(cheap, request) == (110, 0)
    assert estimate(server.model(), request) == (1104, None)
    assert estimate(FallbackModel(cheap, server.model(), Own()), request) == (1104, 2104)


async def test_each_member_is_tried_through_the_callers_wrapper_and_charged(server):
    server.play(Raw(sse([chunk({"content": "Half"})])))
    first, last, tried = server.model(max_retries=0, price=DOLLAR), Own(), []
    model = FallbackModel(FallbackModel(first), last)

    async def attempt(member, request):
        tried.append(request.model)
        return await member.respond(request)

    reply = await ask_each(model, ModelRequest(messages=(Message("user", "Hi"),)), attempt)
    assert tuple(tried) == members(model) == (first, last)
    assert (reply.model, reply.input_tokens, reply.cost) == (last, 3 + 5, 11 + 7)
    assert (await ask_each(last, ModelRequest(), attempt)).cost == 11


async def test_a_refusal_is_final_only_if_every_member_refused(server):
    refusal, model = error(400, "content_filter"), server.model(max_retries=0)
    for first, code in ((error(503), "model_unavailable"), (refusal, "refused")):
        server.play(first, refusal)
        with pytest.raises(ModelError) as caught:
            await ask(FallbackModel(model, model))
        assert caught.value.code == code


@pytest.mark.parametrize("numbers", [(-1, 1), (1, None), (1, 1, float("nan")), ("2", 1)])
def test_a_bad_price_is_refused(numbers):
    with pytest.raises(UsageError, match="dollars"):
        Price(*numbers)


async def test_a_reply_copies_and_pickles_without_its_key(server):
    server.play(Turn("Hi", reasoning="Hm"))
    reply = await ask(model := server.model(price=DOLLAR))
    stored = pickle.dumps(reply)
    assert (pickle.loads(stored), pickle.loads(stored).cost) == (reply, 44)
    assert KEY.encode() not in stored
    assert copy.deepcopy(reply).model is copy.deepcopy(model) is copy.copy(model) is model
    assert copy.deepcopy(spare := FallbackModel(model)) is spare
    with pytest.raises(TypeError, match="Send its name"):
        pickle.dumps(model)
