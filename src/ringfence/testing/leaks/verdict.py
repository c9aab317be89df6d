"""What leaked in a check, in words."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ringfence.testing.leaks.markers import Marker
from ringfence.testing.leaks.reach import Search
from ringfence.testing.leaks.trails import Found, path

MAX_LINES = 20
MAX_NUMBERS = 10
MAX_PATHS = 4
MAX_TRACED = 200


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None


def findings(
    check: str, work: object, outcomes: Sequence[Outcome], allow: tuple[str, ...]
) -> list[str]:
    """A line for each holder, which is the cause, then for each result that shows the effect."""
    lines = [
        f"{holder} still holds {_told(check, holder, ours)}"
        for holder, found in Search(check, allow).in_holders(work)
        if (ours := _only(found, lambda marker: marker.check == check))
    ]
    search = Search("", allow)
    for number, (value, error) in enumerate(outcomes, 1):
        found = search.in_result(value if error is None else error.args)
        if theirs := _only(found, partial(_is_anothers, check, number)):
            what, start = ("result",) * 2 if error is None else (type(error).__name__, "args")
            lines.append(f"the {what} of request {number} holds {_told(check, start, theirs)}")
    return lines


def _is_anothers(check: str, number: int, marker: Marker) -> bool:
    return (marker.check, marker.request) != (check, number)


def _only(found: list[Found], wanted: Callable[[Marker], bool]) -> list[Found]:
    return [Found(kept, f.trail) for f in found if (kept := set(filter(wanted, f.markers)))]


def _told(check: str, start: str, found: list[Found]) -> str:
    """Whose values they are, and the path to each. Paths that differ only in a key count as one."""
    paths: dict[str, str] = {}
    for each in found[:MAX_TRACED]:
        if steps := path(each.trail):
            paths.setdefault(re.sub(r"\[\d+]|\d+-rf", "", steps), start + steps)
    shown = [*list(paths.values())[:MAX_PATHS], *["…"] * (len(paths) > MAX_PATHS)]
    whose = _listed(check, set().union(*(each.markers for each in found)))
    return f"{whose}, at {', '.join(shown)}" if shown else whose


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
