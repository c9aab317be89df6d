"""Context tiers, which keep a long conversation's prompt small and lose nothing of it."""

from ringfence.memory.tier import ContextTier
from ringfence.memory.tiered import TieredMemory

__all__ = ["ContextTier", "TieredMemory"]
