"""A leak is high only with evidence of both halves: a request's value, and a place that lasts."""

import re

from ringfence.audit.facts import CONSTRUCTORS, Symbol, Value, parameters_in
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import NEAR, Way
from ringfence.audit.flow.phases import Caller, is_request, sets_up
from ringfence.audit.flow.single import is_single
from ringfence.audit.rules.leaks import is_personal, passers
from ringfence.audit.rules.notes import is_working
from ringfence.audit.rules.shapes import POOLING
from ringfence.audit.rules.stores import Leak

# What a caller works on, as opposed to how the program is set up.
_CONTENT = re.compile(
    r"(?i)doc|file|message|query|prompt|text|request|session|context|current|active|(\b|_)id\b"
)


def is_proven(analysis: Analysis, leak: Leak) -> bool:
    way, write = leak.way, leak.store.write
    if not way:
        return analysis.phases.serving.get(write.scope) == Caller.REQUEST or not (
            analysis.phases.has_requests
        )
    start = way.origin.scope
    if "example" in start.module.marks | write.scope.module.marks:
        served = way.is_ambient or "handler" in start.marks
        if not served or start.module.parent is not write.scope.module.parent:
            return False  # It may be a script, which serves nobody.
    if leak.rule == "incomplete-key":  # Whoever passes a whole key may have put the caller in it.
        return not any(each.name.endswith("cache_key") for each in parameters_in(write.keys))
    personal = is_personal(leak.store, way)
    return _is_a_requests(analysis, leak, way, personal) and _lasts(analysis, leak, way, personal)


def _is_a_requests(analysis: Analysis, leak: Leak, way: Way, personal: bool) -> bool:
    write, symbol, phases = leak.store.write, leak.store.symbol, analysis.phases
    scope, pooled = write.scope, write.method in POOLING
    if personal:
        return way.caller == Caller.REQUEST or way.distance <= NEAR
    if way.caller == Caller.REQUEST:
        most = 1 if pooled and sets_up(scope) else NEAR + 3 * is_single(symbol)
        return way.distance <= most and not _is_guessed(analysis, way)
    if way.distance > 2 or (scope.short in CONSTRUCTORS and "instance" not in symbol.marks):
        return False
    content = any(map(_CONTENT.search, (symbol.short, getattr(way.nodes[0], "name", ""))))
    read_back = _is_read_back(analysis, leak, way)
    if scope.short.startswith("set_") and not (content or read_back or is_working(scope)):
        return False
    if not phases.has_requests:
        return True
    # The project shows its requests, and none gives this value, so an argument proves little.
    if sets_up(scope) or sets_up(way.origin.scope) or (pooled and way.caller == Caller.UNSEEN):
        return False
    if phases.serving.get(way.origin.scope) == Caller.REQUEST:
        return way.distance <= 1 and not leak.store.way
    overlaps = way.caller == Caller.LIKELY and "async" in way.origin.scope.marks
    return (content or "instance" in symbol.marks) and (
        read_back or (overlaps and not way.distance)
    )


def _is_guessed(analysis: Analysis, way: Way) -> bool:
    """Whether it passes through a method that only a name, which others share, leads to."""
    graph = analysis.graph
    given = (each for each in way.nodes[1:] if isinstance(each, Value) and each.kind == "parameter")
    calls = (graph.callers.get(each.scope, [])[:50] for each in given)
    return any(some and not any(map(graph.is_sure, some)) for some in calls)


def _is_read_back(analysis: Analysis, leak: Leak, way: Way) -> bool:
    """Whether the caller comes back for its value, after an await or in another function."""
    write = leak.store.write
    later, waits = analysis.readers.after(write, leak.readers, passers(way))
    return waits or any(use.scope is not write.scope for use in later)


def _lasts(analysis: Analysis, leak: Leak, way: Way, personal: bool) -> bool:
    store, lifetimes = leak.store, analysis.lifetimes
    symbol, owner = store.symbol, store.symbol.parent
    if store.of_class or is_single(symbol) or not owner:
        return True
    if "instance" not in symbol.marks:
        source = way.nodes[0]
        return store.life == Life.LONG or (isinstance(source, Value) and is_request(source))
    if store.life == Life.LONG and lifetimes.is_built_early(owner):
        return True
    waits = analysis.readers.after(store.write, leak.readers, passers(way))[1]
    if store.life == Life.LONG or not (
        lifetimes.is_a_service(owner) or lifetimes.is_for_users(symbol)
    ):
        return waits and way.distance <= 1 and not lifetimes.is_also_brief(owner)
    # If its own routes use an object that the project is never seen to make, it makes it by name,
    # and so may make one for each of them.
    routed = way.caller == Caller.REQUEST and way.origin.scope.parent is not owner
    if lifetimes.is_a_service(owner):
        return personal or waits or not routed
    return personal or (waits and not routed)


def is_a_shared_swap(analysis: Analysis, symbol: Symbol, way: Way | None) -> bool:
    """A swap around an await shows that calls overlap, unless the project's own use denies it."""
    lifetimes, owner = analysis.lifetimes, symbol.parent
    if "instance" not in symbol.marks or not owner or lifetimes.of_variable(symbol) == Life.LONG:
        return True
    return not lifetimes.is_also_brief(owner) and bool(way or lifetimes.is_for_users(symbol))
