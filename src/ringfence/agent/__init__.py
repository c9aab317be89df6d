"""The loop, its events, conversations, and runs that outlive their caller."""

from ringfence.agent.agent import Agent
from ringfence.agent.conversation import Conversation
from ringfence.agent.handle import RunHandle
from ringfence.agent.hooks import Hook
from ringfence.agent.registry import RunRegistry
from ringfence.agent.results import Event, RunResult
from ringfence.agent.stream import Stream

__all__ = [
    "Agent",
    "Conversation",
    "Event",
    "Hook",
    "RunHandle",
    "RunRegistry",
    "RunResult",
    "Stream",
]
