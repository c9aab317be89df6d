"""The Model Context Protocol in both directions: use other servers' tools, and serve your own."""

from importlib.util import find_spec

from ringfence.errors import missing_extra

if find_spec("mcp") is None:
    raise missing_extra("mcp")

from ringfence.mcp.manager import McpManager
from ringfence.mcp.server import McpServer

__all__ = ["McpManager", "McpServer"]
