"""A model server on loopback that speaks both wire formats and plays any fault.

    with FakeServer(Turn(calls=[("add", {"a": 1})]), Turn("done")) as server:
        model = server.model("openai")
        ...
        server.requests[0].json

Each request gets the next step, and the last step repeats. A step is a `Turn`, a `Raw`, or a
function (sync or async) from the `Request` to one of these. The server has its own thread and loop.
"""

import asyncio
import inspect
import json
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from ringfence.models import AnthropicModel, OpenAIModel

KEY = "sk-test-0123456789/abcdef"


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    connection: int

    @property
    def json(self):
        return json.loads(self.body.decode())


@dataclass
class Raw:
    """Exact bytes. A part may also be an async function, which is awaited at that point."""

    parts: object = b""
    status: int | None = 200  # None sends no response at all.
    headers: dict = field(default_factory=dict)
    end: str = "whole"  # Or "close", "reset" or "hang", before the body is complete.


@dataclass
class Turn:
    """A well-formed reply, in the format that the request's path asks for."""

    text: str = ""
    calls: tuple = ()  # Pairs of a name and its arguments.
    reasoning: str = ""
    cut: bool = False

    def events(self, wire):
        return list(self._openai() if wire == "openai" else self._anthropic())

    def _openai(self):
        yield chunk({"role": "assistant", "content": ""})
        yield from (chunk({"reasoning_content": piece}) for piece in pieces(self.reasoning))
        yield from (chunk({"content": piece}) for piece in pieces(self.text))
        for index, (name, arguments) in enumerate(self.calls):
            head = {"id": f"call_{index}", "type": "function", "index": index}
            yield chunk({"tool_calls": [{**head, "function": {"name": name, "arguments": ""}}]})
            for piece in pieces(as_text(arguments)):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, "length" if self.cut else "tool_calls" if self.calls else "stop")
        usage = {"prompt_tokens": 30, "completion_tokens": 7, "total_tokens": 37}
        usage["prompt_tokens_details"] = {"cached_tokens": 12}
        yield {**chunk({}), "choices": [], "usage": usage}
        yield "[DONE]"

    def _anthropic(self):
        blocks = []
        if self.reasoning:
            deltas = [{"type": "thinking_delta", "thinking": p} for p in pieces(self.reasoning)]
            deltas.append({"type": "signature_delta", "signature": "c2lnbmVk"})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if self.text:
            blocks.append(text_block(self.text))
        for index, (name, arguments) in enumerate(self.calls):
            blocks.append(call_block(f"call_{index}", name, arguments))
        stop = "max_tokens" if self.cut else "tool_use" if self.calls else "end_turn"
        return message(*blocks, stop=stop)


def pieces(text):
    return [text[start : start + 4] for start in range(0, len(text), 4)]


def as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def chunk(delta, stop=None):
    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": stop}]}


def text_block(text):
    return {"type": "text", "text": ""}, [{"type": "text_delta", "text": p} for p in pieces(text)]


def call_block(id, name, arguments, **more):
    deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces(as_text(arguments))]
    return {"type": "tool_use", "id": id, "name": name, "input": {}, **more}, deltas


def message(*blocks, stop="end_turn", **details):
    """Anthropic's events for these pairs of a block's start and its deltas."""
    usage = {"input_tokens": 10, "output_tokens": 1}
    usage |= {"cache_read_input_tokens": 12, "cache_creation_input_tokens": 8}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    events = [{"type": "message_start", "message": {**head, "usage": usage}}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    delta = {"stop_reason": stop, "stop_sequence": None, **details}
    events.append({"type": "message_delta", "delta": delta, "usage": {"output_tokens": 7}})
    return [*events, {"type": "message_stop"}]


def sse(events):
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {as_text(event)}\n\n")
    return "".join(lines).encode(errors="backslashreplace")


def error(status, text="It went wrong", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    body = json.dumps({"error": {"message": text}}).encode()
    return Raw(body, status, {"content-type": "application/json", **headers})


class FakeServer:
    def __init__(self, *steps, tls=None):
        self.play(*steps)
        self.connections = 0
        self._tls = tls
        self._open = set()

    def play(self, *steps):
        """Start a new script, and forget the requests so far."""
        self._steps, self.requests = steps, []

    def model(self, wire="openai", **options):
        kind = OpenAIModel if wire == "openai" else AnthropicModel
        return kind("m", **{"base_url": f"{self.url}/v1", "api_key": KEY, **options})

    def all_closed(self):
        """Whether every client has hung up, or does so soon."""
        give_up = time.monotonic() + 5
        while self._open and time.monotonic() < give_up:
            time.sleep(0.002)
        return not self._open

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
        self.port = listener.getsockname()[1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener, ready)])
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *exc):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, listener, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._talk, sock=listener, ssl=self._tls, backlog=2048)
        ready.set()
        await self._stop.wait()
        server.close()

    async def _talk(self, reader, writer):
        self.connections += 1
        number = self.connections
        self._open.add(number)
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                while await self._answer(reader, writer, number):
                    pass
        finally:
            writer.transport.abort()
            self._open.discard(number)

    async def _answer(self, reader, writer, number):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {k.lower(): v.strip() for k, _, v in (line.partition(":") for line in lines)}
        body = await reader.readexactly(int(headers.get("content-length", 0)))
        request = Request(first.split()[1], headers, body, number)
        step = self._steps[min(len(self.requests), len(self._steps) - 1)]
        self.requests.append(request)
        step = step(request) if callable(step) else step
        step = await step if inspect.isawaitable(step) else step
        if isinstance(step, Turn):
            step = Raw(sse(step.events("anthropic" if "/messages" in request.path else "openai")))
        if step.status:
            sent = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
            head = "".join(f"{k}: {v}\r\n" for k, v in (sent | step.headers).items())
            writer.write(f"HTTP/1.1 {step.status} Status\r\n{head}\r\n".encode())
        for part in [step.parts] if isinstance(step.parts, bytes) else step.parts:
            if callable(part):
                await part()
            elif part:
                writer.write(b"%x\r\n%b\r\n" % (len(part), part))
                await writer.drain()
        if step.end == "whole":
            writer.write(b"0\r\n\r\n")
        elif step.end == "hang":
            await reader.read()
        elif step.end == "reset":
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        return step.end == "whole"
