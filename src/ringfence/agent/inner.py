"""What the layers above may use of the loop that a user may not. It is not public."""

from __future__ import annotations

from typing import Any

from ringfence.agent.agent import Agent
from ringfence.agent.spec import Spec
from ringfence.agent.tool_results import as_text

__all__ = ["as_text", "spec"]


def spec(agent: Agent[Any]) -> Spec:
    """The agent's arguments, as the loop reads them."""
    return agent._spec
