"""These tests take minutes of CPU, so they run only when asked for with `-m real_model`."""

import os

import pytest

from tests.real_model import local


@pytest.fixture(scope="session")
def real_model(request):
    """A model's name, and the OLLAMA_HOST that serves it."""
    asked = request.config.option.markexpr
    if "real_model" not in asked:
        pytest.skip("It needs a real model. Run: nox -s real_model")
    if name := os.environ.get("RINGFENCE_REAL_MODEL"):
        yield name.removeprefix("ollama:"), os.environ.get("OLLAMA_HOST") or "127.0.0.1:11434"
    else:
        with local.serving() as host:
            yield local.NAME, host
