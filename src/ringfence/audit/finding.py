"""What a finding says, and how findings are ranked."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple, Protocol

from ringfence.audit.facts import Symbol

SEVERITIES = ("high", "medium", "low")


class Rule(NamedTuple):
    problem: str
    fix: str


# Within one severity, findings are ranked in this order.
RULES = MappingProxyType(
    {
        "global-rebound": Rule(
            "is rebound while the program runs, so one request can read another's value",
            "Pass the value as an argument, or keep it in a RequestVar. A lock does not help.",
        ),
        "shared-container": Rule(
            "is one object for the whole process, and is changed while the program runs",
            "Give each request its own, with RequestVar(name, factory=...). If it is meant to be "
            "shared, keep it behind a lock, in an object that the application passes in.",
        ),
        "shared-instance": Rule(
            "keeps a caller's value on an object that outlives the request, so another request "
            "can read or replace it",
            "Pass the value as an argument, keep it in a RequestVar, or make the object anew for "
            "each request.",
        ),
        "swap-and-restore": Rule(
            "is replaced for a while and then put back, so other requests see the replacement, "
            "and may put back the wrong value",
            "Pass the replacement as an argument, or use RequestVar.override.",
        ),
        "incomplete-key": Rule(
            "caches a value that depends on the caller under a key that does not, so later "
            "callers get the first one's value",
            "Put the caller in the key, or cache only what is the same for everyone.",
        ),
        "thread-local-in-task": Rule(
            "keeps a caller's value for each thread, but all the tasks of an event loop run on "
            "one thread",
            "Keep the value in a RequestVar or a ContextVar.",
        ),
        "thread-local-not-cleared": Rule(
            "keeps a caller's value for each thread and may leave it there, so the thread's next "
            "request can read it",
            "Clear it in a finally block, or keep the value in a RequestVar.",
        ),
        "check-then-await": Rule(
            "is checked against a limit before an await and counted after it, so concurrent "
            "callers all pass the check",
            "Take the slot before the await, or use @tool(max_calls=...) or a semaphore.",
        ),
        "contextvar-default": Rule(
            "has a mutable default, which is the same object in every context",
            "Drop the default and set a new value in each request, or use "
            "RequestVar(name, factory=...).",
        ),
        "token-across-yield": Rule(
            "stays set across a yield, so the generator's consumer sees the value, and the reset "
            "fails if another task closes the generator",
            "Reset the variable before each yield, pass the value as an argument, or mark the "
            "generator @isolated.",
        ),
        "unlocked-cache": Rule(
            "is built on first use or invalidated with no lock, so callers can build it twice, or "
            "get it stale or built for someone else",
            "Build it at start-up, or check, build and invalidate under one lock. For prompts, "
            "use @cached_prompt. If it is built from a caller's value, a lock does not help: "
            "keep it in a RequestVar.",
        ),
        "unbounded-registry": Rule(
            "gains entries while the program runs and never loses any",
            "Remove each entry when its request ends, or set a bound: RunRegistry for runs, "
            "a locked LRU for the rest.",
        ),
    }
)


class Place(NamedTuple):
    file: Path
    line: int
    function: str


class Remark(NamedTuple):
    """Something to say about a file that is not a finding."""

    file: Path
    line: int
    reason: str


class Step(NamedTuple):
    """One stage of a value's path."""

    role: str  # "source", "through", "kept" or "read".
    text: str
    place: Place


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: str
    name: str
    file: Path
    line: int
    writers: tuple[Place, ...]
    readers: tuple[Place, ...]
    weight: int = 0  # How strong the evidence is, among findings of one severity.
    flow: tuple[Step, ...] = ()
    also: str = ""  # Another rule that fits, by which a baseline or a comment may know it.

    @property
    def message(self) -> str:
        return f"{self.name} {RULES[self.rule].problem}."

    @property
    def rank(self) -> tuple[object, ...]:
        """Sorts the likeliest leaks first. More functions that touch it means more ways to leak."""
        reach = len({place.function for place in self.writers + self.readers})
        order = SEVERITIES.index(self.severity), -self.weight, list(RULES).index(self.rule)
        return *order, -reach, self.file, self.line, self.name


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """In rank order. Many findings of one writer, owner, name, source or file hide no others."""
    seen: Counter[object] = Counter()
    found = []
    for each in sorted(findings, key=attrgetter("rank")):
        kin: list[object] = [(each.severity, *(at.function for at in each.writers[:1]))]
        kin.append((each.severity, each.rule, each.name.rpartition(".")[2]))
        kin.append((each.severity, each.file, each.name.rpartition(".")[0]))
        kin += [(each.severity, step.place, step.text) for step in each.flow[:1]]
        repeats = max(2 * (max(map(seen.__getitem__, kin)) - 1), seen[each.severity, each.file] - 4)
        found.append(replace(each, weight=each.weight - max(repeats, 0)))
        seen.update([*kin, (each.severity, each.file)])
    return sorted(found, key=attrgetter("rank"))


class _Located(Protocol):
    @property
    def scope(self) -> Symbol: ...
    @property
    def line(self) -> int: ...


def place(at: _Located | Symbol) -> Place:
    scope = at if isinstance(at, Symbol) else at.scope
    return Place(scope.file or Path(), at.line, scope.name)


def finding(
    rule: str,
    severity: str,
    name: str,
    at: _Located | Symbol,
    writes: Iterable[_Located],
    reads: Iterable[_Located],
    weight: int = 0,
) -> Finding:
    writers = set(map(place, writes))
    readers = set(map(place, reads)) - writers
    file, line, _ = place(at)
    places = tuple(sorted(writers)), tuple(sorted(readers))
    return Finding(rule, severity, name, file, line, *places, weight)
