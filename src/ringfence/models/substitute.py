"""The last word on which model takes a turn.

If `substitute` holds a function, the loop calls it on each turn with the agent and the model that
it chose, before it resolves a name, and uses what comes back.
"""

from ringfence._runtime.substitute import Substitute, empty_context, substitute

__all__ = ["Substitute", "empty_context", "substitute"]
