"""Faults in the order of a function's steps: what it holds across an `await` or a `yield`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from ringfence.audit.facts import (
    CONSTRUCTORS,
    ITEMS,
    KEY,
    WRAP,
    Call,
    Ref,
    Source,
    Symbol,
    Use,
    Value,
    Write,
    parameters_in,
)
from ringfence.audit.finding import Finding, finding
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.phases import is_entry, is_request
from ringfence.audit.flow.single import is_single
from ringfence.audit.rules.shapes import POOLING
from ringfence.audit.rules.stores import Store

# They give a generator one context to run in, from its first step to its last.
_ONE_CONTEXT = ("isolated", "contextmanager", "asynccontextmanager", "Depends")
# Such a flag tells everyone what is going on, and changes no other call's work.
A_STATUS = re.compile(
    r"(?i)running|busy|progress|processing|loading|ready|start|init|connect|clos|cancel|stat(us|e$)"
)


def held_across_yield(analysis: Analysis) -> Iterator[Finding]:
    facts, rule = analysis.facts, "token-across-yield"
    for call in facts.calls:
        if call.name in _ONE_CONTEXT and call.arguments:
            for root, ref in call.arguments[0].same:
                if function := analysis.program.resolve(root, ref)[0]:
                    function.marks.add("one-context")
    held = [("medium", name, [taken, reset]) for name, taken, reset in facts.tokens]
    held += [("high", name, [use]) for name, use in facts.contexts]
    for use in facts.uses:
        if use.op == "suspend" and use.symbol:
            kinds = (*use.symbol.hint[-1:], *analysis.program.type_names(use.symbol))
            if "holds-context" in use.symbol.marks or ("RequestContext" in kinds and not use.ref):
                held.append(("high", "a with block", [use]))
            elif "holds-token" in use.symbol.marks:
                held.append(("medium", "a with block", [use]))
    for severity, name, uses in held:
        scope = uses[0].scope
        if "one-context" not in scope.marks:
            severity = "low" if "test" in scope.module.marks else severity
            yield finding(rule, severity, f"{name} in {scope.name}", uses[0], uses, [], weight=4)


def swaps(analysis: Analysis) -> Iterator[tuple[Write, Write]]:
    """Each write that a function undoes after it has waited, with the write that undoes it."""
    first: dict[object, Write] = {}
    for use in analysis.facts.uses:
        if not isinstance(use, Write) or "test" in use.scope.module.marks:
            continue
        # A table that is changed in place may be put back from a copy.
        ref = use.ref[:-1] if use.method in POOLING else use.ref
        keys = parameters_in(use.keys)
        if KEY in ref[:-1] or (KEY in ref and not (keys and all(map(_names_a_setting, keys)))):
            continue
        swapped = first.setdefault((use.scope, use.symbol or use.root, ref), use)
        if use is not swapped and not use.restores:
            use.restores = _was_read_before(use, swapped) or _ends_a_mode(analysis, use, swapped)
        lent = not use.symbol and swapped.op == "rebind" and use.op in ("shrink", "reset")
        if not (use.restores or (lent and "finally" in use.scope.marks)):
            continue
        if swapped.restores or (swapped.lock and swapped.lock == use.lock):
            continue
        copied = any(WRAP in ref for _, ref in use.same[:1])
        if copied and any(each.line > swapped.line for each in use.inputs):
            continue  # It was copied too late to be the old value.
        around = "async" in use.scope.marks and use.yields > swapped.yields
        if use.scope not in analysis.phases.serving:
            continue
        if "async" not in use.scope.marks:
            # Threads can switch at any line between the two.
            apart = swapped.op == use.op == "rebind" and swapped.line < use.line - 1
            life = analysis.lifetimes.of_variable(use.symbol) if use.symbol else Life.SHORT
            if apart and life > Life.UNKNOWN and use.scope.short not in CONSTRUCTORS:
                yield swapped, use
        elif use.awaits > swapped.awaits or around:
            if use.symbol:
                borrowed = use.ref and use.symbol.kind == "value" and use.ref[-1] not in ITEMS
                if borrowed or analysis.lifetimes.of_variable(use.symbol) > Life.SHORT:
                    yield swapped, use
            elif isinstance(use.root, Value) and use.root.kind in ("parameter", "injected"):
                cls = analysis.graph.class_of((use.root, ()))
                own = cls and analysis.lifetimes.of(cls) == Life.SHORT
                called = analysis.graph.callers.get(use.root.scope)
                shared = analysis.aliases.of((use.root, use.ref[:-1]))
                if shared or not (own or called or is_request(use.root)):
                    yield swapped, use


def is_toggled(analysis: Analysis, store: Store) -> bool:
    """Whether a coroutine calls a setter, waits, and then calls it again to undo that."""
    scope = store.write.scope
    if is_put_back(store.write) and store.life == Life.LONG and scope.parent:
        blocks = analysis.graph.sites.get(scope.parent, [])[:50]
        return any("awaits" in each.scope.marks and not each.lock for each in blocks)
    plain = not store.ref and any(to in scope.parameters for to, _ in store.write.same)
    calls = analysis.graph.callers.get(scope, [])[:50] if plain and store.life == Life.LONG else []
    return any(
        a.scope is b.scope and a.awaits < b.awaits and not a.lock and "finally" in a.scope.marks
        for a, b in pairwise(calls)
    )


def is_put_back(write: Write) -> bool:
    """Whether a `with` block's start saves and replaces it, and the block's end sets it again."""
    scope = write.scope
    if scope.short not in ("__enter__", "__aenter__") or not write.symbol:
        return False
    same = [each for each in write.symbol.uses[:50] if each.ref == write.ref]
    saved = any(e.op == "read" and e.scope is scope and e.line <= write.line for e in same)
    ends = (each.scope for each in same if each.op in ("rebind", "edit"))
    return saved and any(e.parent is scope.parent and e.short.endswith("exit__") for e in ends)


def _names_a_setting(key: Value) -> bool:
    """Whether callers are likely to give the same key, as they would not give the same id."""
    return key.name.rpartition("_")[2] in ("name", "key", "option", "setting", "overrides")


def _was_read_before(use: Write, swapped: Write) -> bool:
    """Whether it stores a variable that took this place's value, in any form, before the swap."""
    if not use.symbol or use.op != "rebind" or len(use.inputs) != 1:
        return False
    [saved] = use.inputs
    if isinstance(saved, Use) and saved.symbol and use.awaits:  # It was kept on an attribute.
        kept = (each for each in saved.symbol.uses[:20] if isinstance(each, Write))
        early = (e for e in kept if e.scope is use.scope and e.line <= swapped.line)
        return any(_is_read(use, each.inputs) for each in early if len(each.inputs) == 1)
    if not isinstance(saved, Value) or saved.kind != "variable" or saved.line >= swapped.line:
        return False
    copied = [each for each in saved.inputs if isinstance(each, Call) and each.name == "deepcopy"]
    reads = (read for each in (saved, *copied) for read in each.inputs)
    return "finally" in use.scope.marks and _is_read(use, reads)


def _is_read(place: Use, sources: Iterable[Source]) -> bool:
    reads = (each for each in sources if isinstance(each, Use))
    return any((each.symbol, each.ref) == (place.symbol, place.ref) for each in reads)


def _ends_a_mode(analysis: Analysis, use: Write, swapped: Write) -> bool:
    """Whether a call sets a constant for its own work, waits, and sets the first one again."""
    symbol, scope = use.symbol, use.scope
    if not (symbol and swapped.constant and use.constant and "async" in scope.marks) or use.ref:
        return False
    first = (symbol.parent or symbol).members.get(symbol.short, symbol).constant
    flips = {swapped.constant, use.constant} == {"True", "False"} and not first
    if not (flips or first == use.constant != swapped.constant) or A_STATUS.search(symbol.short):
        return False
    readers = analysis.readers.of(symbol, ())[:50]
    if any(each.scope is scope and each.line < swapped.line for each in readers):
        return False  # It keeps a second call out.
    own = analysis.readers.after(swapped, readers, [])[0]
    obeyed = any(e.scope is not scope and (e in own or is_entry(e.scope)) for e in readers)
    waits = (use.awaits, use.yields) != (swapped.awaits, swapped.yields)
    return waits and obeyed and analysis.lifetimes.of_variable(symbol) > Life.UNKNOWN


def late_counts(analysis: Analysis) -> Iterator[Finding]:
    by_scope: dict[Symbol, list[Use]] = defaultdict(list)
    for use in analysis.facts.uses:
        if (
            use.op in ("limit", "count", "grow")
            and use.symbol
            and use.symbol.kind in ("value", "container", "object")
        ):
            by_scope[use.scope].append(use)
    for scope in analysis.facts.functions:
        if "async" in scope.marks and scope.short != "__anext__":  # An iterator has one reader.
            steps: list[tuple[Use | Call, Use]] = [(use, use) for use in by_scope.get(scope, ())]
            for call in analysis.graph.made_in.get(scope, ()):  # It may be done in a helper.
                helper = call.targets[0]
                if analysis.graph.names(call, helper) and "async" not in helper.marks:
                    steps += [(call, use) for use in by_scope.get(helper, ())]
            yield from _late_counts(scope, sorted(steps, key=lambda step: step[0].line))


def _late_counts(scope: Symbol, steps: list[tuple[Use | Call, Use]]) -> Iterator[Finding]:
    checks: dict[tuple[Symbol, Ref], Use | Call] = {}
    counted, aged, grown = set(), set(), set()
    for at, use in steps:
        state = use.symbol or scope
        # `runs[id].age` is not the size of `runs`, but `runs.values()` is.
        inside = use.ref if state.kind == "object" or ITEMS.intersection(use.ref[:1]) else ()
        key = state, tuple(name for name in inside if name not in ITEMS)
        if key in counted or ("closure" in state.marks and not is_single(state)):
            continue
        if use.op == "limit":
            if "clock" in use.scope.marks and (
                ITEMS.union(["get", "items"]).intersection(use.ref[:1])
                or "cache" in state.short.lower()
            ):
                aged.add(state)
            if (key, at) not in grown:  # A helper that adds and then measures only trims.
                checks[key] = at
        elif state in aged and use.op == "grow" and not getattr(use, "method", ""):
            continue  # An entry that is too old is replaced: it is a cache, and not a limit.
        elif check := checks.get(key):
            counted.add(key)  # Counted before any await, it is a reservation.
            if at.awaits > check.awaits and not (check.lock and check.lock == at.lock):
                severity = (
                    "high" if is_single(state) and "test" not in scope.module.marks else "low"
                )
                name = f"{state.name} in {scope.name}"
                yield finding("check-then-await", severity, name, check, [at], [check])
        else:
            grown.add((key, at))
