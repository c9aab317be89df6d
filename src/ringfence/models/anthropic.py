"""Anthropic's Messages format: writing a request."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from ringfence._messages import Image, Message, ModelRequest, ModelSettings, ToolSpec
from ringfence.models.anthropic_reply import MessagesReader
from ringfence.models.endpoint import locate
from ringfence.models.transport import HttpModel
from ringfence.models.wire import arguments, assemble, cached, count, dump, own, schema, token

_MAX_TOKENS = 8192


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
        idle_timeout: Seconds for which the server may send nothing.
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
    ) -> None:
        url, key = locate("ANTHROPIC", "https://api.anthropic.com", base_url, api_key)
        root = url.path.removesuffix("/v1/messages").removesuffix("/v1")
        url = url._replace(path=f"{root}/v1/messages")
        # Not 2026-10-21, which refuses `temperature`. Other servers copy this version too.
        headers = {"anthropic-version": "2023-06-01"}
        if key:  # Anthropic's SDK has moved to the first, and older gateways know only the second.
            headers |= {"authorization": f"Bearer {key}", "x-api-key": key}
        super().__init__(name, url, headers, settings, max_retries, connect_timeout, idle_timeout)

    def _reader(self, request: ModelRequest, settings: ModelSettings) -> MessagesReader:
        return MessagesReader(self._key)

    def _body(self, request: ModelRequest, settings: ModelSettings) -> bytes:
        extra = settings.extra_body or {}
        key, encode = self._key, self._blocks
        tools = [cached(tool, "anthropic", _tool) for tool in request.tools]
        system = [dump(block) for block in _text(request.instructions)]
        spoken = [
            (b"assistant" if message.role == "assistant" else b"user", wire)
            for message in request.messages
            if (wire := cached(message, key, encode))
        ]
        turns = [(role, [wire for _, wire in run]) for role, run in groupby(spoken, itemgetter(0))]
        if "cache_control" not in extra:
            # The end of the last turn too: it is where the next turn's prefix ends.
            for blocks in (tools, system, *(said for role, said in turns[-1:] if role == b"user")):
                if blocks:
                    blocks[-1] = blocks[-1][:-1] + b',"cache_control":{"type":"ephemeral"}}'
        thinking = extra.get("thinking")
        budget = count(thinking.get("budget_tokens")) if isinstance(thinking, Mapping) else 0
        fields = {
            "model": self.name,
            "stream": True,
            "max_tokens": settings.max_tokens or _MAX_TOKENS + budget,
            "temperature": settings.temperature,
            "tool_choice": _choice(settings.tool_choice),
        }
        messages = [b'{"role":"%b","content":[%b]}' % (r, b",".join(said)) for r, said in turns]
        return assemble(fields, extra, tools=tools, system=system, messages=messages)

    def _blocks(self, message: Message) -> bytes:
        """A message's content blocks without the brackets, so that neighbours can be joined."""
        if message.role == "assistant":
            blocks = self._reply(message)
        elif message.role == "user":
            blocks = [*map(_image, message.images), *_text(message.content)] or _text("(empty)")
        else:
            result = {
                "type": "tool_result",
                "tool_use_id": token(message.tool_call_id, 64),
                "content": message.content if message.content.strip() else "(empty)",
                "is_error": message.is_error,
            }
            blocks = [result]
        return dump(blocks)[1:-1]

    def _reply(self, message: Message) -> list[dict[str, Any]]:
        text = message.content
        calls = [
            {
                **own(call, self._key),
                "type": "tool_use",
                "id": token(call.id, 64),
                "name": token(call.name, 64),
                "input": arguments(call),
            }
            for call in message.tool_calls
        ]
        if not (calls or text.strip()):
            return []
        # Thinking must go back unchanged, and in its place among the text and the calls.
        blocks = []
        for slot in own(message, self._key).get("layout", ()):
            if isinstance(slot, int):
                blocks += _text(text[:slot])
                text = text[slot:]
            elif slot == "call":
                blocks += calls[:1]
                del calls[:1]
            else:
                blocks.append(slot)
        return [*blocks, *_text(text), *calls]


def _text(text: str) -> list[dict[str, Any]]:
    # The API refuses a text block that is blank.
    return [{"type": "text", "text": text}] if text.strip() else []


def _image(image: Image) -> dict[str, Any]:
    source = {"type": "url", "url": image.url}
    if image.url.startswith("data:"):
        head, _, data = image.url.partition(",")
        source = {"type": "base64", "media_type": head[5:].partition(";")[0], "data": data}
    return {"type": "image", "source": source}


def _tool(tool: ToolSpec) -> bytes:
    parameters = schema(tool.parameters)
    # The API refuses these at the top of a schema. The tool still checks its arguments.
    for keyword in ("oneOf", "anyOf", "allOf"):
        for branch in parameters.pop(keyword, ()):
            parameters["properties"] = {**branch.get("properties", {}), **parameters["properties"]}
    return dump({"name": tool.name, "description": tool.description, "input_schema": parameters})


def _choice(choice: str | None) -> dict[str, str] | None:
    if choice in ("auto", "none", "required"):
        return {"type": "any" if choice == "required" else choice}
    return {"type": "tool", "name": choice} if choice else None
