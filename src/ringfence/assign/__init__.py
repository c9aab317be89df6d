"""Handing an issue or a pull request to a coding agent, within limits."""

from ringfence.assign.assigner import Assigner
from ringfence.assign.github import GitHub
from ringfence.assign.ledger import Assignment, Ledger, Target

__all__ = ["Assigner", "Assignment", "GitHub", "Ledger", "Target"]
