"""The request context, its variables, its prompt cache and its budget."""

import os

from ringfence._runtime.threads import ContextExecutor
from ringfence.context.ambient import current_context
from ringfence.context.amounts import Budget, CallRecord, Usage
from ringfence.context.cache import CacheStats, PromptCache
from ringfence.context.crossing import carry, detach
from ringfence.context.forks import after_fork
from ringfence.context.prompts import cached_prompt
from ringfence.context.request import RequestContext
from ringfence.context.variables import RequestVar, active_document, active_model

__all__ = [
    "Budget",
    "CacheStats",
    "CallRecord",
    "ContextExecutor",
    "PromptCache",
    "RequestContext",
    "RequestVar",
    "Usage",
    "active_document",
    "active_model",
    "cached_prompt",
    "carry",
    "current_context",
    "detach",
]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
