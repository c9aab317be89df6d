import os

import pytest

from ringfence.models import failures
from tests.models.server import FakeServer, Turn


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    prefixes = ("OPENAI_", "ANTHROPIC_", "OLLAMA_", "OPENROUTER_", "SSL_CERT_")
    prefixes += ("GEMINI_", "GOOGLE_", "AZURE_", "MISTRAL_")
    for name in list(os.environ):
        if name.startswith(prefixes) or name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)
    monkeypatch.setattr(failures, "FIRST_WAIT", 0.001)


@pytest.fixture
def server():
    with FakeServer(Turn("Hello")) as running:
        yield running


@pytest.fixture(params=["openai", "anthropic"])
def wire(request):
    return request.param


@pytest.fixture(params=["openai", "responses", "anthropic", "ollama"])
def any_wire(request):
    return request.param
