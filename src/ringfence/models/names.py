"""Models from names such as `ollama:qwen3`."""

from __future__ import annotations

import os
import re
import threading

from cachetools import LRUCache

from ringfence._messages import Model
from ringfence.errors import UsageError
from ringfence.models.anthropic import AnthropicModel
from ringfence.models.endpoint import locate
from ringfence.models.openai import OpenAIModel
from ringfence.models.transport import HttpModel

MAX_MODELS = 64


def check_name(name: str) -> None:
    """Raise `UsageError` unless this is a known prefix and a model. It reads no variable."""
    pattern = r"(openai|anthropic|ollama|openrouter):\S(.{0,254}\S)?"
    if not (isinstance(name, str) and re.fullmatch(pattern, name) and name.isprintable()):
        raise UsageError(
            f"{name!r:.80} is not a model name. Start it with openai:, anthropic:, ollama: or "
            "openrouter:, as in 'ollama:qwen3'. For another server, use OpenAIModel(base_url=)."
        )


class ModelNames:
    """Keeps the models that were asked for by name, so that their connections are reused."""

    __slots__ = ("_lock", "_models")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # An evicted model's connections close when its last run lets go of it.
        self._models = LRUCache[str, HttpModel](MAX_MODELS)

    def get(self, name: str) -> Model:
        """The model of this name. The environment is read when the name is first asked for."""
        with self._lock:
            if name not in self._models:
                self._models[name] = _build(name)
            return self._models[name]

    async def aclose(self) -> None:
        """Close every model's connections."""
        with self._lock:
            models = tuple(self._models.values())
        for model in models:
            await model.aclose()


def _build(name: str) -> HttpModel:
    check_name(name)
    provider, _, name = name.partition(":")
    if provider == "anthropic":
        return AnthropicModel(name)
    if provider == "openai":
        return OpenAIModel(name)
    if provider == "ollama":
        base_url, key = _ollama_url(), os.environ.get("OLLAMA_API_KEY", "")
    else:
        url, key = locate("OPENROUTER", "https://openrouter.ai/api/v1", None, None)
        base_url = url.geturl()
    model = OpenAIModel(name, base_url=base_url, api_key=key)
    model.provider = provider
    return model


def _ollama_url() -> str:
    """`OLLAMA_HOST` also tells the server where to listen, so any part of it may be missing."""
    scheme, _, rest = os.environ.get("OLLAMA_HOST", "").strip().rpartition("://")
    address, slash, path = rest.partition("/")
    if address.count(":") > 1 and "[" not in address:
        address = f"[{address}]"
    host, port = re.split(r"(?=:\d+$)|$", address, maxsplit=1)
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)  # noqa: S104
    port = port or ("" if scheme else ":11434")
    path = (slash + path).rstrip("/").removesuffix("/v1")
    return f"{scheme or 'http'}://{host}{port}{path}/v1"
