"""The request context, its variables, its prompt cache and its budget."""

import os

from ringfence._runtime.threads import ContextExecutor
from ringfence.context.ambient import current_context
from ringfence.context.amounts import Budget, CallRecord, Usage
from ringfence.context.batches import Batch, fan_out
from ringfence.context.cache import CacheStats, PromptCache
from ringfence.context.crossing import carry, detach, isolated
from ringfence.context.forks import after_fork
from ringfence.context.items import Done
from ringfence.context.prompts import cached_prompt
from ringfence.context.request import RequestContext
from ringfence.context.variables import RequestVar, active_document, active_model

__all__ = [
    "Batch",
    "Budget",
    "CacheStats",
    "CallRecord",
    "ContextExecutor",
    "Done",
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
    "fan_out",
    "isolated",
]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
