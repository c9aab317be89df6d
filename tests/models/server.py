"""A model server on loopback that speaks every wire format and plays any fault.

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

from ringfence.models import AnthropicModel, OllamaModel, OpenAIModel

KEY = "sk-test-0123456789/abcdef"


@dataclass
class Request:
    path: str
    headers: dict
    body: bytes
    connection: int

    @property
    def wire(self):
        ends = {"/messages": "anthropic", "/responses": "responses", "/api/chat": "ollama"}
        return next((wire for end, wire in ends.items() if end in self.path), "openai")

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
        return list(getattr(self, f"_{wire}")())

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

    def _responses(self):
        items = []
        if self.reasoning:
            summary = [{"type": "summary_text", "text": self.reasoning}]
            sealed = {"summary": summary, "encrypted_content": "c2lnbmVk"}
            items.append({"type": "reasoning", "id": "rs_1", **sealed})
        if self.text:
            items.append(said(self.text))
        for index, (name, arguments) in enumerate(self.calls):
            call = {"id": f"fc_{index}", "call_id": f"call_{index}", "name": name}
            items.append({"type": "function_call", **call, "arguments": as_text(arguments)})
        return response(*items, incomplete="max_output_tokens" if self.cut else None)

    def _ollama(self):
        def line(done=False, **fields):
            said = {"role": "assistant", "content": "", **fields}
            return {"model": "m", "message": said, "done": done}

        yield from (line(thinking=piece) for piece in pieces(self.reasoning))
        yield from (line(content=piece) for piece in pieces(self.text))
        for index, (name, arguments) in enumerate(self.calls):
            with suppress(ValueError):  # It drops a call that it cannot parse.
                function = {"name": name, "arguments": json.loads(as_text(arguments) or "{}")}
                yield line(tool_calls=[{"id": f"call_{index}", "function": function}])
        counts = {"prompt_eval_count": 30, "eval_count": 7}
        yield {**line(True), "done_reason": "length" if self.cut else "stop", **counts}


def said(text, id="msg_1", **more):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": id, "role": "assistant", "status": "completed"}
    return {**item, "content": content, **more}


def response(*items, incomplete=None):
    """The events of the Responses API for these finished items."""
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "tools": []}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto"}
    events = [{"type": "created", "response": {**head, "output": [], "status": "in_progress"}}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"]}
        start, kind, text, opening = item, "", "", []
        if item["type"] == "message":
            at |= {"content_index": 0, "logprobs": []}
            start, kind = {**item, "content": []}, "output_text"
            text = item["content"][0].get("text")
            part = {"type": "output_text", "text": "", "annotations": []}
            opening = [{"type": "content_part.added", **at, "part": part}]
        elif item["type"] == "function_call":
            start, kind = {**item, "arguments": ""}, "function_call_arguments"
            text = item["arguments"]
        elif item["type"] == "reasoning":
            at |= {"summary_index": 0}
            start, kind = {**item, "summary": []}, "reasoning_summary_text"
            text = "".join(part["text"] for part in item["summary"])
        events += [{"type": "output_item.added", "output_index": index, "item": start}, *opening]
        events += [{"type": f"{kind}.delta", **at, "delta": p} for p in pieces(text or "")]
        events.append({"type": "output_item.done", "output_index": index, "item": item})
    usage = {"input_tokens": 30, "output_tokens": 7, "total_tokens": 37}
    usage["input_tokens_details"] = {"cached_tokens": 12, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    status = "incomplete" if incomplete else "completed"
    end = {"status": status, "incomplete_details": incomplete and {"reason": incomplete}}
    events.append({"type": status, "response": {**head, "output": items, "usage": usage, **end}})
    return [
        {**event, "type": f"response.{event['type']}", "sequence_number": number}
        for number, event in enumerate(events)
    ]


def framed(wire, events):
    if wire != "ollama":
        return sse(events)
    return "".join(f"{as_text(event)}\n" for event in events).encode(errors="backslashreplace")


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

    def model(self, wire="openai", name="m", **options):
        kind = {"anthropic": AnthropicModel, "ollama": OllamaModel}.get(wire, OpenAIModel)
        given = {"base_url": self.url if wire == "ollama" else f"{self.url}/v1", "api_key": KEY}
        return kind(name, **given | ({"api": wire} if wire == "responses" else {}) | options)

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
            step = Raw(framed(request.wire, step.events(request.wire)))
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
