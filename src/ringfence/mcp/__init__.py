"""The Model Context Protocol in both directions: use other servers' tools, and serve your own."""

from importlib.util import find_spec

from ringfence.errors import missing_extra

if not all(map(find_spec, ("mcp", "pyjson5", "dotenv"))):
    raise missing_extra("mcp")

from ringfence.mcp.client.manager import McpManager
from ringfence.mcp.client.tokens import TokenStore
from ringfence.mcp.server.server import McpServer

__all__ = ["McpManager", "McpServer", "TokenStore"]
