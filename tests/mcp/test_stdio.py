import asyncio
import json
import os
import signal
import subprocess
import threading
from contextlib import asynccontextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters, types

from ringfence import RequestContext, tool
from ringfence.mcp import McpServer
from ringfence.mcp.server import stdio
from tests.mcp import served
from tests.mcp.support import HELLO, ROOT, SERVE, call, until

PING = {"jsonrpc": "2.0", "id": "ping", "method": "ping"}


def cancel(request_id):
    params = {"requestId": request_id}
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}


def lines(*messages):
    return b"".join(json.dumps(message).encode() + b"\n" for message in messages)


def texts(replies):
    return [(reply["id"], reply["result"]["content"][0]["text"]) for reply in replies]


class Wire:
    """A client's ends of two real pipes."""

    def __init__(self):
        (source, ours), (theirs, sink) = os.pipe(), os.pipe()
        self.server_ends = os.fdopen(source, "rb"), os.fdopen(sink, "wb")
        self.input, self.output = os.fdopen(ours, "wb", 0), os.fdopen(theirs, "rb")

    def send(self, *messages):
        self.input.write(lines(*messages))

    async def next(self):
        return json.loads(await asyncio.to_thread(self.output.readline))

    async def caught_up(self):
        """Two round trips, in which whatever was free to start has started."""
        for _ in range(2):
            self.send(PING)
            assert (await self.next())["id"] == "ping"

    async def rest(self):
        self.input.close()
        return [json.loads(line) for line in await asyncio.to_thread(self.output.readlines)]


@pytest.fixture
def connect(monkeypatch):
    @asynccontextmanager
    async def connect(*tools):
        wire = Wire()
        monkeypatch.setattr(stdio, "claim", lambda: wire.server_ends)
        serving = asyncio.create_task(asyncio.to_thread(McpServer(tools).run_stdio))
        with wire.output, wire.input:
            wire.send(HELLO, {"jsonrpc": "2.0", "method": "notifications/initialized"})
            await wire.next()
            yield wire
        await serving

    return connect


class Steps:
    """A sync tool whose first call waits to be let go."""

    def __init__(self, **options):
        self.log, self.go = [], threading.Event()

        @tool(**options)
        def step(number: int):
            self.log.append(f"start {number}")
            assert number or self.go.wait(30)
            self.log.append(f"end {number}")
            return number

        self.tool = step


@pytest.mark.parametrize("chunk", [1, 7, 10**4])
async def test_calls_run_one_at_a_time_in_order_however_the_bytes_come(connect, chunk):
    steps = Steps()
    async with connect(steps.tool) as wire:
        data = lines(*(call(9 - n, "step", number=n) for n in range(4)))
        for start in range(0, len(data), chunk):
            wire.input.write(data[start : start + chunk])
        await until(lambda: steps.log)
        await wire.caught_up()
        assert steps.log == ["start 0"]
        wire.input.close()
        steps.go.set()
        assert texts(await wire.rest()) == [(9 - n, str(n)) for n in range(4)]
    assert steps.log == [f"{edge} {n}" for n in range(4) for edge in ("start", "end")]


async def test_a_repeated_id_does_not_let_a_call_jump_the_queue(connect):
    steps = Steps()
    async with connect(steps.tool) as wire:
        wire.send(call("ping", "step", number=0), call("ping", "step", number=1))
        await until(lambda: steps.log)
        await wire.caught_up()
        assert steps.log == ["start 0"]
        steps.go.set()
        assert texts(await wire.rest()) == [("ping", "0"), ("ping", "1")]


async def test_a_cancelled_call_gets_no_reply_and_is_not_overlapped(connect):
    steps = Steps()
    async with connect(steps.tool) as wire:
        wire.send(*(call(n, "step", number=n) for n in range(3)))
        await until(lambda: steps.log)
        wire.send(cancel(1), cancel(0), cancel(0), cancel("2"), cancel(None))
        await wire.caught_up()
        assert steps.log == ["start 0"]
        steps.go.set()
        assert texts(await wire.rest()) == [(2, "2")]
    assert steps.log == ["start 0", "end 0", "start 2", "end 2"]


async def test_a_call_that_timed_out_is_not_overlapped(connect):
    steps = Steps(timeout=0.01)
    async with connect(steps.tool, served.echo) as wire:
        wire.send(call(0, "step", number=0), call(1, "echo", text="next"))
        assert "outcome unknown" in str(await wire.next())
        await wire.caught_up()
        steps.go.set()
        assert texts(await wire.rest()) == [(1, "next")]


async def test_a_cancelled_coroutine_cleans_up_before_its_context_closes(connect):
    log, go = [], threading.Event()

    async def tidy(ctx: RequestContext):
        ctx.on_close(lambda: log.append("closed"))
        try:
            log.append("started")
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(go.wait, 30)
            log.append("cleaned")

    async with connect(tidy) as wire:
        wire.send(call(1, "tidy"))
        await until(lambda: log)
        wire.send(cancel(1))
        assert await wire.rest() == []
        go.set()
    assert log == ["started", "cleaned", "closed"]


async def test_bad_lines_are_answered_and_the_rest_go_on(connect, monkeypatch):
    monkeypatch.setattr(stdio, "MAX_LINE_BYTES", 200)
    bad = [b"{", b"\xff", b"[]", b'{"id":7}', b'{"id":true,"method":"ping"}', b"x" * 700]
    async with connect(served.echo) as wire:
        wire.input.write(b"\n".join([*bad, b" \r", b'{"jsonrpc":"2.0","id":1,"result":{}}', b""]))
        wire.input.write(b"\xef\xbb\xbf" + lines(call("\ud800", "echo", text="fine")).strip())
        *errors, last = await wire.rest()
    assert [each["error"]["code"] for each in errors] == [-32700] * 2 + [-32600] * 4
    assert [each["id"] for each in errors] == [None, None, None, 7, None, None]
    assert texts([last]) == [("\ud800", "fine")]


async def test_reading_pauses_at_the_backlog_limit_and_loses_nothing(connect, monkeypatch):
    monkeypatch.setattr(stdio, "MAX_BACKLOG_BYTES", 2000)
    steps = Steps()
    async with connect(steps.tool) as wire:
        wire.send(call(0, "step", number=0), call(1, "step", number=1), PING)
        first = asyncio.create_task(wire.next())
        await asyncio.wait([first], timeout=0.1)
        steps.go.set()
        assert (await first)["id"] == 0
        assert {reply["id"] for reply in await wire.rest()} == {1, "ping"}


async def test_it_stops_when_nobody_reads_its_answers(connect, tmp_path):
    async with connect(served.forever, served.echo) as wire:
        wire.send(call(1, "forever", folder=str(tmp_path)), call(2, "echo", text="x"))
        await until((tmp_path / "started").exists)
        wire.output.close()
        wire.send(PING)
        await until((tmp_path / "closed").exists)
    assert (tmp_path / "closed").exists()


keys = st.sampled_from(["jsonrpc", "id", "method", "params", "error"])
values = st.sampled_from(["2.0", "ping", 1, 1.5, True, None, [], {}, "\ud800", 10**30])


@settings(derandomize=True, deadline=None)
@given(st.binary(max_size=20) | st.dictionaries(keys, values).map(lines))
def test_any_line_is_a_message_or_is_refused(line):
    kinds = types.JSONRPCRequest | types.JSONRPCNotification | types.JSONRPCError | None
    assert isinstance(stdio._parse(line), kinds)


async def test_the_official_client_drives_the_command(tmp_path):
    arguments = [*SERVE[1:], "tests.mcp.served:tools"]
    command = StdioServerParameters(command=SERVE[0], args=arguments, cwd=ROOT, env=os.environ)
    async with Client(command) as client:
        assert (await client.list_tools()).tools[0].description == "Say it back."
        text = "é" * 2**20
        assert (await client.call_tool("echo", {"text": text})).content[0].text == text
        await client.call_tool("swap", {"document": "a"})
        waiting = asyncio.create_task(client.call_tool("forever", {"folder": str(tmp_path)}))
        await until((tmp_path / "started").exists)
        waiting.cancel()
        result = await client.call_tool("swap", {"document": "b"})
        assert result.structured_content == {"owner": "local", "before": "a"}


def test_output_stays_clean_and_ctrl_c_ends_it_with_input_still_open(tmp_path):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A runner in the background hands its children an ignored SIGINT.
    program = f"import signal; signal.signal(2, signal.default_int_handler); {SERVE[2]}"
    command = [*SERVE[:2], program, *SERVE[3:], "tests.mcp.served:tools"]
    with subprocess.Popen(command, cwd=ROOT, **pipes) as server:
        try:
            server.stdin.write(lines(HELLO, call(1, "noisy")))
            server.stdin.flush()
            replies = [json.loads(server.stdout.readline()) for _ in range(2)]
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            with suppress(ProcessLookupError):
                server.kill()
        assert texts(replies[1:]) == [(1, "read ''")]
        assert server.stdout.read() == b""
        assert [line[:5] for line in server.stderr] == [b"noise"] * 6
