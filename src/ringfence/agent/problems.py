"""Why a run stopped short, in words for the person who asked."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType

from ringfence.errors import ConflictError, ModelError, QuotaSpent, Refused
from ringfence.models.endpoint import NoKey

_MESSAGES = MappingProxyType(
    {
        "budget": "This request has used up its allowance. Ask for less at a time.",
        "max_turns": "The task took too many steps. Ask for less at a time.",
        "timeout": "The answer took too long. Try again, or ask for less at a time.",
        "length": "The answer was cut off at its length limit. Ask for the rest.",
        "cancelled": "The answer was stopped.",
        "model_auth": "The model's provider did not accept the key. Have the key checked.",
        "model_unavailable": "The model is not answering. Try again in a moment.",
        "rate_limited": "The model is getting too many requests. Try again in a minute.",
        "too_long": "This is too long for the model. Shorten it, or start a new conversation.",
        "refused": "The model declined to answer. Try asking in another way.",
        "empty": "The model gave no answer. Try again.",
        "bad_output": "The model's answer was not in the form that is needed. Try again.",
        "busy": "Other work is in the way. Try again when it has finished.",
        "quota": "Your quota is used up. Try again when its next period begins.",
        "internal": "Something went wrong on our side. Try again later.",
    }
)
_BY_STATUS = MappingProxyType(
    {
        **dict.fromkeys((401, 402, 403), "model_auth"),
        **dict.fromkeys((400, 415, 422), "internal"),
        413: "too_long",
        429: "rate_limited",
    }
)


@dataclass(frozen=True, slots=True)
class Problem:
    """Why a run stopped short.

    Attributes:
        code: The cause, for a program. Later releases may add codes.
        message: What went wrong and what to do, safe to show to an end user.
    """

    code: str
    message: str


def problem(code: str) -> Problem:
    """The usual problem for a code or a stop reason."""
    code = "internal" if code == "error" else code
    return Problem(code, _MESSAGES.get(code, _MESSAGES["internal"]))


def problem_of(error: BaseException) -> Problem:
    """The problem behind an error. Only a `Refused` is quoted: the rest may hold a secret."""
    if isinstance(error, Refused):
        return Problem("refused", str(error) or "The request was declined.")
    if isinstance(error, ModelError):
        return problem(error.code or _BY_STATUS.get(error.status or 0, "model_unavailable"))
    if isinstance(error, NoKey):
        return Problem("model_auth", "The model's provider needs a key. Have one set.")
    if isinstance(error, QuotaSpent):
        return problem("quota")
    return problem("busy" if isinstance(error, ConflictError) else "internal")


def blames_input(error: BaseException) -> bool:
    """Whether the same messages would fail in the same way again."""
    about_content = getattr(error, "status", None) in (400, 415, 422)
    code = problem_of(error).code
    return code in ("refused", "too_long") or (about_content and code == "internal")
