"""Judges a store where no request's value is seen, but a request decides what is kept."""

from ringfence.audit.facts import CONSTRUCTORS, KEY, SLOT, Symbol, Use, parameters_in
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.phases import Caller, is_data, is_request
from ringfence.audit.rules.shapes import POOLING, State
from ringfence.audit.rules.stores import Leak, Store, takes_an_option

_ENTERS = ("__enter__", "__aenter__")


def is_working(function: Symbol) -> bool:
    """Whether it computes a result or waits, where a setter would only store its argument."""
    chains = any(not ref and root.kind == "self" for root, ref in function.returns)
    if chains or "property" in function.marks or function.short in CONSTRUCTORS:
        return False
    works = function.marks & {"awaits", "yields"}
    return bool(works) or any(each.inputs for each in function.results)


def leak(analysis: Analysis, store: Store, state: State) -> Leak | None:
    write, symbol, scope = store.write, store.symbol, store.write.scope
    serving = analysis.phases.serving.get(scope, Caller.NONE)
    building = scope.short in CONSTRUCTORS and not (store.way or store.of_class)
    building = building and ("instance" in symbol.marks or not write.conditions)
    if not serving or KEY in store.ref[:-1] or building:
        return None
    refreshes = {"clock", "compares"} <= scope.marks and not any(map(is_request, scope.parameters))
    if state.is_locked(write) or state.is_safe or (refreshes and "instance" not in symbol.marks):
        return None
    readers = analysis.readers.of(symbol, store.ref)
    way = analysis.origins.of(write.conditions)
    decides = bool(way and way.is_ambient and way.distance <= 1)  # The request at hand is tested.
    if (decides or serving > Caller.UNSEEN) and _differs(analysis, store, state, readers, decides):
        return Leak(store, "medium", 2 * Caller.REQUEST, None, readers)
    if write.method == "clear":
        refilled = _is_refilled(analysis, store, state)
        return (
            Leak(store, "medium", 2 * serving, None, readers)
            if refilled and serving > Caller.UNSEEN
            else None
        )
    if (
        (store.way and "default" in symbol.marks)
        or takes_an_option(write)
        or _sets_for_one_call(store, state)
    ):
        return Leak(store, "medium", serving, None, readers)
    if _changes_a_declaration(store, serving):
        return Leak(store, "medium", 2 * serving + 1, None, readers)
    if store.way and serving > Caller.UNSEEN and _changes_an_argument(analysis, store):
        return Leak(store, "medium", 0, None, readers)
    merges = write.aliased and write.method in ("guess", "update") and "instance" in symbol.marks
    if write.given and (store.of_class or merges):
        return Leak(store, "medium", serving, None, readers)
    if store.way or store.ref or write.op == "count" or state.is_lazy(write):
        return None
    others = [use for use in readers if use.scope is not scope]
    takes = any(map(is_data, scope.parameters))
    # A mode that lasts for one `with` block, or what a call leaves for its own later steps.
    block = {"one-context", "yields"} <= scope.marks and not write.yields
    block |= scope.short in _ENTERS and store.life == Life.LONG
    if block and others and scope not in analysis.phases.starting:
        return Leak(store, "medium", serving + 1, None, others)
    if takes and is_working(scope) and scope not in analysis.phases.starting:
        later, waits = analysis.readers.after(write, readers, [])
        if later and (waits or later[0].scope is not scope):
            return Leak(store, "medium", serving + (store.life == Life.LONG), None, later)
    return None


def _changes_a_declaration(store: Store, serving: Caller) -> bool:
    """Whether it changes what a class declares, in the belief that it is this request's own."""
    symbol, write = store.symbol, store.write
    if store.of_class:
        return "inherited" in symbol.marks and bool(write.conditions or write.method in POOLING)
    of_a_class = symbol.parent and symbol.parent.kind == "class" and "instance" not in symbol.marks
    if "cached" in symbol.marks:
        return serving == Caller.REQUEST and bool(write.conditions)
    varies = serving == Caller.REQUEST or write.conditions
    return bool(store.way and of_a_class and varies) and "cache" not in symbol.short.lower()


def _sets_for_one_call(store: Store, state: State) -> bool:
    """Whether a client's method puts a constant, such as a media type, in what all calls send."""
    write, steps = store.write, (store.symbol.short, *store.ref)
    if write.inputs or steps[-1] != SLOT or not steps[-2].endswith(("headers", "params")):
        return False
    undone = sum(use.scope is write.scope for use in state.writes[:50]) > 1 and write.op == "edit"
    passing = write.aliased or parameters_in(write.conditions) or undone
    return bool(passing) and is_working(write.scope)


def _changes_an_argument(analysis: Analysis, store: Store) -> bool:
    """Whether a request hands a shared container to a function, which changes it."""
    write, serving = store.write, analysis.phases.serving
    calls = [node.call for node in store.way.nodes() if node.call] if store.way else []
    return (
        store.life == Life.LONG
        and store.symbol.kind == "container"
        and not (write.symbol or write.lock or "clock" in write.scope.marks)
        and "cache" not in store.symbol.short.lower()
        and bool(calls)
        and all(serving.get(each.scope, 0) > Caller.UNSEEN and not each.lock for each in calls)
    )


def _is_refilled(analysis: Analysis, store: Store, state: State) -> bool:
    """Whether the request that empties a table goes on to use it as its own."""
    write = store.write
    if store.life < Life.LONG or state.is_lazy(write) or write.conditions:
        return False
    uses = [use for use in (*state.writes, *state.reads) if use.line > write.line + 1]
    return any(use.scope is write.scope and use.op != "shrink" for use in uses) or bool(
        analysis.readers.after(write, [use for use in state.writes if use.op == "grow"], [])[0]
    )


def _differs(
    analysis: Analysis, store: Store, state: State, readers: list[Use], decides: bool
) -> bool:
    """Whether what is kept differs from one caller to the next."""
    write, symbol, scope = store.write, store.symbol, store.write.scope
    handles = any(map(is_request, scope.parameters))
    elsewhere = any(use.scope is not scope for use in readers)
    tested = parameters_in(write.conditions)
    of_a_class = bool(symbol.parent and symbol.parent.kind == "class")
    if state.is_lazy(write) and not store.ref:  # The first request's argument is kept for all.
        handed_back = any(analysis.program.resolve(*each) == (symbol, ()) for each in scope.returns)
        return handed_back and "instance" in symbol.marks and bool(parameters_in(write.inputs))
    hides = write.method == "pop" and not write.inputs
    if store.life < Life.LONG or (
        store.ref and write.method not in (*POOLING, "remove") and not hides
    ):
        return False
    if of_a_class and (decides or any(map(is_request, tested)) or (handles and tested)):
        return (symbol.short[0] != "_" or elsewhere) and not (write.op == "count" and elsewhere)
    # One step of a request leaves a note for a later one, such as when it began.
    noted = write.inputs and not store.ref and write.op == "rebind"
    return bool(noted) and elsewhere and (handles or "handler" in scope.marks)
