"""Standard input and output, with calls taken one at a time.

The SDK's own transport runs pipelined calls at once, and drops them when input ends.
"""

from __future__ import annotations

import asyncio
import json
import os
import sys
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import count
from math import inf
from threading import Thread
from typing import Any, BinaryIO

import anyio
from mcp import types
from mcp.server import Server
from mcp.shared.message import ServerMessageMetadata, SessionMessage

MAX_LINE_BYTES = 16 << 20
# Past this much unanswered input, reading pauses. Each request counts for 1 KiB more than its text.
MAX_BACKLOG_BYTES = 64 << 20


def claim() -> tuple[BinaryIO, BinaryIO]:
    """Take both streams, so that no tool, library or child process can read or write them."""
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr  # ringfence: ignore[global-rebound]
    return source, sink


async def serve(server: Server[Any], source: BinaryIO, sink: BinaryIO) -> None:
    """Serve until `source` has ended and every request has its answer, or nobody reads `sink`."""
    inbox, inbound = anyio.create_memory_object_stream[SessionMessage | Exception](inf)
    outbound, outbox = anyio.create_memory_object_stream[SessionMessage]()
    loop = asyncio.get_running_loop()
    with suppress(OSError), sink, ThreadPoolExecutor(1) as writer, inbox, outbox:
        pipeline = _Pipeline(inbox, sink, writer)
        # A daemon, since a read cannot be interrupted and must not hold up Ctrl-C.
        Thread(target=pipeline.read, args=[source, loop], daemon=True).start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.run, inbound, outbound, server.create_initialization_options())
            async for item in outbox:
                await pipeline.reply(item.message)


class _Pipeline:
    """Requests go on under numbers of our own, so that a repeated id cannot upset the order."""

    def __init__(self, inbox: Any, sink: BinaryIO, writer: ThreadPoolExecutor) -> None:
        self._inbox = inbox
        self._sink = sink
        self._writer = writer
        self._numbers = count()
        self._open: dict[Any, tuple[types.RequestId, int]] = {}  # number: the client's id, and size
        self._waiting: dict[int, SessionMessage] = {}
        self._running: int | None = None
        self._backlog = 0
        self._room = asyncio.Event()
        self._ended = False

    def read(self, source: BinaryIO, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError, CancelledError):  # The loop has ended first.
            with suppress(OSError), source:
                while line := source.readline(MAX_LINE_BYTES + 1):
                    rest = line
                    while len(line) > MAX_LINE_BYTES and rest and not rest.endswith(b"\n"):
                        rest = source.readline(MAX_LINE_BYTES)
                    asyncio.run_coroutine_threadsafe(self._take(line), loop).result()
            loop.call_soon_threadsafe(self._end)

    async def reply(self, message: Any) -> None:
        number = message.id  # Tools send no notices or requests, so this is always an answer.
        await self._write(message.model_copy(update={"id": self._open[number][0]}))
        await self._finish(number)

    async def _take(self, line: bytes) -> None:
        message = _parse(line)
        if isinstance(message, types.JSONRPCError):
            await self._write(message)
        elif isinstance(message, types.JSONRPCRequest):
            number, size = next(self._numbers), len(line) + 1024
            self._open[number] = (message.id, size)
            self._backlog += size
            item = SessionMessage(
                message.model_copy(update={"id": number}),
                ServerMessageMetadata(on_request_unanswered=partial(self._finish, number)),
            )
            if message.method == "tools/call":
                self._waiting[number] = item
                self._advance()
            else:
                self._pass_on(item)
        elif message is not None and message.method == "notifications/cancelled":
            await self._cancel(message)
        elif message is not None:
            self._pass_on(SessionMessage(message))
        while self._backlog > MAX_BACKLOG_BYTES:
            self._room.clear()
            await self._room.wait()

    async def _cancel(self, notice: types.JSONRPCNotification) -> None:
        wanted = (notice.params or {}).get("requestId")
        for number in [number for number, (sent, _) in self._open.items() if sent == wanted]:
            if self._waiting.pop(number, None):
                await self._finish(number)
            else:
                self._pass_on(
                    SessionMessage(notice.model_copy(update={"params": {"requestId": number}}))
                )

    async def _finish(self, number: int) -> None:
        self._backlog -= self._open.pop(number)[1]
        self._room.set()
        if number == self._running:
            self._running = None
        self._advance()

    def _end(self) -> None:
        self._ended = True
        self._advance()

    def _advance(self) -> None:
        if self._running is None and self._waiting:
            self._running = next(iter(self._waiting))
            self._pass_on(self._waiting.pop(self._running))
        if self._ended and not self._open:
            self._inbox.close()

    def _pass_on(self, item: SessionMessage) -> None:
        with suppress(anyio.ClosedResourceError):  # The client has stopped reading.
            self._inbox.send_nowait(item)

    async def _write(self, message: types.JSONRPCMessage) -> None:
        def write() -> None:
            self._sink.write(line)
            self._sink.flush()

        fields = message.model_dump(by_alias=True, exclude_unset=True)
        line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
        try:
            await asyncio.get_running_loop().run_in_executor(self._writer, write)
        except OSError:
            self._inbox.close()


def _parse(
    line: bytes,
) -> types.JSONRPCRequest | types.JSONRPCNotification | types.JSONRPCError | None:
    """A message, the error that answers a bad one, or `None` if there is nothing to do."""

    def refusal(code: int, why: str, id: Any = None) -> types.JSONRPCError:
        error = types.ErrorData(code=code, message=why)
        return types.JSONRPCError(jsonrpc="2.0", id=id, error=error)

    if len(line) > MAX_LINE_BYTES:
        return refusal(types.INVALID_REQUEST, "The message is over 16 MiB. Send less.")
    if not line.strip():
        return None
    try:
        data = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return refusal(types.PARSE_ERROR, "That is not JSON. Send one UTF-8 object a line.")
    fields = data if isinstance(data, dict) else {}
    if "method" not in fields and ("result" in fields or "error" in fields):
        return None  # We ask nothing, so no answer is expected.
    try:
        kind = types.JSONRPCRequest if "id" in fields else types.JSONRPCNotification
        return kind.model_validate(fields)
    except ValueError:
        sent = fields.get("id") if type(fields.get("id")) in (str, int) else None
        return refusal(types.INVALID_REQUEST, "Send one JSON-RPC 2.0 request a line.", sent)
