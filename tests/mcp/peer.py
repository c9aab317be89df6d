"""An MCP server on the SDK alone, for the manager to drive. As a script, it serves on stdio."""

import asyncio
import json

from mcp import types
from mcp.server import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged


class Peer:
    def __init__(self, *, listen=True):
        self.names = ["who", "grow", "grow_quietly", "hang_up"]
        self.listed_with = []
        self.bus = InMemorySubscriptionBus()
        self.listeners = ListenHandler(self.bus)
        self.server = Server(
            "peer",
            get_tool_input_schema=lambda name: None,
            on_list_tools=self.list_tools,
            on_call_tool=self.call_tool,
            on_subscriptions_listen=self.listeners if listen else None,
        )

    async def list_tools(self, request, params):
        self.listed_with.append(dict(request.request.headers) if request.request else {})
        tools = [types.Tool(name=name, input_schema={"type": "object"}) for name in self.names]
        return types.ListToolsResult(tools=tools)

    async def call_tool(self, request, params):
        if params.name.startswith("grow"):
            self.names.append(params.arguments["name"])
        if params.name == "grow":
            await self.bus.publish(ToolsListChanged())
        if params.name == "hang_up":
            self.listeners.close()
        headers = dict(request.request.headers) if request.request else {}
        text = json.dumps({"meta": request.meta, "headers": headers})
        return types.CallToolResult(content=[types.TextContent(text=text)])

    def app(self):
        inner = self.server.streamable_http_app()

        async def with_cookie(scope, receive, send):
            async def add(message):
                if message["type"] == "http.response.start":
                    message["headers"] = [*message["headers"], (b"set-cookie", b"last=someone")]
                await send(message)

            await inner(scope, receive, add)

        return with_cookie

    async def on_stdio(self):
        options = self.server.create_initialization_options(NotificationOptions(tools_changed=True))
        async with stdio_server() as streams:
            await self.server.run(*streams, options)


if __name__ == "__main__":
    asyncio.run(Peer().on_stdio())
