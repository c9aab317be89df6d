"""A2A: a JSON-RPC facade in the process, and an agent served over HTTP with the `a2a` extra."""

from ringfence.a2a.app import A2aApp
from ringfence.a2a.facade import A2aLocalFacade
from ringfence.a2a.plans import plan_service

__all__ = ["A2aApp", "A2aLocalFacade", "plan_service"]
