"""Decides which shared state is a finding, of which kind, and how serious."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from ringfence.audit.facts import ITEM, READS, Ref, Symbol, Use
from ringfence.audit.link import Program, is_shared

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

# Made for sharing, or already one per thread or per context.
_SAFE_TYPE = re.compile(r"RequestVar|local|\w*Local\w*|\w*Proxy|\w*[lL]ogger|\w*Lock|\w*Queue")
# Functions and modules that seldom run beside requests.
_SETUP = re.compile(
    r"(?i)(^|_)(\w{0,2}register|config(ure)?|setup|set_up|init(iali[sz]er?)?|(un)?install|startup"
    r"|shutdown|lifespan|bootstrap|main|enable|disable|(un|monkey)?patch|(un)?instrument|fork"
    r"|set_default|set_global|for_tests?|for_testing)(_|$)"
)
_TOOLING = re.compile(r"cli|__main__|conftest|tests?|testing|test_\w+|\w+_test")
_WARN_ONCE = re.compile(r"(?i)warn|logged$")
_TABLE = re.compile(r"(map|table|cache|index|handlers|routes)$")
_POOLING = ("append", "extend", "update")
_AT_IMPORT = ("__init_subclass__", "__set_name__")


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


def findings(program: Program, uses: list[Use], tokens: list[tuple[Use, Use]]) -> Iterator[Finding]:
    """Everything that the rules find, in no order."""
    by_scope = defaultdict(list)
    linked = program.link(uses)
    for use, symbol in linked:
        by_scope[use.scope].append((use, symbol))
    for symbol in dict.fromkeys(symbol for _, symbol in linked):
        if symbol.kind in ("value", "container", "object", "alias"):
            yield from _state(program, symbol)
    for symbol in program.variables():
        yield from _default(program, symbol)
    for scope in by_scope:
        if "async" in scope.marks:
            yield from _limits(scope, by_scope)
    for taken, reset in tokens:
        name = f"{'.'.join(taken.ref)} in {taken.scope.name}"
        yield _finding("token-across-yield", "medium", name, taken, [taken, reset], [])


def _finding(
    rule: str, severity: str, name: str, at: Symbol | Use, writes: list[Use], reads: list[Use]
) -> Finding:
    file = at.file if isinstance(at, Symbol) else at.scope.file
    writers = _places(writes)
    readers = tuple(place for place in _places(reads) if place not in writers)
    return Finding(rule, severity, name, file or Path(), at.line, writers, readers)


def _places(uses: Iterable[Use]) -> tuple[Place, ...]:
    return tuple(sorted({Place(u.scope.file or Path(), u.line, u.scope.name) for u in uses}))


def _calls(function: Symbol) -> list[Use]:
    return [use for use in function.uses if use.op == "call" and use.scope is not function]


def _early(scope: Symbol, also: tuple[str, ...], depth: int = 3) -> bool:
    """Whether this code runs only while modules load, or inside the methods named in `also`."""
    if scope.kind != "function" or "decorator" in scope.marks or scope.short in also:
        return True
    if "async" in scope.marks or not depth or not _calls(scope):
        return False
    callers = {use.scope for use in scope.uses} - {scope}
    return all(_early(caller, also, depth - 1) for caller in callers)


def _is_setup(function: Symbol) -> bool:
    owner = function.parent or function
    bases = [ref[-1] for ref in owner.refs if ref and owner.kind == "class"]
    if any(base == "type" or base.endswith("Meta") for base in bases):
        return function.short != "__call__"  # A metaclass's other methods make classes.
    in_tooling = any(map(_TOOLING.fullmatch, function.module.name.split(".")))
    return in_tooling or bool(_SETUP.search(function.short))


def _locked(use: Use) -> bool:
    """Whether a lock is held here, or by every caller."""
    calls = [] if use.lock else _calls(use.scope)
    return bool(use.lock or (calls and all(call.lock for call in calls)))


def _split(symbol: Symbol) -> tuple[list[Use], list[Use]]:
    """The writes and the reads that happen while the program runs."""
    also = _AT_IMPORT + (("__init__", "__post_init__") if "instance" in symbol.marks else ())
    writes = [use for use in symbol.uses if use.op not in READS and not _early(use.scope, also)]
    return writes, [use for use in symbol.uses if use.op in READS and use.scope.kind == "function"]


def _default(program: Program, symbol: Symbol) -> Iterator[Finding]:
    if symbol.marks & {"mutable-default", "object-default"}:
        writes, reads = _split(symbol)
        writes = [use for use in writes if ITEM in use.ref]
        if "ContextVar" in program.type_names(symbol) and (
            writes or "mutable-default" in symbol.marks
        ):
            severity = "high" if writes else "low"
            yield _finding("contextvar-default", severity, symbol.name, symbol, writes, reads)


def _state(program: Program, symbol: Symbol) -> Iterator[Finding]:
    writes, reads = _split(symbol)
    if symbol.kind in ("object", "alias"):
        writes = [use for use in writes if not use.method]
    if not writes or re.fullmatch(r"(?i)_*log(ger)?|\w+_logger", symbol.short):
        return
    for each in (symbol, symbol.parent):
        names = program.type_names(each) if each and each.kind in ("object", "class") else ()
        if any(name == "ContextVar" or _SAFE_TYPE.fullmatch(name) for name in names):
            return
    if verdict := _judge(symbol, writes, reads):
        rule, severity, causes = verdict
        # A weak table's entries belong to their keys, and go with them.
        mild = "weak" in symbol.marks or _WARN_ONCE.search(symbol.short)
        if mild or all(_is_setup(use.scope) for use in causes):
            severity = "low"
        yield _finding(rule, severity, symbol.name, symbol, writes, reads)


def _judge(
    symbol: Symbol, writes: list[Use], reads: list[Use]
) -> tuple[str, str, list[Use]] | None:
    """The one rule that fits best, its severity, and the writes that are the reason."""
    tested: dict[Symbol, int] = {}
    for use in reads:
        if use.op == "test":
            tested.setdefault(use.scope, use.line)
    lazy = [use for use in writes if tested.get(use.scope, use.line + 1) <= use.line]
    drops = [u for u in writes if u.op in ("reset", "shrink") and (u.op == "shrink" or not u.ref)]
    builds = [use for use in lazy if use not in drops and use.op in ("rebind", "grow")]
    unlocked = [use for use in writes if not _locked(use) and "fork" not in use.scope.short]
    rebinds = [use for use in writes if not use.ref]

    if not is_shared(symbol):
        # Nothing shows that requests share this instance, but a table with an invalidator is
        # usually kept for long.
        table = any(u.builds_table or _TABLE.search(symbol.short) for u in builds if not u.ref)
        invalidated = {use.scope for use in drops if not use.ref} - {use.scope for use in builds}
        return ("unlocked-cache", "low", writes) if table and invalidated and unlocked else None
    if "instance" in symbol.marks and not unlocked:
        return None
    if leaks := [u for u in rebinds if u.from_caller and u.op == "rebind" and u not in builds]:
        return "global-rebound", "high", leaks
    fed = [use for use in unlocked if use.from_caller and use not in drops]
    # With no key of the request's own, whoever reads it gets everyone's entries.
    if pooled := [use for use in fed if use.method in _POOLING and use.ref == (ITEM,)]:
        return "shared-container", "high", pooled
    grows = [use for use in writes if use.op == "grow"]
    if (
        grows
        and not (drops or rebinds or symbol.marks & {"bounded", "weak"})
        and symbol.kind != "object"
    ):
        added = [use for use in grows if use.from_caller]
        if not all(use in builds and not use.method for use in added):
            return "unbounded-registry", "medium", added
    if builds and all(use.scope in tested or use in drops for use in writes):
        first_wins = [use for use in builds if not use.ref and use.from_caller]
        if first_wins and "instance" not in symbol.marks:  # There, `self` is not the caller's.
            return "unlocked-cache" if unlocked else "global-rebound", "high", first_wins
        if not unlocked:
            return ("unbounded-registry", "low", grows) if grows and not drops else None
        return "unlocked-cache", "medium", builds
    if len(rebinds) == len(writes):
        counts = [use for use in unlocked if use.op != "reset"]
        return "global-rebound", "medium" if counts else "low", counts or writes
    # Entries under a key are less likely to reach the wrong request than a fixed slot is.
    if slots := [use for use in fed if use.op != "grow"]:
        return "shared-container", "high", slots
    serious = unlocked and len(drops) < len(writes)
    return "shared-container", "medium" if serious else "low", unlocked or writes


def _limits(scope: Symbol, by_scope: dict[Symbol, list[tuple[Use, Symbol]]]) -> Iterator[Finding]:
    checks: dict[tuple[Symbol, Ref], Use] = {}
    counted = set()
    for use, symbol in by_scope[scope]:
        steps = [(use, symbol)]
        if use.op == "call" and symbol.kind == "function":  # The check or count may be in a helper.
            steps = [] if "async" in symbol.marks else by_scope.get(symbol, [])
        for step, state in steps:
            # `runs[id].age` is not the size of `runs`, but `runs.values()` is.
            inside = step.ref if state.kind == "object" or step.ref[:1] == (ITEM,) else ()
            key = state, tuple(name for name in inside if name != ITEM)
            if key in counted or state.kind not in ("value", "container", "object"):
                continue
            if step.op == "limit":
                checks[key] = use
            elif step.op in ("count", "grow") and (check := checks.get(key)):
                counted.add(key)  # Counted before any await, it is a reservation.
                if use.awaits > check.awaits and not (check.lock and check.lock == use.lock):
                    severity = "high" if is_shared(state) else "low"
                    name = f"{state.name} in {scope.name}"
                    yield _finding("check-then-await", severity, name, check, [use], [check])
