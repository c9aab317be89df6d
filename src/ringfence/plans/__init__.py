"""Plans: a goal for a document, carried out on a draft, reviewed as a diff, then applied."""

from ringfence.plans.lifecycle import PlanLifecycle
from ringfence.plans.records import Plan

__all__ = ["Plan", "PlanLifecycle"]
