"""Writes that have the form of a leak, where nothing shows that two requests meet there.

A library leaves that to its users. These are medium, and rank by how many signs they have.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

from ringfence.audit.facts import CONSTRUCTORS, EACH, KEY, Call, Symbol, Use, Value, parameters_in
from ringfence.audit.finding import Finding, finding
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.conventions import BUILT_ONCE
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import is_exported
from ringfence.audit.flow.phases import Caller, is_a_kind, is_data, says_who, sets_up
from ringfence.audit.flow.single import is_single
from ringfence.audit.rules import lent, threads
from ringfence.audit.rules.keys import is_lossy
from ringfence.audit.rules.notes import is_working
from ringfence.audit.rules.shapes import POOLING, State
from ringfence.audit.rules.stores import Leak, Store, takes_an_option

_A_TEXT = re.compile(r"(url|prompt|instructions|query)$")


def beside(
    analysis: Analysis,
    stores: list[Store],
    leaks: Iterable[list[Leak]],
    state_of: Callable[[Symbol], State],
) -> Iterator[Finding]:
    """Those that are not among the leaks already."""
    known = {each.store.symbol for some in leaks for each in some if each.severity != "low"}
    tried: Counter[Symbol] = Counter()  # Each try reads all of a variable's uses.
    for store in stores:
        symbol, write = store.symbol, store.write
        if symbol in known or tried[symbol] > 30 or not _may_last(analysis, store):
            continue
        tried[symbol] += 1
        state = state_of(symbol)
        if found := _judge(analysis, store, state):
            known.add(symbol)
            rule, weight = found[0], min(found[1], lent.MOST)
            readers = analysis.readers.of(symbol, store.ref)
            writes = [write, *state.writes]
            yield finding(rule, "medium", symbol.name, symbol, writes, readers, weight)
    yield from lent.changed(analysis, {(each.write.scope, each.write.line) for each in stores})


def _judge(analysis: Analysis, store: Store, state: State) -> tuple[str, int] | None:
    symbol, write = store.symbol, store.write
    if _is_toggled(analysis, store):
        return "swap-and-restore", lent.MOST
    if not lent.serves(analysis, write.scope):
        return None
    if write.method == "put" and KEY not in store.ref:  # Each stream takes anyone's items.
        takes = (use for use in state.reads if use.ref[-1:] in (("get",), ("get_nowait",)))
        streams = (use.scope for use in takes if "yields" in use.scope.marks)
        return ("shared-instance", 2) if any(each.parameters[1:] for each in streams) else None
    if state.is_safe and not (state.is_a_logger and store.ref[:1] == ("extra",)):
        return ("thread-local-in-task", 2) if threads.is_suspect(analysis, store, state) else None
    if store.ref == (KEY,) and write.scope.results and is_lossy(write) and state.is_lazy(write):
        return "incomplete-key", 2 * store.life
    sums = write.op in ("shrink", "count") or write.method == "add"
    if (weight := (_adds_up if sums else _differs)(analysis, store, state)) is None:
        return None
    if "instance" in symbol.marks and not is_single(symbol):
        return "shared-instance", weight
    return "shared-container" if store.ref else "global-rebound", weight


def _may_last(analysis: Analysis, store: Store) -> bool:
    symbol, lifetimes, scope = store.symbol, analysis.lifetimes, store.write.scope
    owner = symbol.parent or symbol
    if "instance" not in symbol.marks or store.of_class:
        return store.life > Life.SHORT
    if scope.short in CONSTRUCTORS:
        return False
    # However the project uses what it exports, its users may keep one.
    offered = BUILT_ONCE.search(owner.short) and is_exported(owner)
    if offered or lent.is_borrowed(analysis, store):
        return True
    if _is_a_listener(analysis, scope) and not (owner.refs and lifetimes.is_named_as_brief(owner)):
        return store.life > Life.SHORT or analysis.phases.serving.get(scope) == Caller.UNSEEN
    if store.life == Life.SHORT or "one-context" in scope.marks:
        return store.life > Life.SHORT
    # A class that the project lists in a table is made by the project, in a way that is not seen.
    unused = all("test" in use.scope.module.marks for use in owner.uses[:20])
    left = (unused and lifetimes.is_for_users(symbol)) or is_exported(owner)
    lasts = store.life > Life.UNKNOWN or left
    return lasts and not lifetimes.is_also_brief(owner)


def _differs(analysis: Analysis, store: Store, state: State) -> int | None:
    """How many signs there are that what is kept differs from one piece of work to the next."""
    write, symbol, scope = store.write, store.symbol, store.write.scope
    lent_to_it = lent.is_borrowed(analysis, store) or lent.is_passed(analysis, store)
    # It goes through another name, as if that were a copy.
    merged, pooled = bool(store.ref) and (write.aliased or lent_to_it), write.method in POOLING
    if _is_keyed(store, merged) or state.is_locked(write):
        return None
    given = list(filter(is_data, parameters_in([*write.inputs, *write.conditions])))
    personal = any(map(says_who, given))
    if scope.short in CONSTRUCTORS or "foreign" in symbol.marks:
        return 2 if personal else None
    hook = _is_a_listener(analysis, scope) or analysis.lifetimes.is_a_callback(scope)
    readers = _readers(analysis, store, state)
    later = analysis.readers.after(write, readers, [])[0]
    block, public = "one-context" in scope.marks, lent.is_public(scope)
    if readers and write.op in ("rebind", "reset") and _is_a_first_step(analysis, store, state):
        return 2 * store.life - 1
    handed = public and write.op != "reset" and any(use.scope is not scope for use in later)
    handed |= scope.short == "__call__"
    if not (hook or handed or lent_to_it or is_working(scope) or state.is_a_logger):
        return None
    if given and all(map(is_a_kind, given)) and not (store.ref or any(use.ref for use in later)):
        return None  # It loads or connects to what is named.
    way = analysis.origins.of(write.inputs)
    varies = bool(given or (way and way.distance <= 1 and type(way.nodes[0]) is not Value))
    if not (varies or merged or _starts_afresh(store, bool(later or (hook and readers)))):
        return None
    flag = write.op == "reset" and not write.builds_table and public
    # What is filled on first use is mostly the same for everyone, and so are members that leave.
    if {"clock", "compares"} <= scope.marks and not (personal or merged):
        return None  # It is refreshed when it is old.
    if state.is_lazy(write) or write.method == "setdefault":
        adds = pooled and store.life > Life.UNKNOWN
        if not (personal or block or flag or (merged and (adds or not write.method))):
            return None
    if any(use.method in ("remove", "discard") for use in state.drops):
        return None
    if pooled:
        read = merged or bool(store.ref[1:]) or any(hook or use.scope is scope for use in readers)
    else:
        read = bool(readers or store.ref) or "outside" in symbol.marks
    if not read or not (varies or public or store.life > Life.UNKNOWN):
        return None
    signs = varies, personal, merged, block, lent_to_it, "async" in scope.marks, not pooled
    return 2 * (store.life + sum(signs) - 3)


def _adds_up(analysis: Analysis, store: Store, state: State) -> int | None:
    """What each call adds to or takes from, where the next call should have begun anew."""
    write, symbol, scope = store.write, store.symbol, store.write.scope
    if "instance" not in symbol.marks or state.is_locked(write) or store.ref[1:]:
        return None
    if takes_an_option(write) or (write.given and not store.ref and _A_TEXT.search(symbol.short)):
        return 2 * store.life - 2 if is_working(scope) else None
    # A hook that tests its own tally holds each run to what all the others did.
    tested = any(use.scope is scope and use.op != "read" for use in state.reads)
    hook = analysis.lifetimes.is_a_callback(scope) and "clock" not in scope.marks
    keyed = KEY in store.ref and not write.method
    return 3 if hook and tested and not (state.drops or keyed) else None


def _is_keyed(store: Store, merged: bool) -> bool:
    """Whether each caller may have an entry of its own. Nobody owns one of a fixed table."""
    if "__dict__" in store.ref or EACH in store.ref:
        return True
    if store.ref[-1:] == (KEY,) and store.write.method not in POOLING:
        return True
    fills = (use for use in store.symbol.uses[:50] if use.op == "grow" and not use.aliased)
    holds_entries = store.symbol.kind == "container" and "blank" not in store.symbol.marks
    known = merged and (store.of_class or holds_entries)
    return KEY in store.ref[:-1] and (not known or any(use.ref[-1:] == (KEY,) for use in fills))


def _is_a_first_step(analysis: Analysis, store: Store, state: State) -> bool:
    """Whether a helper always wipes or fills it, for a public method that then does its work."""
    write, scope = store.write, store.write.scope
    if store.ref or write.sometimes or state.is_lazy(write) or is_working(scope):
        return False
    if not (write.builds_table or parameters_in(write.inputs)):
        return False
    calls = (each for each in analysis.graph.callers.get(scope, [])[:20] if not each.sometimes)
    doers = (each.scope for each in calls if each.scope.parent is scope.parent and not each.lock)
    return "instance" in store.symbol.marks and any(
        lent.is_public(each) and is_working(each) and any(map(is_data, each.parameters))
        for each in doers
    )


def _starts_afresh(store: Store, used: bool) -> bool:
    """Whether each call puts a new object there, or the time, and goes on to use it."""
    write, scope = store.write, store.write.scope
    new = write.builds_table or any(type(to) is Call and not ref for to, ref in write.same)
    new = new or ("clock" in scope.marks and "instance" in store.symbol.marks)
    return (
        new and used and not (store.ref or write.sometimes) and any(map(is_data, scope.parameters))
    )


def _readers(analysis: Analysis, store: Store, state: State) -> list[Use]:
    write, scope = store.write, store.write.scope
    readers = analysis.readers.of(store.symbol, store.ref)
    if "async" not in scope.marks or store.ref or scope.marks & {"loops", "yields"}:
        return readers
    if any(use.restores for use in state.writes[:50]):
        return []  # It is judged as a swap.
    # Only an await lets another caller in.
    return [use for use in readers if use.scope is not scope or use.awaits > write.awaits]


def _is_a_listener(analysis: Analysis, method: Symbol) -> bool:
    """Whether its object registers it with a library, which calls it for everyone."""
    early = (
        use.scope.short in (*CONSTRUCTORS, "start") or sets_up(use.scope)
        for use in method.uses[:20]
    )
    return any(early) and not analysis.graph.callers.get(method)


def _is_toggled(analysis: Analysis, store: Store) -> bool:
    """Whether a coroutine calls a setter, waits, and then calls it again to undo that."""
    write, scope = store.write, store.write.scope
    if (
        store.ref
        or store.life < Life.LONG
        or not any(to in scope.parameters for to, _ in write.same)
    ):
        return False
    pairs = pairwise(analysis.graph.callers.get(scope, [])[:50])
    return any(
        a.scope is b.scope and a.awaits < b.awaits and not a.lock and "finally" in a.scope.marks
        for a, b in pairs
    )
