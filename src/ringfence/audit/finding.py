"""What a finding says, and how findings are ranked."""

from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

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
            "Reset the variable before each yield, or pass the value as an argument.",
        ),
        "unlocked-cache": Rule(
            "is built on first use or invalidated with no lock, so callers can build it twice, or "
            "get it stale or built for someone else",
            "Build it at start-up, or check, build and invalidate under one lock. For prompts, "
            "use @cached_prompt.",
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


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: str
    name: str
    file: Path
    line: int
    writers: tuple[Place, ...]
    readers: tuple[Place, ...]

    @property
    def message(self) -> str:
        return f"{self.name} {RULES[self.rule].problem}."

    @property
    def rank(self) -> tuple[object, ...]:
        """Sorts the likeliest leaks first. More functions that touch it means more ways to leak."""
        reach = len({place.function for place in self.writers + self.readers})
        order = SEVERITIES.index(self.severity), list(RULES).index(self.rule)
        return *order, -reach, self.file, self.line, self.name
