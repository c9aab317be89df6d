"""Every error that ringfence raises. Each message names the cause and the fix."""

from __future__ import annotations

from typing import Any

__all__ = [
    "A2aOperationNotFoundError",
    "BusinessRuleViolation",
    "ConflictError",
    "ContextClosedError",
    "IncompleteRunError",
    "InvalidPhaseTransitionError",
    "IsolationError",
    "LimitError",
    "MissingExtraError",
    "ModelError",
    "NoContextError",
    "NotFoundError",
    "Refused",
    "RingfenceError",
    "StoreError",
    "ToolError",
    "UsageError",
]


class RingfenceError(Exception):
    """The base of every ringfence error."""


class UsageError(RingfenceError, ValueError):
    """An argument, a setting or a piece of saved data is not valid."""


class LimitError(RingfenceError):
    """A stated limit was reached, so the work was refused."""


class MissingExtraError(RingfenceError, ImportError):
    """A feature needs an optional dependency that is not installed."""


def missing_extra(extra: str) -> MissingExtraError:
    fix = f"Run: pip install 'ringfence[{extra}]'"
    return MissingExtraError(f"This needs the `{extra}` extra. {fix}")


class NoContextError(RingfenceError):
    """Request state was used where no request is current."""


class ContextClosedError(RingfenceError):
    """A context was used after its request had ended."""


class NotFoundError(RingfenceError, LookupError):
    """This owner has no such record. Another owner's record looks the same as none."""


class ConflictError(RingfenceError):
    """Someone else changed the record first, or is working on it now."""


class StoreError(RingfenceError):
    """The database cannot be reached, is damaged, or is from a newer release."""


class BusinessRuleViolation(RingfenceError):
    """The call is well formed, but the record's state does not allow it."""


class InvalidPhaseTransitionError(BusinessRuleViolation):
    """A plan cannot make this move from its present status."""


class A2aOperationNotFoundError(RingfenceError):
    """No registered service has this method."""


class ToolError(RingfenceError):
    """A tool call failed. The model reads the message, so that it can try another way."""


class Refused(RingfenceError):
    """Raise it in a hook to end the run. Its message becomes `result.problem.message`."""


class QuotaSpent(LimitError):
    """The owner's quota allows no more model calls. The loop makes a `problem` of it."""


class ModelError(RingfenceError):
    """A model failed for good.

    Attributes:
        status: The HTTP status of the last attempt, if there was one.
        code: The cause, as in `result.problem.code`. With none, the status decides.
        result: The `RunResult` so far, when the error came out of a run.
    """

    status: int | None
    code: str | None = None
    result: Any

    def __init__(self, message: str, *, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.result = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the result: it holds the model, and so its key and its connections.
        return type(self), self.args, {"status": self.status, "code": self.code}


class IncompleteRunError(RingfenceError):
    """`output` was read from a run that stopped short.

    Attributes:
        result: That run's `RunResult`.
    """

    result: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


class IsolationError(RingfenceError, AssertionError):
    """`check_isolation` found state that passes from one request to another."""
