"""Real servers, on loopback and in child processes."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx2
import uvicorn
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support import missing

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
REFERENCE_VERSION = "2026.8.31"
SERVE = (sys.executable, "-c", "from ringfence.cli import main; main()", "serve", "mcp")
HELLO = {
    "jsonrpc": "2.0",
    "id": "hello",
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


def call(request_id, name, **arguments):
    params = {"name": name, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


def plain(*quirks, **entry):
    return {"command": sys.executable, "args": ["-SE", HERE / "plain_peer.py", *quirks], **entry}


async def use(manager, ctx, tool_name, /, **arguments):
    tools = {tool.name: tool for tool in await manager.get_tools(ctx)}
    return await tools[tool_name].invoke(ctx, arguments)


def sessions_only(app):
    """The app as a server from before 2026 would behave."""

    async def older(scope, receive, send):
        if (b"mcp-method", b"server/discover") in scope.get("headers", ()):
            scope = {**scope, "path": "/nowhere"}
        await app(scope, receive, send)

    return older


async def names(manager, ctx):
    return [tool.name.split("__")[2] for tool in await manager.get_tools(ctx)]


async def until(condition):
    """Wait for something that another process or thread is bound to do."""
    async with asyncio.timeout(30):
        while not (await found if asyncio.iscoroutine(found := condition()) else found):
            await asyncio.sleep(0.005)


@contextmanager
def on_loopback(app=None, port=0, build=None):
    """Serve an ASGI app, or `build(url)`, from a thread, and give its /mcp URL."""
    listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    app = app or build(url)
    config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0.1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()
    try:
        yield url
    finally:
        server.should_exit = True
        thread.join()
        listener.close()


@contextmanager
def http_command(*arguments):
    """Run `ringfence serve mcp ... --http 0`, and give its URL."""
    command = [*SERVE, *arguments, "--http", "0"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stderr if "Serving on" in line).split()[-1]
        finally:
            process.terminate()
            process.communicate()


@asynccontextmanager
async def official_client(url, owner=None, mode="auto"):
    headers = {"Authorization": f"Bearer key-{owner}"} if owner else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, verify=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


def reference_server(name, *arguments):
    """The config entry of one of the MCP project's servers. The first use installs them."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ringfence-tests")
    home = cache / f"mcp-servers-{REFERENCE_VERSION}"
    if not (shutil.which("node") and shutil.which("npm")):
        missing("node and npm are not installed")
    if not home.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            staged = Path(scratch, "servers")
            command = ["npm", "install", "--prefix", staged, "--ignore-scripts", "--no-audit"]
            for each in ("everything", "filesystem"):
                command.append(f"@modelcontextprotocol/server-{each}@{REFERENCE_VERSION}")
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                missing(f"npm could not install the reference servers: {done.stderr[-300:]}")
            with suppress(OSError):  # The rename is atomic, and another worker may have won.
                staged.rename(home)
    script = home / f"node_modules/@modelcontextprotocol/server-{name}/dist/index.js"
    return {"command": "node", "args": [script, *arguments]}
