"""Keyed tables and caches: each leaks if its key does not say whose the value is."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ringfence.audit.facts import (
    CONSTRUCTORS,
    KEY,
    Call,
    Source,
    Symbol,
    Use,
    Value,
    Write,
    parameters_in,
)
from ringfence.audit.finding import Finding, Step, finding, place
from ringfence.audit.flow.ambient import ambient
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import Way
from ringfence.audit.flow.phases import IDENTITY, PERSON, Caller, says_who
from ringfence.audit.rules.shapes import State
from ringfence.audit.rules.stores import Leak, Store

_LOOKS_UP = re.compile(r"a?get\w*|lookup")
_FILLS = re.compile(r"a?(get_or_)?set(ex)?|put|add|store|register")
_QUERY = frozenset({"GET", "args", "query", "query_params", "path", "url", "get_full_path"})
_A_CACHE = re.compile(r"(?i)cache|redis|registry|pool")


def leak(
    analysis: Analysis, store: Store, state: State, way: Way | None, caller: Caller
) -> Leak | None:
    write, symbol = store.write, store.symbol
    if not write.keys:
        return None
    readers = analysis.readers.of(symbol, ())
    in_key = parameters_in(write.keys)
    # The value is made from the current request or for an instance's holder, and the key is not.
    held = way and way.origin.personal and way.origin.scope.short in CONSTRUCTORS
    unseen = (held or (way and way.is_ambient)) and in_key.issuperset(write.keys)
    partial = (
        store.life > Life.UNKNOWN
        and store.ref == (KEY,)
        and state.is_lazy(write)
        and not _says_who(write.keys)
        and (unseen or _says_who(write.inputs))
        and any(use.scope is write.scope for use in readers)
    )
    returned = (analysis.program.resolve(*each) for each in write.scope.returns)
    if partial and (symbol, (KEY,)) in returned:
        return Leak(store, "high", 2 * caller + 1, way, readers, "incomplete-key")
    owner = symbol.parent
    if owner and owner.kind == "class" and "instance" not in symbol.marks:
        # Each request makes its own instance, and takes the class's table for its own.
        on_self = all(isinstance(use.root, Value) for use in symbol.uses if use.ref)
        life = analysis.lifetimes.of(owner)
        if (
            on_self
            and not state.expires
            and (life == Life.SHORT or (life < Life.LONG and not state.is_lazy(write)))
        ):
            sure = caller > Caller.UNSEEN and life == Life.SHORT and not write.method
            return Leak(store, "high" if sure else "medium", 2 * caller, way, readers)
    return Leak(store, "medium", 2 * caller, way, readers, "incomplete-key") if partial else None


def filled_by_calls(analysis: Analysis) -> Iterator[Finding]:
    """A function that fills a cache, on a miss, with what only its caller may see."""
    looked: set[object] = set()
    for call in analysis.facts.calls:
        owner = call.same[0][1][:-1] if call.same else ()
        if not owner or not _A_CACHE.search(owner[-1]) or "test" in call.scope.module.marks:
            continue
        if _LOOKS_UP.fullmatch(call.name):
            looked.add((call.scope, owner))
        if _FILLS.fullmatch(call.name) and (call.scope, owner) in looked and _leaves_out_who(call):
            name = _table(call) or f"{owner[-1]} in {call.scope.name}"
            yield finding("incomplete-key", "medium", name, call, [call], [], weight=6)


def _leaves_out_who(call: Call) -> bool:
    given = {each.key: each.inputs for each in call.arguments}
    return _says_who(given.get(1, ())) and not _says_who(given.get(0, ()))


def _says_who(sources: Sequence[Source]) -> bool:
    """Whether they are computed from a caller's identity, and not only from what was asked for."""
    pending = list(sources)
    seen: set[Source] = set()
    for each in pending:
        if each in seen or len(seen) > 200:
            continue
        seen.add(each)
        if isinstance(each, Use):
            own = [each.symbol.short] if each.symbol and "instance" in each.symbol.marks else []
            names = (name.strip("_") for name in (*own, *each.ref[:3]))
            mine = isinstance(each.root, Value) or ambient(each)
            if mine and any(map(PERSON.fullmatch, names)):
                return True
        elif each.kind in ("parameter", "injected"):
            if says_who(each):
                return True
        elif each.kind == "self":  # An object that is being built has all that it was given.
            pending += each.scope.parameters[1:] if each.scope.short in CONSTRUCTORS else ()
        elif not _is_a_query(each):
            pending += each.inputs
    return False


def _is_a_query(value: Value) -> bool:
    """Whether it is read from a request's address, under a name that is no one's identity."""
    asked = (ref[0] in _QUERY for root, ref in value.same[:1] if ref and root.kind == "parameter")
    return not IDENTITY.fullmatch(value.name) and any(asked)


def _table(call: Call) -> str:
    """The variable that a cache's own method fills."""
    for method in call.targets[:1]:
        owner = method.parent or method
        for table in (*owner.members.values(), *owner.inner.values()):
            if any(
                isinstance(use, Write) and use.scope is method and use.keys for use in table.uses
            ):
                return table.name
    return ""


def keeps_result(analysis: Analysis, function: Symbol) -> bool:
    if "cached-property" in function.marks and function.parent:
        return analysis.lifetimes.of(function.parent) == Life.LONG
    return "cached" in function.marks


def memoized(analysis: Analysis, functions: list[Symbol]) -> Iterator[Finding]:
    """Those whose result depends on the current request, and not on an argument."""
    for function in functions:
        way, name = analysis.origins.of(function.results), function.name
        if way and way.is_ambient and "test" not in function.module.marks:
            callers = analysis.graph.callers.get(function, [])
            made = finding(
                "incomplete-key", "high", name, function, [way.origin], callers, weight=8
            )
            kept = Step("kept", f"kept in the cache of {name}", place(function))
            read = [
                Step("read", f"read by {c.scope.name}, for any request", place(c)) for c in callers
            ]
            yield replace(made, flow=(*way.steps(), kept, *read[:1]))


def pages(analysis: Analysis) -> Iterator[Finding]:
    """Views that need a login, and whose reply is cached under the address alone."""
    for view in analysis.facts.functions:
        if view.marks & {"page-cached", "login", "varies"} == {"page-cached", "login"}:
            yield finding("incomplete-key", "medium", view.name, view, [], [], weight=6)
