"""The Chat Completions format: writing a request."""

from __future__ import annotations

from typing import Any

from ringfence._messages import Message, ModelRequest, ModelSettings, ToolCall, ToolSpec
from ringfence.models.endpoint import locate
from ringfence.models.openai_reply import ChatReader
from ringfence.models.transport import HttpModel
from ringfence.models.wire import arguments, assemble, cached, dump, own, schema, token


class OpenAIModel(HttpModel):
    """A model on OpenAI, Ollama, llama.cpp, vLLM, OpenRouter or any Chat Completions server.

    One instance serves any number of runs, threads and event loops.

    Args:
        name: The model's name on its server.
        base_url: The address before `/chat/completions`. The default is `OPENAI_BASE_URL`, or
            else OpenAI's own.
        api_key: The default is `OPENAI_API_KEY`, but only for the default address.
        settings: How the model answers, where the agent does not say.
        max_retries: How many times a failure that may pass is tried again.
        connect_timeout: Seconds in which to connect.
        idle_timeout: Seconds for which the server may send nothing.
        recover_calls: Whether to run tool calls that the model wrote as text. It is never done
            on OpenAI's own servers.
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
    ) -> None:
        url, key = locate("OPENAI", "https://api.openai.com/v1", base_url, api_key)
        url = url._replace(path=url.path.removesuffix("/chat/completions") + "/chat/completions")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        super().__init__(name, url, headers, settings, max_retries, connect_timeout, idle_timeout)
        self._vendor = f".{url.hostname}".endswith((".api.openai.com", ".openai.azure.com"))
        self._recover = recover_calls and not self._vendor

    def _reader(self, request: ModelRequest, settings: ModelSettings) -> ChatReader:
        recover = self._recover and settings.tool_choice != "none"
        return ChatReader(self._key, request.tools if recover else ())

    def _body(self, request: ModelRequest, settings: ModelSettings) -> bytes:
        tools = request.tools
        choice: Any = settings.tool_choice
        if choice == "none" and not self._vendor:  # Ollama ignores it.
            tools, choice = (), None
        elif choice not in (None, "auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        fields = {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": settings.temperature,
            # OpenAI's reasoning models refuse the old name, and Ollama ignores the new one.
            "max_completion_tokens" if self._vendor else "max_tokens": settings.max_tokens,
            "tool_choice": choice,
        }
        return assemble(
            fields,
            settings.extra_body or {},
            messages=self._messages(request),
            tools=[cached(tool, "openai", _tool) for tool in tools],
        )

    def _messages(self, request: ModelRequest) -> list[bytes]:
        key, encode = self._key, self._message
        messages, said = [], b""
        if request.instructions:
            messages.append(dump({"role": "system", "content": request.instructions}))
        for message in request.messages:
            wire = cached(message, key, encode)
            if message.role == "user":
                # Some chat templates refuse two user messages in a row.
                if said:
                    messages.pop()
                said = _merged(said, wire) if said else wire
                messages.append(b'{"role":"user","content":%b}' % said)
            elif wire:
                messages.append(wire)
                said = b""
        return messages

    def _message(self, message: Message) -> bytes:
        """A whole message; for a user only the content, and for an empty reply nothing."""
        text = message.content
        if message.role == "user":
            images = [{"type": "image_url", "image_url": {"url": i.url}} for i in message.images]
            words = [{"type": "text", "text": text}] if text else []
            return dump([*words, *images] if images else text)
        if message.role == "tool":
            return dump(
                {"role": "tool", "tool_call_id": _id(message.tool_call_id), "content": text}
            )
        fields = {**own(message, self._key), "role": "assistant", "content": text or None}
        if message.tool_calls:
            fields["tool_calls"] = [self._call(call) for call in message.tool_calls]
        return dump(fields) if text or message.tool_calls else b""

    def _call(self, call: ToolCall) -> dict[str, Any]:
        extra = own(call, self._key)
        function = {"name": token(call.name, 64), "arguments": dump(arguments(call)).decode()}
        function = {**extra.get("function", {}), **function}
        return {**extra, "id": _id(call.id), "type": "function", "function": function}


def _id(text: str | None) -> str:
    # Only the length is limited, and some models read their own punctuation in an id.
    return text if text and len(text) <= 40 else token(text, 40)


def _tool(tool: ToolSpec) -> bytes:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": schema(tool.parameters),
    }
    return dump({"type": "function", "function": function})


def _merged(first: bytes, second: bytes) -> bytes:
    """Join two encoded contents, each a string or a list of parts."""
    if first.startswith(b'"') and second.startswith(b'"'):
        return b"%b\\n\\n%b" % (first[:-1], second[1:])
    return b"[%b]" % b",".join(
        content[1:-1] if content.startswith(b"[") else b'{"type":"text","text":%b}' % content
        for content in (first, second)
        if content != b'""'
    )
