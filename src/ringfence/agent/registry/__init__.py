"""Runs that outlive their caller, held in one process."""

from ringfence.agent.registry.handle import RunHandle
from ringfence.agent.registry.runs import RunRegistry

__all__ = ["RunHandle", "RunRegistry"]
