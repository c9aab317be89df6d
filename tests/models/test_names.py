import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ringfence.errors import UsageError
from ringfence.models import AnthropicModel, OpenAIModel, names
from ringfence.models.endpoint import overlaid
from ringfence.models.names import ModelNames, check_name
from tests.models.asking import ask, written
from tests.models.server import FakeServer, Turn

PROVIDERS = ("openai", "anthropic", "ollama", "openrouter")


def key_of(request):
    return request.headers.get("x-api-key") or request.headers.get("authorization", "")[7:]


@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_name_gets_its_own_providers_address_and_key(server, monkeypatch, provider):
    for each in PROVIDERS:
        monkeypatch.setenv(f"{each.upper()}_API_KEY", f"key-of-{each}\n")
    variable = "OLLAMA_HOST" if provider == "ollama" else f"{provider.upper()}_BASE_URL"
    monkeypatch.setenv(variable, f"{server.url}/v1/")
    models = ModelNames()
    model = models.get(f"{provider}:team/model:7b")
    assert model is models.get(f"{provider}:team/model:7b")
    assert (model.provider, model.name) == (provider, "team/model:7b")
    assert repr(model).endswith(f"at {server.url})")
    await ask(model)
    [request] = server.requests
    assert request.path == ("/v1/messages" if provider == "anthropic" else "/v1/chat/completions")
    assert (key_of(request), request.json["model"]) == (f"key-of-{provider}", "team/model:7b")
    await models.aclose()
    assert server.all_closed()


async def test_an_environment_key_goes_only_to_the_environments_endpoint(server, wire, monkeypatch):
    kind = OpenAIModel if wire == "openai" else AnthropicModel
    monkeypatch.setenv(f"{wire.upper()}_API_KEY", "operator")
    with FakeServer(Turn("ok")) as tenant:
        await ask(kind("m", base_url=tenant.url))
        monkeypatch.setenv(f"{wire.upper()}_BASE_URL", server.url)
        monkeypatch.setenv("OLLAMA_HOST", tenant.url)
        await ask(kind("m", base_url=tenant.url))
        await ask(ModelNames().get("ollama:m"))
        assert list(map(key_of, tenant.requests)) == ["", "", ""]
    for options in ({}, {"base_url": f"{server.url}/"}, {"api_key": "ada"}, {"api_key": ""}):
        await ask(kind("m", **options))
    assert list(map(key_of, server.requests)) == ["operator", "operator", "ada", ""]


@pytest.mark.parametrize(
    "provider", ["openai", "anthropic", "openrouter", "gemini", "mistral", "azure"]
)
def test_a_missing_key_names_its_variable(provider):
    check_name(f"{provider}:m")
    with pytest.raises(UsageError, match=f"Set {provider.upper()}_(OPENAI_)?API_KEY"):
        ModelNames().get(f"{provider}:m")


@pytest.mark.parametrize(
    "name", ["", "gpt-5", "qwen3:8b", "ollama:", "ollama: m", "ollama:m\n", "ollama:\x1bm", None]
)
def test_a_bad_name_lists_the_prefixes(name):
    for use in (check_name, ModelNames().get):
        with pytest.raises(UsageError, match="openai:, anthropic:, ollama: or openrouter:"):
            use(name)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("", "http://127.0.0.1:11434"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":8000", "http://127.0.0.1:8000"),
        ("::", "http://[::1]:11434"),
        ("[::1]:8000", "http://[::1]:8000"),
        ("box.test", "http://box.test:11434"),
        ("https://box.test/ollama/", "https://box.test/ollama"),
    ],
)
def test_ollama_host_in_its_usual_forms(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert ModelNames().get("ollama:m")._url.geturl() == url


async def test_the_least_used_model_is_dropped_and_hangs_up(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", server.url)
    models = ModelNames()
    busy = models.get("ollama:busy")
    await ask(models.get("ollama:once"))
    for number in range(names.MAX_MODELS):
        models.get(f"ollama:{number}")
        assert models.get("ollama:busy") is busy
    assert await asyncio.to_thread(server.all_closed)


def test_racing_threads_get_one_model(monkeypatch):
    barrier = threading.Barrier(2)

    def build(name):
        with suppress(threading.BrokenBarrierError):
            barrier.wait(0.2)
        return object()

    monkeypatch.setattr(names, "_build", build)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(ModelNames().get, ["ollama:m"] * 2)
    assert first is second


@pytest.mark.parametrize(
    ("name", "variables", "url"),
    [
        ("gemini", {"GOOGLE_API_KEY": "k"}, "generativelanguage.googleapis.com/v1beta/openai"),
        ("mistral", {"MISTRAL_API_KEY": "k"}, "api.mistral.ai/v1"),
        ("azure", {"AZURE_OPENAI_ENDPOINT": "https://a.test/"}, "a.test/openai/v1"),
        (
            "azure",
            {"AZURE_OPENAI_ENDPOINT": "https://a.test/openai/deployments/m?api-version=1"},
            "a.test/openai/v1",
        ),
    ],
)
def test_the_other_vendors_usual_variables(monkeypatch, name, variables, url):
    for variable, value in (variables | {"AZURE_OPENAI_API_KEY": "k"}).items():
        monkeypatch.setenv(variable, value)
    post = written(model := ModelNames().get(f"{name}:m"))
    assert (post.url, model.provider) == (f"https://{url}/chat/completions", name)
    assert post.headers["authorization"] == "Bearer k"
    assert "k" not in overlaid(post.headers, {"Authorization": "ada"}).values()
