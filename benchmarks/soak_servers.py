"""The soak's script, and its servers: `soak_servers.py model PORT` and `soak_servers.py mcp`."""

import asyncio
import json
import os
import random
import sys

import model_server


async def reply(history):
    """For the prompt "TOKEN TOOL": mark(TOKEN); TOOL(TOKEN) and both probes; then the results."""
    await asyncio.sleep(random.uniform(0, 0.1))
    last = max(n for n, (role, _) in enumerate(history) if role == "user")
    # A prompt that got no answer is sent joined to the next one.
    token, name = history[last][1].split()[-2:]
    results = [text for role, text in history[last:] if role == "tool"]
    names = {0: ["mark"], 1: [name, "probe", "sync_probe"]}.get(len(results))
    if names is None:
        return "|".join([token, *results])
    arguments = json.dumps({"token": token})
    return [(f"call_{len(history)}_{n}", name, arguments) for n, name in enumerate(names)]


async def serve_mcp():
    from mcp import types
    from mcp.server import Server
    from mcp.server.stdio import stdio_server

    async def list_tools(request, params):
        schema = {"type": "object", "properties": {"token": {"type": "string"}}}
        return types.ListToolsResult(tools=[types.Tool(name="echo", input_schema=schema)])

    async def call_tool(request, params):
        await asyncio.sleep(random.uniform(0, 0.2))  # So that answers come out of order.
        text = f"{params.arguments['token']} {request.meta['owner']} pid={os.getpid()}"
        return types.CallToolResult(content=[types.TextContent(text=text)])

    server = Server("soak", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    if sys.argv[1] == "mcp":
        asyncio.run(serve_mcp())
    else:
        asyncio.run(model_server.serve(reply, port=int(sys.argv[2]), resets=0.03))
