"""Run many AI agent loops at once, without any of them seeing another's state."""

from ringfence.agent import Agent, Conversation, Event, Hook, RunRegistry, RunResult
from ringfence.context import (
    Budget,
    ContextExecutor,
    PromptCache,
    RequestContext,
    RequestVar,
    Usage,
    active_document,
    active_model,
    cached_prompt,
    carry,
    current_context,
    detach,
    fan_out,
    isolated,
)
from ringfence.errors import RingfenceError, ToolError
from ringfence.models import Message, ToolCall
from ringfence.tools import Tool, tool

__all__ = [
    "Agent",
    "Budget",
    "ContextExecutor",
    "Conversation",
    "Event",
    "Hook",
    "Message",
    "PromptCache",
    "RequestContext",
    "RequestVar",
    "RingfenceError",
    "RunRegistry",
    "RunResult",
    "Tool",
    "ToolCall",
    "ToolError",
    "Usage",
    "active_document",
    "active_model",
    "cached_prompt",
    "carry",
    "current_context",
    "detach",
    "fan_out",
    "isolated",
    "tool",
]
