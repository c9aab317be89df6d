"""Typed tools, and their limits."""

from ringfence.tools.tool import Tool, Toolset, tool

__all__ = ["Tool", "Toolset", "tool"]
