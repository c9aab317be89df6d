"""Typed tools, and their limits."""

from ringfence.tools.arguments import CallKey
from ringfence.tools.tool import Tool, Toolset, tool

__all__ = ["CallKey", "Tool", "Toolset", "tool"]
