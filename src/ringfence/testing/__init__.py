"""Models for tests, a leak finder for your own code, and a context for each Behave scenario."""

from ringfence.testing.cassette import Cassette
from ringfence.testing.leaks.check import acheck_isolation, check_isolation
from ringfence.testing.override import override_model
from ringfence.testing.scope import before_scenario

__all__ = ["Cassette", "acheck_isolation", "before_scenario", "check_isolation", "override_model"]
