"""Models on Ollama's own API."""

from __future__ import annotations

from ringfence._messages import ModelSettings
from ringfence._runtime.checks import check_limit
from ringfence.errors import UsageError
from ringfence.models.client.admission import Limit
from ringfence.models.client.exchange import Post
from ringfence.models.client.transport import HttpModel
from ringfence.models.endpoint import locate, ollama_host
from ringfence.models.formats import chat, ollama
from ringfence.models.formats.chat_reply import ChatReader
from ringfence.models.formats.turn import Turn, prompt_tokens
from ringfence.models.formats.wire import dump
from ringfence.models.tariff import Price

_DEFAULT_CONTEXT = 4096  # The least that a server gives unasked.


class OllamaModel(HttpModel):
    """A model on Ollama. A prompt fits its context or is refused, and is never cut.

    One instance serves any number of runs, threads and event loops.

    Args:
        name: The model's name on its server.
        context: The size of its context, in tokens. By default it grows to fit the prompts.
        base_url: The server's address. The default is `OLLAMA_HOST`, or else this machine. One
            that ends in `/v1` is spoken to in Chat Completions.
        api_key: The default is `OLLAMA_API_KEY`, but only for the default address.
        settings: How the model answers, where the agent does not say.
        recover_calls: Whether to run tool calls that the model wrote as text.
        max_retries: How many times a failure that may pass is tried again.
        connect_timeout: Seconds in which to connect.
        idle_timeout: Seconds for which the reply may make no progress.
        max_concurrency: The most requests under way at once, for each key.
        price: What it costs. The default is what the server reports, or else the list price.
        limit: A `RateLimit` that it shares with other workers.
    """

    provider = "ollama"
    """The provider's name, as traces give it."""

    def __init__(
        self,
        name: str,
        context: int | None = None,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        settings: ModelSettings | None = None,
        max_retries: int = 3,
        connect_timeout: float = 10.0,
        idle_timeout: float = 600.0,
        recover_calls: bool = True,
        max_concurrency: int | None = None,
        price: Price | None = None,
        limit: Limit | None = None,
    ) -> None:
        check_limit("context", context, least=1)
        url, key = locate("OLLAMA", "", base_url, api_key, ollama_host())
        url = url._replace(path=url.path.removesuffix("/api/chat"))
        self._compatible = url.path.endswith("/v1")
        if self._compatible and context:
            raise UsageError("Ollama takes no context at /v1. Take /v1 off the address.")
        url = url._replace(path=url.path.removesuffix("/v1"))
        headers = {"authorization": f"Bearer {key}"} if key else {}
        timing = max_retries, connect_timeout, idle_timeout
        super().__init__(name, url, headers, settings, *timing, max_concurrency, price, limit)
        self._set_vendor("ollama")
        self._recover, self._context = recover_calls, context
        self._grown = 0

    def _post(self, turn: Turn, headers: dict[str, str]) -> Post:
        if self._compatible or "chat" in turn.quirks:
            url = self._at("/v1/chat/completions")
            return Post(url, headers, dump(chat.write(turn)), ChatReader)
        body = dump(ollama.write(turn, self._context or self._fitting(turn)))
        return Post(self._at("/api/chat"), headers, body, ollama.OllamaReader)

    def _fitting(self, turn: Turn) -> int | None:
        """A context with room for the prompt, and for a reply that rewrites it."""
        prompt = prompt_tokens(turn.request)
        need = prompt * 5 // 4 + (turn.settings.max_tokens or min(max(prompt, 1024), 16384))
        # Each new size reloads the model, so sizes are few, and never go back down.
        size = max(1 << (need - 1).bit_length(), _DEFAULT_CONTEXT)
        size <<= 2 if "most_context" in turn.quirks else "more_context" in turn.quirks
        size = max(size, self._grown)
        return size if size > _DEFAULT_CONTEXT else None

    def _answered(self, turn: Turn) -> None:
        if not (self._context or self._compatible):
            self._grown = self._fitting(turn) or 0
