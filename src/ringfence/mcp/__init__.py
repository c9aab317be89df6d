"""The Model Context Protocol in both directions: use other servers' tools, and serve your own."""

from importlib.util import find_spec

from ringfence.errors import MissingExtraError

if find_spec("mcp") is None:
    raise MissingExtraError.of("mcp")

from ringfence.mcp.manager import McpManager
from ringfence.mcp.server import McpServer

__all__ = ["McpManager", "McpServer"]
