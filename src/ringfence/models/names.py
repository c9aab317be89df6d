"""Models from names such as `ollama:qwen3`."""

from __future__ import annotations

import os
import re
import threading
from typing import TYPE_CHECKING
from urllib.parse import SplitResult

from cachetools import LRUCache

from ringfence._messages import Model
from ringfence._runtime.forks import PerProcess
from ringfence.errors import UsageError
from ringfence.models.endpoint import locate

if TYPE_CHECKING:
    from ringfence.models.client.transport import HttpModel

MAX_MODELS = 64


def check_name(name: str) -> None:
    """Raise `UsageError` unless this is a known prefix and a model. It reads no variable."""
    pattern = r"(openai|anthropic|ollama|openrouter|gemini|azure|mistral):\S(.{0,254}\S)?"
    if not (isinstance(name, str) and re.fullmatch(pattern, name) and name.isprintable()):
        raise UsageError(
            f"{name!r:.80} is not a model name. Start it with openai:, anthropic:, ollama: or "
            "openrouter:, as in 'ollama:qwen3', or with gemini:, azure: or mistral:. For another "
            "server, use OpenAIModel(base_url=)."
        )


class ModelNames:
    """Keeps the models that were asked for by name, so that their connections are reused."""

    __slots__ = ("_lock", "_models")

    def __init__(self) -> None:
        self._lock = PerProcess(threading.Lock)
        # An evicted model's connections close when its last run lets go of it.
        self._models: LRUCache[str, HttpModel] = LRUCache(MAX_MODELS)

    def get(self, name: str) -> Model:
        """The model of this name. The environment is read when the name is first asked for."""
        with self._lock.get():
            if name not in self._models:
                self._models[name] = _build(name)
            return self._models[name]

    async def aclose(self) -> None:
        """Close every model's connections."""
        with self._lock.get():
            models = tuple(self._models.values())
        for model in models:
            await model.aclose()


def _build(name: str) -> HttpModel:
    from ringfence.models.anthropic import AnthropicModel
    from ringfence.models.ollama import OllamaModel
    from ringfence.models.openai import OpenAIModel

    check_name(name)
    provider, _, name = name.partition(":")
    if provider == "anthropic":
        return AnthropicModel(name)
    if provider == "openai":
        return OpenAIModel(name)
    if provider == "ollama":
        return OllamaModel(name)
    url, key = _endpoint(provider)
    model = OpenAIModel(name, base_url=url.geturl(), api_key=key)
    model.provider = provider
    model._set_vendor(provider)
    if provider == "azure":  # Its gateways know only this header.
        model._headers["api-key"] = key
    return model


def _endpoint(provider: str) -> tuple[SplitResult, str]:
    variable = os.environ.get
    if provider == "openrouter":
        return locate("OPENROUTER", "https://openrouter.ai/api/v1", None, None)
    if provider == "mistral":
        url, key = locate("MISTRAL", "https://api.mistral.ai", None, None)
        return url._replace(path=url.path or "/v1"), key
    if provider == "gemini":
        usual = variable("GEMINI_BASE_URL") or variable("GOOGLE_GEMINI_BASE_URL", "")
        given = variable("GEMINI_API_KEY") or variable("GOOGLE_API_KEY")
        url, key = locate("GEMINI", "https://generativelanguage.googleapis.com", None, given, usual)
        return url._replace(path=url.path or "/v1beta/openai"), key
    if not ((usual := variable("AZURE_OPENAI_ENDPOINT", "")) and variable("AZURE_OPENAI_API_KEY")):
        raise UsageError("Azure needs a key. Set AZURE_OPENAI_API_KEY and AZURE_OPENAI_ENDPOINT.")
    url, key = locate("AZURE_OPENAI", "", None, None, usual)
    # The portal also shows addresses of one deployment and version, which this API has neither of.
    root = re.sub(r"/openai(/.*)?$|/v1$", "", url.path)
    return url._replace(path=f"{root}/openai/v1", query=""), key
