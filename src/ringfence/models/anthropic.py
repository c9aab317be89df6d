"""Models on Anthropic's Messages API."""

from __future__ import annotations

from ringfence._messages import ModelSettings
from ringfence.models.client.admission import Limit
from ringfence.models.client.exchange import Post
from ringfence.models.client.transport import HttpModel
from ringfence.models.endpoint import locate
from ringfence.models.formats import messages
from ringfence.models.formats.messages_reply import MessagesReader
from ringfence.models.formats.turn import Turn
from ringfence.models.formats.wire import dump
from ringfence.models.tariff import Price


class AnthropicModel(HttpModel):
    """A model on Anthropic's Messages API, or on a server that speaks it.

    One instance serves any number of runs, threads and event loops. The tools, the instructions
    and the history are marked for the provider's prompt cache.

    Args:
        name: The model's name on its server.
        base_url: The address before `/v1/messages`. The default is `ANTHROPIC_BASE_URL`, or else
            Anthropic's own.
        api_key: The default is `ANTHROPIC_API_KEY`, but only for the default address.
        settings: How the model answers, where the agent does not say. `max_tokens` is 8,192 by
            default, on top of any thinking budget.
        max_retries: How many times a failure that may pass is tried again.
        connect_timeout: Seconds in which to connect.
        idle_timeout: Seconds for which the reply may make no progress.
        max_concurrency: The most requests under way at once, for each key.
        price: What it costs. The default is what the server reports, or else the list price.
        limit: A `RateLimit` that it shares with other workers.
    """

    provider = "anthropic"
    """The provider's name, as traces give it."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        settings: ModelSettings | None = None,
        max_retries: int = 3,
        connect_timeout: float = 10.0,
        idle_timeout: float = 600.0,
        max_concurrency: int | None = None,
        price: Price | None = None,
        limit: Limit | None = None,
    ) -> None:
        url, key = locate("ANTHROPIC", "https://api.anthropic.com", base_url, api_key)
        url = url._replace(path=url.path.removesuffix("/v1/messages").removesuffix("/v1"))
        # Not 2026-10-21, which refuses `temperature`. Other servers copy this version too.
        headers = {"anthropic-version": "2023-06-01"}
        if key:  # Anthropic's SDK has moved to the first, and older gateways know only the second.
            headers |= {"authorization": f"Bearer {key}", "x-api-key": key}
        timing = max_retries, connect_timeout, idle_timeout
        super().__init__(name, url, headers, settings, *timing, max_concurrency, price, limit)

    def _post(self, turn: Turn, headers: dict[str, str]) -> Post:
        body = messages.write(turn)
        thinking, betas = body.get("thinking"), headers.get("anthropic-beta", "")
        bound = isinstance(thinking, dict) and "block_binding" in thinking
        if bound and messages.BINDING_BETA not in betas:
            headers = headers | {"anthropic-beta": f"{betas},{messages.BINDING_BETA}".lstrip(",")}
        return Post(self._at("/v1/messages"), headers, dump(body), MessagesReader)
