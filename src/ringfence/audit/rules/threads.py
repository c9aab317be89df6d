"""Judges what is kept for each thread, which serves many tasks at once and requests in turn."""

from collections.abc import Iterator
from types import MappingProxyType

from ringfence.audit.facts import KEY, Call, Ref, Symbol, Use, parameters_in
from ringfence.audit.finding import Finding, finding
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import NEAR, Way
from ringfence.audit.flow.phases import Caller, is_request
from ringfence.audit.rules.shapes import State
from ringfence.audit.rules.stores import Leak, Store

_IN_TASK, _NOT_CLEARED = "thread-local-in-task", "thread-local-not-cleared"
_UNDOES = MappingProxyType(
    {
        "deactivate": "activate",
        "deactivate_all": "activate",
        "clear_contextvars": "bind_contextvars",
        "reset_contextvars": "bind_contextvars",
        "unbind_contextvars": "bind_contextvars",
        "set_schema_to_public": "set_tenant",
        "clear_script_prefix": "set_script_prefix",
    }
)
_SETTERS = frozenset(_UNDOES.values())


def leak(analysis: Analysis, store: Store, state: State, way: Way) -> Leak | None:
    symbol, write = store.symbol, store.write
    if not _is_local(analysis, store):
        return None
    if isinstance(way.nodes[0], Use) and way.nodes[0].symbol is symbol:
        given = analysis.origins.of(sorted(parameters_in(write.inputs), key=lambda each: each.name))
        if not given:
            return None  # It was the thread's own already.
        way = given
    readers, sure = analysis.readers.of(symbol, store.ref), way.caller > Caller.UNSEEN
    lazy = state.is_lazy(write) and not (write.method or "one-context" in write.scope.marks)
    if not sure and (lazy or not readers):
        return None  # It is the thread's own connection or buffer.
    if _in_a_task(analysis, write, 1) and sure and store.life > Life.UNKNOWN:
        return Leak(store, "high", way, readers, _IN_TASK)
    if any(_in_a_task(analysis, use, 3) for use in (write, *readers[:20])):
        return Leak(store, "medium", way, readers, _IN_TASK)
    if way.distance > NEAR:
        return None
    clearers = _clearers(analysis, store, state)
    if not clearers:  # A request that skips the write gets the value of the thread's last one.
        skipped = sure and (write.conditions or lazy) and KEY not in store.ref
        severity = "high" if skipped and store.life > Life.UNKNOWN else "medium"
        return Leak(store, severity, way, readers, _NOT_CLEARED)
    if not any("finally" in each.marks or each.short == "__exit__" for each in clearers):
        return Leak(store, "medium", way, readers, _NOT_CLEARED)
    # A `with` block that is left to the project's users may be in one of their coroutines.
    blocks = (each for each in clearers if "yields" in each.marks or each.short == "__exit__")
    if any(each.short == "__exit__" or each.short[0] != "_" for each in blocks):
        return Leak(store, "medium", way, readers, _IN_TASK)
    return None


def is_suspect(analysis: Analysis, store: Store, state: State) -> bool:
    """Whether a thread keeps an argument, and may not clear it, where there are coroutines."""
    write = store.write
    if not (analysis.has_coroutines and _is_local(analysis, store)) or state.is_lazy(write):
        return False
    tidy = any("finally" in each.marks for each in _clearers(analysis, store, state))
    return bool(parameters_in(write.inputs)) and not tidy


def _is_local(analysis: Analysis, store: Store) -> bool:
    symbol = store.symbol
    holders = (symbol, symbol.parent) if "instance" in symbol.marks else (symbol,)
    types = (name for each in holders if each for name in analysis.program.type_names(each))
    return not store.way and "local" in types


def _in_a_task(analysis: Analysis, use: Use, depth: int) -> bool:
    scopes = {use.scope}
    for _ in range(depth):
        calls = (
            call for each in list(scopes)[:50] for call in analysis.graph.callers.get(each, ())
        )
        scopes |= {call.scope for call in calls}
    return any("async" in each.marks for each in scopes)


def _clearers(analysis: Analysis, store: Store, state: State) -> list[Symbol]:
    """The functions that wipe the value or put it back, directly or by a call of its setter."""
    setter, found = store.write.scope, []
    for use in state.writes:
        same = use.ref[:1] in (store.ref[:1], ("__dict__",)) or not (use.ref and store.ref)
        again = use.scope is setter and use.line != store.write.line
        if same and (again or use.restores or use.op == "shrink" or not use.inputs):
            found.append(use.scope)
    found += [
        call.scope
        for each in set(found) - {setter}
        for call in analysis.graph.callers.get(each, ())
    ]
    seen = set()
    takes = any(each.kind == "parameter" for each in setter.parameters)
    for call in analysis.graph.callers.get(setter, []):
        if call.scope in seen or (takes and not any(each.inputs for each in call.arguments)):
            found.append(call.scope)
        seen.add(call.scope)
    return found


def unreset(analysis: Analysis) -> Iterator[Finding]:
    """Context variables that are set for some requests, and stay set for the next."""
    for symbol, calls in analysis.origins.sets.items():
        if not symbol or "ContextVar" not in analysis.program.type_names(symbol):
            continue
        if any(use.ref == ("reset",) for use in symbol.uses):
            continue
        call, callers = calls[0], analysis.graph.callers
        scopes = [call.scope, *(each.scope for each in callers.get(call.scope, ()))]
        threaded = not any("async" in each.marks for each in scopes)
        served = any(is_request(each) for scope in scopes for each in scope.parameters)
        sure = threaded and (served or "handler" in call.scope.marks)
        # A worker's loop has one context for all its jobs, as a thread has.
        worker = not served and any({"async", "loops"} <= each.marks for each in scopes)
        kept = len(calls) == 1 and (sure or (worker and call.scope in analysis.phases.serving))
        if kept or any(_is_made_on_first_use(symbol, each) for each in calls[:20]):
            readers = analysis.readers.of(symbol, ())
            yield finding(_NOT_CLEARED, "medium", symbol.name, symbol, calls, readers, 1 + 3 * sure)


def _is_made_on_first_use(variable: Symbol, call: Call) -> bool:
    """Every task that starts afterwards inherits that one object."""
    asked = any(use.scope is call.scope and use.line < call.line for use in variable.uses[:50])
    given = (same for each in call.arguments for same in each.same if type(same[0]) is Call)
    return asked and any(same in call.scope.returns for same in given)


def left_active(analysis: Analysis) -> Iterator[Finding]:
    """What a library keeps for the thread, if a request sets it and its module never undoes it."""
    last: dict[tuple[Symbol, str], tuple[Call, Ref] | None] = {}
    for call in analysis.facts.calls:
        for root, ref in () if call.targets or call.scope.kind != "function" else call.same[:1]:
            name = root.in_full(ref) if type(root) is Symbol else ()
            if name[1:2] in (("django",), ("structlog",)):
                setter = _UNDOES.get(name[-1], name[-1])
                key = call.scope.module, setter
                # Only what follows the setter can undo it.
                if setter == name[-1] and setter in _SETTERS and key not in last:
                    last[key] = call, name
                elif key in last:
                    last[key] = None
    for call, name in filter(None, last.values()):
        serving = analysis.phases.serving.get(call.scope, Caller.NONE)
        if serving and "async" not in call.scope.marks and any(a.inputs for a in call.arguments):
            shown = f"{'.'.join(name[-2:])}() in {call.scope.name}"
            yield finding(_NOT_CLEARED, "medium", shown, call, [call], [], weight=2 * serving)
