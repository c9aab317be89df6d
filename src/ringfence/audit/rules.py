"""Decides which shared state is a finding, of which kind, and how serious."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import inf
from operator import attrgetter
from pathlib import Path

from ringfence.audit.facts import ITEM, READS, Ref, Symbol, Use
from ringfence.audit.finding import Finding, Place
from ringfence.audit.link import Program, is_shared

# Made for sharing, or already one per thread or per context.
_SAFE_TYPE = re.compile(r"RequestVar|local|\w*Local\w*|\w*Proxy|\w*[lL]ogger|\w*Lock|\w*Queue")
# Functions and modules that seldom run beside requests.
_SETUP = re.compile(
    r"(?i)(^|_)(\w{0,2}register|config(ure)?|setup|set_up|init(iali[sz]er?)?|(un)?install|startup"
    r"|shutdown|lifespan|bootstrap|main|enable|disable|(un|monkey)?patch|(un)?instrument|fork"
    r"|set_default|set_global|for_tests?|for_testing)(_|$)"
)
_TOOLING = re.compile(r"cli|__main__|conftest|tests?|testing|test_\w+|\w+_test")
_LOGGER = re.compile(r"(?i)_*log(ger)?|\w+_logger")
_WARN_ONCE = re.compile(r"(?i)warn|logged$")
_TABLE = re.compile(r"(map|table|cache|index|handlers|routes)$")
_POOLING = ("append", "extend", "update")
_BOUNDED = frozenset({"bounded", "weak"})
_AT_IMPORT = ("__init_subclass__", "__set_name__")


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
    held = [(use, use) for use, to in linked if use.op == "suspend" and "holds-token" in to.marks]
    for taken, reset in tokens + held:
        name = f"{'.'.join(taken.ref) or 'a with block'} in {taken.scope.name}"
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
    if scope.parent and scope.short in ("__new__", "__init__"):
        made = scope.parent.marks & {"called-early", "called-late", "singleton"}
        if made == {"called-early"} or _is_metaclass(scope.parent):
            return True
    if scope.marks & {"async", "handler"} or not depth or not _calls(scope):
        return False
    callers = {use.scope for use in scope.uses} - {scope}
    return all(_early(caller, also, depth - 1) for caller in callers)


def _is_metaclass(owner: Symbol) -> bool:
    bases = [ref[-1] for ref in owner.refs if ref and owner.kind == "class"]
    return any(base == "type" or base.endswith("Meta") for base in bases)


def _is_setup(function: Symbol) -> bool:
    if _is_metaclass(function.parent or function):
        return function.short != "__call__"  # A metaclass's other methods make classes.
    in_tooling = any(map(_TOOLING.fullmatch, function.module.name.split(".")))
    return in_tooling or ("handler" not in function.marks and bool(_SETUP.search(function.short)))


def _guarded(use: Use, guard: Callable[[Use], object]) -> bool:
    """Whether something, such as a lock, holds here or at every call of this function."""
    return bool(guard(use) or ((calls := _calls(use.scope)) and all(map(guard, calls))))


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
    if symbol.kind in ("object", "alias"):  # Its `add` or `update` could be a database's.
        writes = [use for use in writes if use.method in ("", "append", "extend", "setdefault")]
    if not writes or (symbol.kind != "container" and _LOGGER.fullmatch(symbol.short)):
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
    lazy = [use for use in writes if _guarded(use, lambda u: tested.get(u.scope, inf) <= u.line)]
    drops = [u for u in writes if u.op in ("reset", "shrink") and (u.op == "shrink" or not u.ref)]
    builds = [use for use in lazy if use not in drops and use.op in ("rebind", "grow")]
    unlocked = [
        u for u in writes if not _guarded(u, attrgetter("lock")) and "fork" not in u.scope.short
    ]
    rebinds = [use for use in writes if not use.ref]

    if not is_shared(symbol):
        # Nothing shows that requests share this instance, but a table with an invalidator is
        # usually kept for long.
        builders = {use.scope for use in builds}
        whole = [u for u in lazy if u.scope in builders and (not u.ref or u.method == "update")]
        table = any(use.builds_table or _TABLE.search(symbol.short) for use in whole)
        invalidated = {u.scope for u in drops if not u.ref or u.method == "clear"} - builders
        return ("unlocked-cache", "low", writes) if table and invalidated and unlocked else None
    grows = [use for use in writes if use.op == "grow"]
    # `runs[id].pop(field)` does not make `runs` any shorter.
    keyed = any(use.ref == (ITEM,) for use in grows)
    emptied = rebinds or any(not (keyed and use.ref[1:]) for use in drops)
    endless = grows and symbol.kind != "object" and not (emptied or symbol.marks & _BOUNDED)
    if "instance" in symbol.marks and not unlocked:
        return ("unbounded-registry", "low", grows) if endless else None
    if leaks := [u for u in rebinds if u.from_caller and u.op == "rebind" and u not in builds]:
        return "global-rebound", "high", leaks
    fed = [use for use in unlocked if use.from_caller and use not in drops]
    # With no key of the request's own, whoever reads it gets everyone's entries.
    if pooled := [use for use in fed if use.method in _POOLING and use.ref == (ITEM,)]:
        return "shared-container", "high", pooled
    if endless:
        added = [use for use in grows if use.from_caller]
        if not all(use in builds and not use.method for use in added):
            return "unbounded-registry", "medium", added
    if builds and all(use.scope in tested or use in lazy or use in drops for use in writes):
        first_wins = [use for use in builds if not use.ref and use.from_caller]
        if first_wins and "instance" not in symbol.marks:  # There, `self` is not the caller's.
            return "unlocked-cache" if unlocked else "global-rebound", "high", first_wins
        if not unlocked:
            return ("unbounded-registry", "low", grows) if endless else None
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
