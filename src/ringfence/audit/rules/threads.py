"""Judges what is kept for each thread, which serves many tasks at once and requests in turn."""

from collections import defaultdict
from collections.abc import Iterator
from types import MappingProxyType

from ringfence.audit.facts import KEY, Call, Symbol, Use, parameters_in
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
    holders = (symbol, symbol.parent) if "instance" in symbol.marks else (symbol,)
    if store.way or not any(
        each and "local" in analysis.program.type_names(each) for each in holders
    ):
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
        return Leak(store, "high", 2 * way.caller, way, readers, _IN_TASK)
    if any(_in_a_task(analysis, use, 3) for use in (write, *readers[:20])):
        return Leak(store, "medium", 2 * way.caller + 1, way, readers, _IN_TASK)
    if way.distance > NEAR:
        return None
    clearers = _clearers(analysis, store, state)
    if not clearers:  # A request that skips the write gets the value of the thread's last one.
        skipped = sure and (write.conditions or lazy) and KEY not in store.ref
        severity = "high" if skipped and store.life > Life.UNKNOWN else "medium"
        return Leak(store, severity, 2 * way.caller, way, readers, _NOT_CLEARED)
    if not any("finally" in each.marks or each.short == "__exit__" for each in clearers):
        return Leak(store, "medium", 2 * way.caller, way, readers, _NOT_CLEARED)
    # A `with` block that is left to the project's users may be in one of their coroutines.
    blocks = (each for each in clearers if "yields" in each.marks or each.short == "__exit__")
    if any(each.short == "__exit__" or each.short[0] != "_" for each in blocks):
        return Leak(store, "medium", 2 * way.caller, way, readers, _IN_TASK)
    return None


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
    """Context variables that a threaded server sets for some requests, and never resets."""
    for symbol, calls in analysis.origins.sets.items():
        if not symbol or "ContextVar" not in analysis.program.type_names(symbol):
            continue
        if len(calls) == 1 and not any(use.ref == ("reset",) for use in symbol.uses):
            [call] = calls
            scopes = [call.scope, *(c.scope for c in analysis.graph.callers.get(call.scope, ()))]
            threaded = not any("async" in each.marks for each in scopes)
            served = any(is_request(each) for scope in scopes for each in scope.parameters)
            if threaded and (served or "handler" in call.scope.marks):
                readers = analysis.readers.of(symbol, ())
                yield finding(_NOT_CLEARED, "medium", symbol.name, symbol, calls, readers, weight=4)


def left_active(analysis: Analysis) -> Iterator[Finding]:
    """What a library keeps for the thread, if a request sets it and its module never undoes it."""
    calls: dict[tuple[Symbol, str], list[Call]] = defaultdict(list)
    for call in analysis.facts.calls:
        if (setter := _UNDOES.get(call.name, call.name)) in _SETTERS and not call.targets:
            calls[call.scope.module, setter].append(call)
    for (module, setter), (call, *more) in calls.items():
        serves = analysis.phases.serving.get(call.scope) == Caller.REQUEST
        if more or call.name != setter or not serves or "async" in call.scope.marks:
            continue
        for root, ref in call.same:
            name = module.in_full(ref) if root is module else ()
            if name[1:2] in (("django",), ("structlog",)) and any(a.inputs for a in call.arguments):
                shown = f"{'.'.join(name[-2:])}() in {call.scope.name}"
                yield finding(_NOT_CLEARED, "medium", shown, call, [call], [], weight=3)
