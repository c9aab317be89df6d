"""A leak finder for your own code, and a context for each Behave scenario."""

from ringfence.testing.isolation import acheck_isolation, check_isolation
from ringfence.testing.scope import before_scenario

__all__ = ["acheck_isolation", "before_scenario", "check_isolation"]
