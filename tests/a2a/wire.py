"""Requests, servers and clients for the A2A tests."""

import asyncio
import socket
from contextlib import asynccontextmanager
from uuid import uuid4

import uvicorn
from a2a.client import ClientConfig, create_client
from a2a.types import Message, Part, Role, SendMessageRequest
from httpx import AsyncClient
from hypothesis import strategies as st

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=4,
)


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def message(text, configuration=None, **fields):
    fields.setdefault("parts", [Part(text=text)])
    said = Message(message_id=uuid4().hex, role=Role.ROLE_USER, **fields)
    return SendMessageRequest(message=said, configuration=configuration)


def bearer(headers):
    return headers.get("authorization", "").removeprefix("Bearer ")


@asynccontextmanager
async def served(app):
    """The URL of a real server on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=2)
        server = uvicorn.Server(config)
        task = asyncio.create_task(server._serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            while not (server.started or task.done()):
                await asyncio.sleep(0.01)
            server.should_exit = True
            await task


def http(owner=None):
    headers = {"A2A-Version": "1.0"} | ({"Authorization": f"Bearer {owner}"} if owner else {})
    return AsyncClient(headers=headers, trust_env=False, verify=False, timeout=30)


@asynccontextmanager
async def client(url, owner=None, *, streaming=False):
    """The official client, which finds the agent by its card."""
    async with http(owner) as session:
        yield await create_client(url, ClientConfig(streaming=streaming, httpx_client=session))


async def send(caller, *args, **fields):
    (reply,) = [reply async for reply in caller.send_message(message(*args, **fields))]
    return reply.task
