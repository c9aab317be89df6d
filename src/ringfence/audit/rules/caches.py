"""Keyed tables and caches: each leaks if its key does not say whose the value is."""

import re
from collections.abc import Iterator

from ringfence.audit.facts import (
    CONSTRUCTORS,
    KEY,
    PREFIX,
    Call,
    Source,
    Symbol,
    Use,
    Value,
    Write,
    parameters_in,
    values_in,
)
from ringfence.audit.finding import Finding, finding
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import Way
from ringfence.audit.flow.phases import Caller
from ringfence.audit.rules.keys import is_someone, omits_the_locale, says_whose
from ringfence.audit.rules.shapes import State
from ringfence.audit.rules.stores import Leak, Store

_VERB = re.compile(
    r"_?(a|async_|cache_)?((?P<looks>get(?!_or_set)\w*|lookup|(load|check|read)(_\w*cache\w*)?)"
    r"|((get_or_)?set(ex)?|put|add|store|save|register)(_\w*cache\w*|_json)?)"
)
_TENANT = re.compile(r"_?(tenant|org|organi[sz]ation)(_id)?")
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
        and (
            omits_the_locale(write)
            or (not says_whose(write.keys) and (unseen or says_whose(write.inputs)))
        )
        and any(use.scope is write.scope for use in readers)
    )
    returned = (analysis.program.resolve(*each) for each in write.scope.returns)
    if partial and (symbol, (KEY,)) in returned:
        sure = (unseen or says_whose(write.inputs, by_secret=False)) and not says_whose(write.keys)
        severity = "high" if sure else "medium"
        return Leak(store, severity, way, readers, "incomplete-key")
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
            return Leak(store, "high" if sure else "medium", way, readers)
    return Leak(store, "medium", way, readers, "incomplete-key") if partial else None


def filled_by_calls(analysis: Analysis) -> Iterator[Finding]:
    """A cache is filled, after a miss, with what only its caller may see."""
    looked: set[object] = set()
    fills, serving = [], analysis.phases.serving
    for call in analysis.facts.calls:
        verb = _VERB.fullmatch(call.name)
        if verb and call.same and "test" not in call.scope.module.marks:
            owner = call.same[0][1][:-1]
            named = _A_CACHE.search("".join(owner[-1:])) or "cache" in call.name
            if verb["looks"]:
                looked.update([(call.scope, owner), (call.scope.parent, owner)])
            elif named or (call.arguments[1:] and "cache" in _table(call).lower()):
                fills.append((call, owner))
    for call, owner in fills:
        given = {each.key: each.inputs for each in call.arguments}
        value = given.get("value") or given.get(2 if call.name == "setex" else 1, ())
        rest = (each for each in call.arguments if each.inputs is not value)
        key = [source for each in rest for source in each.inputs]
        cut = any(each.name == PREFIX for each in values_in(key))
        if not value or (says_whose(key) and not cut):
            continue
        own = (call.name == "get_or_set" or (call.scope, owner) in looked) and says_whose(value)
        own |= not key and serving.get(call.scope) == Caller.REQUEST and says_whose(value)
        if (
            own
            or cut
            or ((call.scope.parent, owner) in looked and _has_a_tenant(analysis, call, key))
        ):
            name = _table(call) or f"{(owner or (call.name,))[-1]} in {call.scope.name}"
            yield finding("incomplete-key", "medium", name, call, [call], [], weight=6)


def _has_a_tenant(analysis: Analysis, fill: Call, key: list[Source]) -> bool:
    """Whether it works for one tenant, and fills a cache that it did not make for itself."""
    scope, (root, ref) = fill.scope, fill.same[0]
    names = [each.name for each in scope.parameters]
    if scope.parent and scope.parent.kind == "class":
        names += scope.parent.inner
    cache = analysis.program.resolve(root, ref[:-1])[0]
    if not any(map(_TENANT.fullmatch, names)) or (
        cache and cache.kind != "value" and "instance" in cache.marks
    ):
        return False
    # A key that is passed in may have been made from the tenant.
    return not any(each.name.endswith("key") for each in parameters_in(key))


def keyed_by_hand(analysis: Analysis) -> Iterator[Finding]:
    """Functions whose cache decorator is given a key that leaves out their caller."""
    for function in analysis.facts.functions:
        who = {each for each in function.parameters if function.marks and is_someone(each)}
        unkeyed = who and all(f"unkeyed {each.name}" in function.marks for each in who)
        if unkeyed and who & parameters_in(function.results):
            yield finding("incomplete-key", "medium", function.name, function, [], [], weight=6)


def _table(call: Call) -> str:
    """The variable that a cache's own method fills."""
    for method in call.targets[:1]:
        owner = method.parent or method
        for table in (*owner.members.values(), *owner.inner.values()):
            if any(
                isinstance(use, Write) and use.scope is method and use.keys
                for use in table.uses[:50]
            ):
                return table.name
    return ""


def keeps_result(analysis: Analysis, function: Symbol) -> bool:
    if "cached-property" in function.marks and function.parent:
        return analysis.lifetimes.of(function.parent) == Life.LONG
    return "cached" in function.marks


def memoized(analysis: Analysis, functions: list[Symbol]) -> Iterator[Leak]:
    """Those whose result depends on the current request, and not on an argument."""
    for function in functions:
        way = analysis.origins.of(function.results)
        if way and way.is_ambient and "test" not in function.module.marks:
            write = Write(function, (), "rebind", way.origin.line, way.origin.scope, 0, 0)
            write.inputs, write.guessed = function.results, "by-arguments" not in function.marks
            calls = analysis.graph.callers.get(function, [])
            readers = [Use(function, (), "read", each.line, each.scope, 0, 0) for each in calls]
            yield Leak(
                Store(write, function, (), Life.LONG), "high", way, readers, "incomplete-key"
            )


def pages(analysis: Analysis) -> Iterator[Finding]:
    """Views that need a login, and whose reply is cached under the address alone."""
    for view in analysis.facts.functions:
        if view.marks & {"page-cached", "login", "varies"} == {"page-cached", "login"}:
            yield finding("incomplete-key", "medium", view.name, view, [], [], weight=6)
