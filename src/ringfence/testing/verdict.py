"""What leaked in a check, in words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ringfence.testing.markers import Marker
from ringfence.testing.reach import Search

MAX_LINES = 20
MAX_NUMBERS = 10


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None


def findings(
    check: str, work: object, outcomes: Sequence[Outcome], allow: tuple[str, ...]
) -> list[str]:
    """A line for each holder, which is the cause, then for each result that shows the effect."""
    lines = [
        f"{holder} still holds {_listed(check, ours)}"
        for holder, found in Search(check, allow).in_holders(work)
        if (ours := {marker for marker in found if marker.check == check})
    ]
    search = Search("", allow)
    for number, (value, error) in enumerate(outcomes, 1):
        found = search.in_result(value if error is None else error.args)
        if theirs := {m for m in found if (m.check, m.request) != (check, number)}:
            what = "result" if error is None else type(error).__name__
            lines.append(f"the {what} of request {number} holds {_listed(check, theirs)}")
    return lines


def report(lines: list[str], requests: int, seed: int) -> str:
    if len(lines) > MAX_LINES:
        lines = [*lines[:MAX_LINES], f"and {len(lines) - MAX_LINES} more"]
    return "\n".join(
        (
            f"State does not stay inside its request ({requests} requests, seed={seed}):",
            *(f"  - {line}" for line in lines),
            "Keep it in the RequestContext, or in a RequestVar. If a store is shared on purpose, "
            "name it in allow=[...].",
        )
    )


def _listed(check: str, markers: set[Marker]) -> str:
    kinds = [
        kind for kind in ("owner", "document", "model") if any(m.kind == kind for m in markers)
    ]
    numbers = sorted({m.request for m in markers if m.check == check})
    whose = "a request of an earlier check"
    if numbers:
        shown = ", ".join(map(str, numbers[:MAX_NUMBERS])) + ", …" * (len(numbers) > MAX_NUMBERS)
        whose = f"request{'s' * (len(numbers) > 1)} {shown}"
    return f"the {' and '.join(kinds)} of {whose}"
