"""The request context, its variables, its prompt cache and its budget."""

from ringfence._runtime.threads import ContextExecutor
from ringfence.context.budget import Budget, CallRecord, Usage
from ringfence.context.cache import CacheStats, PromptCache
from ringfence.context.crossing import carry, detach
from ringfence.context.current import current_context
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
