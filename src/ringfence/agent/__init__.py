"""The loop, its events, conversations, and runs that outlive their caller."""

from ringfence.agent.agent import Agent
from ringfence.agent.conversations.conversation import Conversation
from ringfence.agent.events import Event
from ringfence.agent.hooks import Hook
from ringfence.agent.problems import Problem
from ringfence.agent.registry import RunHandle, RunRegistry
from ringfence.agent.results import RunResult
from ringfence.agent.stream import Stream

__all__ = [
    "Agent",
    "Conversation",
    "Event",
    "Hook",
    "Problem",
    "RunHandle",
    "RunRegistry",
    "RunResult",
    "Stream",
]
