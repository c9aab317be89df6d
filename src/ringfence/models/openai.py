"""Models on OpenAI's two APIs, and on the servers that copy them."""

from __future__ import annotations

from typing import Literal

from ringfence._messages import ModelSettings
from ringfence.errors import UsageError
from ringfence.models.client.admission import Limit
from ringfence.models.client.exchange import Post
from ringfence.models.client.transport import HttpModel
from ringfence.models.endpoint import locate
from ringfence.models.formats import chat, responses
from ringfence.models.formats.chat_reply import ChatReader
from ringfence.models.formats.families import gpt
from ringfence.models.formats.responses_reply import ResponsesReader
from ringfence.models.formats.turn import Turn
from ringfence.models.formats.wire import dump
from ringfence.models.tariff import Price


class OpenAIModel(HttpModel):
    """A model on OpenAI, llama.cpp, vLLM, OpenRouter or any server that speaks their APIs.

    One instance serves any number of runs, threads and event loops.

    Args:
        name: The model's name on its server.
        base_url: The address before `/chat/completions` or `/responses`. The default is
            `OPENAI_BASE_URL`, or else OpenAI's own.
        api_key: The default is `OPENAI_API_KEY`, but only for the default address.
        settings: How the model answers, where the agent does not say.
        recover_calls: Whether to run tool calls that the model wrote as text. It is never done
            on OpenAI's own servers.
        api: `auto` uses Chat Completions, and Responses for what only that can do.
        max_retries: How many times a failure that may pass is tried again.
        connect_timeout: Seconds in which to connect.
        idle_timeout: Seconds for which the reply may make no progress.
        max_concurrency: The most requests under way at once, for each key.
        price: What it costs. The default is what the server reports, or else the list price.
        limit: A `RateLimit` that it shares with other workers.
    """

    provider = "openai"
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
        recover_calls: bool = True,
        api: Literal["auto", "chat", "responses"] = "auto",
        max_concurrency: int | None = None,
        price: Price | None = None,
        limit: Limit | None = None,
    ) -> None:
        if api not in ("auto", "chat", "responses"):
            raise UsageError(f"api is {api!r:.40}. Use auto, chat or responses.")
        url, key = locate("OPENAI", "https://api.openai.com/v1", base_url, api_key)
        root = url.path.removesuffix("/chat/completions").removesuffix("/responses")
        url = url._replace(path=root)
        headers = {"authorization": f"Bearer {key}"} if key else {}
        timing = max_retries, connect_timeout, idle_timeout
        super().__init__(name, url, headers, settings, *timing, max_concurrency, price, limit)
        self._recover, self._api = recover_calls, api

    def _post(self, turn: Turn, headers: dict[str, str]) -> Post:
        if self._api == "responses" or (self._api == "auto" and _needs_responses(turn)):
            body = dump(responses.write(turn))
            return Post(self._at("/responses"), headers, body, ResponsesReader)
        return Post(self._at("/chat/completions"), headers, dump(chat.write(turn)), ChatReader)


def _needs_responses(turn: Turn) -> bool:
    # A gateway may serve any of these on Chat Completions, so there only a refusal counts.
    if "responses" in turn.quirks or not turn.on_openai:
        return "responses" in turn.quirks
    files = (file for message in turn.request.messages for file in message.files)
    if not all(f.media_type.startswith(("text/", "image/")) or chat.reads(turn, f) for f in files):
        return True
    family, tools = gpt(turn.model), bool(turn.request.tools)
    return family is not None and family.needs_responses(tools=tools, effort=chat.effort(turn))
