"""When a thread that waits for the database gives up."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic

from ringfence.errors import StoreError

WAIT_SECONDS = 30
STEP_SECONDS = 0.05  # how often a waiting thread looks up
# Given the seconds that one wait has lasted, it says whether the work's caller has had enough.
impatient: ContextVar[Callable[[float], bool] | None] = ContextVar(
    "ringfence.impatient", default=None
)


def unavailable(message: str) -> StoreError:
    """The database is down, busy or silent. The same work may succeed in a moment."""
    error = StoreError(message)
    vars(error)["passing"] = True
    return error


def may_pass(error: Exception) -> bool:
    return "passing" in vars(error)


def check_wait(since: float, limit: float, problem: str) -> None:
    """End a wait that has passed its limit, or whose caller has gone."""
    waited, enough = monotonic() - since, impatient.get()
    if waited >= limit or (enough and enough(waited)):
        raise unavailable(problem.format(f"{waited:.1f} s"))
