"""Runs that survive a crash, a deploy and a wait for a person."""

from ringfence.durable.runs import DurableRuns
from ringfence.durable.status import DurableRun

__all__ = ["DurableRun", "DurableRuns"]
