"""Unique texts that stand for a request's owner, document and model."""

from __future__ import annotations

import re
import secrets
from functools import wraps
from typing import Any, NamedTuple

from ringfence.agent.asking import Asking

MODEL_PREFIX = "marker:"
# The check's token is all digits, so that it can be looked for in text of any case.
_MARKER = re.compile(r"(owner|document|model)-(\d{1,9})-rf(\d{12})", re.IGNORECASE)


class Marker(NamedTuple):
    check: str
    request: int
    kind: str

    def __str__(self) -> str:
        return f"{self.kind}-{self.request}-rf{self.check}"


def pass_over_markers() -> None:
    """Have every agent use its own model in place of a model marker.

    It is for the whole process, and for good: a marker also reaches threads that are older than
    the check, and stored conversations. No real model has such a name.
    """
    resolve = Asking.resolve
    if hasattr(resolve, "passes_over_markers"):
        return

    @wraps(resolve)
    def passing_over(run: Asking, model: Any) -> Any:
        marked = isinstance(model, str) and model.startswith(MODEL_PREFIX)
        return resolve(run, run.spec.model if marked else model)

    vars(passing_over)["passes_over_markers"] = True
    Asking.resolve = passing_over  # type: ignore[method-assign, assignment]


def new_check() -> str:
    return f"{secrets.randbelow(10**12):012}"


def markers_in(text: str) -> set[Marker]:
    return {Marker(check, int(n), kind.lower()) for kind, n, check in _MARKER.findall(text)}
