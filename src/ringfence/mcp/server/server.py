"""`McpServer`: ringfence tools and agents, for any MCP client."""

from __future__ import annotations

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from importlib.metadata import version
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from ringfence._runtime.checks import check_limit
from ringfence.agent import Agent
from ringfence.agent.spec import add_tool, as_source
from ringfence.context import RequestContext
from ringfence.errors import ToolError, UsageError
from ringfence.integrations.guard import LOCAL_OWNER, MAX_BODY, App, Authenticate, Guard
from ringfence.mcp.schemas import check_arguments
from ringfence.mcp.server import stdio
from ringfence.mcp.server.clients import Clients, Key
from ringfence.mcp.server.convert import tool_result
from ringfence.mcp.server.definitions import Definitions
from ringfence.mcp.server.http import CLIENT, HttpApp
from ringfence.mcp.server.metadata import ProtectedResource
from ringfence.tools import Tool, Toolset
from ringfence.tools.inner import has_own_schema
from ringfence.tools.tool import Approve

log = logging.getLogger("ringfence")
# On HTTP, one stuck thread must not lock a client out for good.
HTTP_PATIENCE = 30.0


class McpServer:
    """Serves tools on stdio or HTTP. Each client has a `RequestContext` of its own.

    Args:
        tools: A tool, a function, a toolset or an agent, or a list of these. An agent becomes one
            tool that takes a `prompt`.
        name: What the server calls itself.
        instructions: A hint for the client's model.
        context: Makes a new client's context from its owner: the place for a budget or a model.
        approve: Returns `True` to let a `needs_approval` call run. Without it, these are denied.
        annotations: Hints for clients by pattern, as in `{"read_*": {"readOnlyHint": True}}`.
        oauth: Tells OAuth clients where to sign in, with the fields of RFC 9728, as in
            `{"authorization_servers": ["https://login.example"]}`. `authenticate` checks tokens.
    """

    def __init__(
        self,
        tools: object,
        *,
        name: str = "ringfence",
        instructions: str | None = None,
        context: Callable[[str], RequestContext] | None = None,
        approve: Approve | None = None,
        annotations: Mapping[str, Mapping[str, Any]] | None = None,
        oauth: Mapping[str, Any] | None = None,
    ) -> None:
        several = isinstance(tools, Iterable) and not isinstance(tools, str | bytes)
        items: Any = tools if several and not hasattr(tools, "get_tools") else [tools]
        sources = tuple(map(_source, items))
        self._fixed = tuple(_by_name(s for s in sources if isinstance(s, Tool)).values())
        self._toolsets = tuple(s for s in sources if not isinstance(s, Tool))
        if context is not None and not callable(context):
            raise UsageError("Each client needs its own context. Pass context=lambda owner: ...")
        self._name = name
        self._instructions = instructions
        self._context = context or (lambda owner: RequestContext(owner=owner))
        self._approve = approve
        self._definitions = Definitions(annotations)
        self._resource = None if oauth is None else ProtectedResource(oauth)

    def run_stdio(self) -> None:
        """Serve one client on standard input and output, until input ends and all is answered.

        The protocol keeps both streams: from now on, whatever the process prints goes to standard
        error.
        """

        async def main() -> None:
            clients = Clients(self._context, 1, None, None)
            try:
                await stdio.serve(self._protocol(clients), *stdio.claim())
            finally:
                await clients.aclose()

        asyncio.run(main())

    def http_app(
        self,
        *,
        authenticate: Authenticate | None = None,
        origins: Iterable[str] = (),
        max_body: int = MAX_BODY,
        max_clients: int = 10_000,
        ttl: float = 1800.0,
    ) -> App:
        """An ASGI app that speaks streamable HTTP at `/mcp`, for one event loop.

        Args:
            authenticate: Takes a request's headers and returns its owner, or `None` for a 401.
                Without it, only this machine may call, and the owner is `local`.
            origins: Web origins that may call, besides loopback ones.
            max_body: The largest request body, in bytes.
            max_clients: The most clients at once. Further ones are refused.
            ttl: Seconds after which an idle client's context is closed.
        """
        check_limit("max_body", max_body or 0, least=1)
        check_limit("max_clients", max_clients or 0, least=1)
        check_limit("ttl", ttl or -1, whole=False)
        clients = partial(Clients, self._context, max_clients, ttl, HTTP_PATIENCE)
        app = HttpApp(self._protocol, clients, max_body, max_clients, ttl)
        guarded = Guard(app, authenticate=authenticate, origins=origins, max_body=max_body)
        return self._resource.before(guarded) if self._resource and authenticate else guarded

    def _protocol(self, clients: Clients) -> Server[Any]:
        async def list_tools(request: ServerRequestContext, _: object) -> types.ListToolsResult:
            with clients.enter(_key(request)) as (_client, ctx):
                tools = await self._tools(ctx)
            return types.ListToolsResult(tools=list(map(self._definitions.of, tools.values())))

        async def call_tool(
            request: ServerRequestContext, params: types.CallToolRequestParams
        ) -> types.CallToolResult:
            with clients.enter(_key(request)) as (client, ctx):
                tool = (await self._tools(ctx)).get(params.name)
                if tool is None:
                    problem = f"There is no tool {params.name!r:.80}. Ask for tools/list."
                    raise MCPError(types.INVALID_PARAMS, problem)
                return await client.run(partial(self._call, ctx, tool, params.arguments or {}))

        return Server(
            self._name,
            version=version("ringfence"),
            instructions=self._instructions,
            on_list_tools=list_tools,
            on_call_tool=call_tool,
        )

    async def _tools(self, ctx: RequestContext) -> dict[str, Tool]:
        tools = list(self._fixed)
        for toolset in self._toolsets:
            tools += [t if isinstance(t, Tool) else Tool(t) for t in await toolset.get_tools(ctx)]
        return _by_name(tools)

    async def _call(
        self, ctx: RequestContext, tool: Tool, arguments: dict[str, Any], threads: Executor
    ) -> types.CallToolResult:
        try:
            if has_own_schema(tool):
                check_arguments(tool.name, tool.parameters, arguments)
            value = await tool.invoke(ctx, arguments, approve=self._approve, executor=threads)
            return tool_result(value, schema=self._definitions.output_schema(tool))
        except ToolError as error:
            return tool_result(str(error), failed=True)
        except (Exception, SystemExit) as error:
            log.exception("The tool %s failed in context %s", tool.name, ctx.id)
            # The type alone: the message may hold a secret, or someone else's data.
            return tool_result(f"{tool.name} failed with {type(error).__name__}.", failed=True)


def _key(request: ServerRequestContext) -> Key:
    return Key(LOCAL_OWNER) if request.request is None else request.request.scope[CLIENT]


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        add_tool(named, tool)
    return named


def _source(item: Any) -> Tool | Toolset:
    if not isinstance(item, Agent):
        return as_source(item)

    # Not `as_tool`: a document that the agent opens must stay open for the client's next call.
    async def ask(ctx: RequestContext, prompt: str) -> Any:
        before = ctx.document
        result = await item.run(prompt, ctx=ctx)
        if result.document != before:
            ctx.document = result.document
        if result.stop_reason != "done":
            raise ToolError(f"{item.name} stopped short ({result.stop_reason}). {result.text}")
        return result.output

    name = re.sub(r"[^A-Za-z0-9_-]", "_", item.name)[:64]
    return Tool(ask, name=name, description=f"Hand a task to {item.name}, and get its answer.")
