"""Judges one store: whether a request's value goes where another request would get it."""

import re
from collections.abc import Callable

from ringfence.audit.facts import (
    CONSTRUCTORS,
    EACH,
    KEY,
    Call,
    Source,
    Symbol,
    Use,
    Value,
    parameters_in,
)
from ringfence.audit.flow.aliases import is_constant
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.calls import filling
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import NEAR, Way
from ringfence.audit.flow.phases import IDENTITY, Caller, is_installed, is_request
from ringfence.audit.flow.single import is_single
from ringfence.audit.rules import caches, notes, threads
from ringfence.audit.rules.shapes import POOLING, State
from ringfence.audit.rules.signs import Signs
from ringfence.audit.rules.stores import SETTINGS, Leak, Store

_A_CONNECTION = re.compile(r"(\w+_)?(session|db|conn(ection)?|client|http|pool|redis)")
_READIES = re.compile(
    r"context|current|request|session|^(on|before|pre|begin|start|prepare|bind)(_|$)"
)
_CHANGES_IN_PLACE = ("", "append", "extend", "setdefault", "concat", "guess")


class Judge:
    def __init__(self, analysis: Analysis, state_of: Callable[[Symbol], State]) -> None:
        self._analysis, self._state_of = analysis, state_of

    def leak(self, store: Store) -> Leak | None:
        write, symbol = store.write, store.symbol
        way = self._analysis.origins.of(write.inputs)
        given = store.way and isinstance(write.root, Value) and not is_request(write.root)
        itself = way and way.nodes[0] is write.root and write.root.kind == "self" and not store.way
        given = given and not any(isinstance(each, Use) for each in write.inputs)
        if (itself and "instance" in symbol.marks) or (
            given and parameters_in(write.inputs) == {write.root}
        ):
            return None  # What is made from the object itself is no caller's.
        caller = way.caller if way and write.op != "shrink" else Caller.NONE
        own = "instance" in symbol.marks and not store.of_class
        if way and own and way.origin.scope.short in CONSTRUCTORS:
            caller = caller if caller == Caller.REQUEST else Caller.NONE  # It is a setting.
        source = way.nodes[0] if way and caller == Caller.UNSEEN and is_single(symbol) else None
        if isinstance(source, Value) and not store.ref and is_installed(source, symbol.short):
            caller = Caller.NONE
        if store.way:  # The object and the value must come from the same side of start-up.
            passers = [node.call.scope for node in store.way.nodes() if node.call]
            serving = self._analysis.phases.serving
            caller = min([caller, *(serving.get(each, Caller.NONE) for each in passers)])
        elif not way and write.awaited and write.given and is_single(symbol):
            quiet = "clock" in write.scope.marks or self._state_of(symbol).is_lazy(write)
            caller = Caller.NONE if quiet else min(self._serving(write), Caller.UNSEEN)
        if store.life == Life.SHORT or ("foreign" in symbol.marks and caller < Caller.LIKELY):
            return None  # Libraries are mostly set up and patched once.
        if not caller and store.life < Life.LIKELY:
            return None
        state = self._state_of(symbol)
        if not caller:
            return notes.leak(self._analysis, store, state) or self._parked(store, state)
        if write.method == "put":
            return self._queued(store, way, caller)
        tags = (way and way.personal) or store.ref[-1:] in (("addFilter",), ("addHandler",))
        binds = not store.ref and way and way.caller == Caller.REQUEST and way.distance < 2
        if state.is_safe and not (state.is_a_logger and (tags or binds)):
            return threads.leak(self._analysis, store, state, way) if way else None
        names = [symbol.short, *(each for each in store.ref if each[0] != "[")]
        settings = bool(SETTINGS.search(names[-1]))
        if (
            write.method not in _CHANGES_IN_PLACE
            and not write.keys
            and not settings
            and (symbol.kind != "container" or (write.method == "insert" and names[1:]))
            and not (symbol.kind == "value" and not names[1:])
        ):
            return None  # The `add` or `update` of an object could be a database's.
        pooled = write.method in POOLING
        keys = store.ref[:-1] if pooled or settings else store.ref
        if keys[:1] == (KEY,) and store.ref[1:] and self._analysis.aliases.is_fixed(symbol):
            keys = keys[1:]
        if keys == (KEY,) and (leak := self._under_a_constant(store, state)):
            return leak
        if KEY in keys and store.way:
            return notes.leak(self._analysis, store, state)
        if KEY in keys:
            return caches.leak(self._analysis, store, state, way, caller)
        return self._unkeyed(store, state, way, caller, pooled and not settings)

    def _under_a_constant(self, store: Store, state: State) -> Leak | None:
        """What each request hands to a table's setter under the same key."""
        write, graph = store.write, self._analysis.graph
        if len(write.keys) != 1 or (key := write.keys[0]) not in write.scope.parameters:
            return None
        weak = None
        values = [each for each in parameters_in(write.inputs) if each.scope is write.scope]
        for call, given in graph.passed(key) if isinstance(key, Value) else ():
            if graph.is_sure(call) and all(map(_never_varies, given.inputs)):
                passed = [given for each in values for given in filling(call, each)]
                way = self._analysis.origins.of([s for given in passed for s in given.inputs])
                if way and (way.personal or way.caller == Caller.REQUEST):
                    return self._unkeyed(store, state, way, way.caller, False)
                phases = self._analysis.phases
                varies = not all(_never_varies(s) for given in passed for s in given.inputs)
                served = phases.serving.get(call.scope, 0) > (Caller.NONE if way else Caller.UNSEEN)
                if varies and served and call.scope not in phases.starting:
                    readers = self._analysis.readers.of(store.symbol, ())
                    weak = Leak(store, "medium", 2 + self._serving(write), way, readers)
        return weak if store.life == Life.LONG else None

    def _parked(self, store: Store, state: State) -> Leak | None:
        """An argument that each call leaves on a class, for another function to pick up."""
        write, symbol = store.write, store.symbol
        if store.ref or "instance" in symbol.marks or not is_single(symbol):
            return None
        given = [to for to, ref in write.same if not ref and to in write.scope.parameters]
        if not any(isinstance(each, Value) and not is_installed(each) for each in given):
            return None
        on_a_class = symbol.parent and symbol.parent.kind == "class"
        serving = self._serving(write)
        if serving < (Caller.UNSEEN if on_a_class else Caller.REQUEST) or state.is_lazy(write):
            return None
        method = write.scope.parameters[0].kind == "self"  # Each instance may bring its own.
        early = write.scope in self._analysis.phases.starting and not (on_a_class and method)
        if state.is_safe or (early and serving < Caller.REQUEST):
            return None
        readers = self._analysis.readers.of(symbol, ())
        others = [use for use in readers if use.scope is not write.scope]
        return Leak(store, "medium", serving + 2, None, others) if others else None

    def _serving(self, use: Use) -> Caller:
        return self._analysis.phases.serving.get(use.scope, Caller.NONE)

    def _queued(self, store: Store, way: Way | None, caller: Caller) -> Leak | None:
        """A worker may take anyone's item from a queue. A request must take only its own."""
        readers = [
            use
            for use in self._analysis.readers.of(store.symbol, ())
            if use.ref[-1:] in (("get",), ("get_nowait",)) and self._serving(use) > Caller.UNSEEN
            if use.scope.marks & {"handler", "yields"} or any(map(is_request, use.scope.parameters))
        ]
        shared = readers and store.life == Life.LONG and KEY not in store.ref
        return Leak(store, "medium", 2 * caller, way, readers) if shared else None

    def _unkeyed(
        self, store: Store, state: State, way: Way | None, caller: Caller, pooled: bool
    ) -> Leak | None:
        write, symbol, aliases = store.write, store.symbol, self._analysis.aliases
        readers = self._analysis.readers.of(symbol, store.ref)
        through = passers(way)
        later, waits = self._analysis.readers.after(write, readers, through)
        others = [use for use in readers if use.scope is not write.scope]
        lazy = not store.ref and state.is_lazy(write)
        distance = way.distance if way else 0
        if lazy and way and caller < Caller.REQUEST and _is_a_setting(way, write.awaited):
            return None
        # A lock that is let go between the write and the read keeps nobody's identity safe.
        parted = way and way.personal and others and not later
        guarded = "instance" in symbol.marks and not parted
        working = notes.is_working(write.scope)
        locked = state.is_locked(write) and (
            pooled or (guarded and all(map(state.is_locked, others)))
        )
        # Turns are orderly under a lock, but a list that is never emptied holds everyone's.
        own = [use for use in readers if use.scope is write.scope and use.op == "read"]
        replayed = pooled and any(use.line > write.line and not use.ref for use in own)
        if locked and not (replayed and working and not state.drops):
            return None
        personal = is_personal(store, way)
        broadcast = EACH in store.ref and not (write.op == "rebind" and working)
        signs = Signs(
            life=store.life,
            for_users=self._analysis.lifetimes.is_for_users(symbol),
            shareable=self._analysis.lifetimes.may_be_shared(symbol),
            caller=caller,
            distance=distance,
            personal=personal,
            setting="default" in symbol.short.lower()
            or bool(way and (pooled or not store.ref) and _configures(way, pooled)),
            waits=waits and not lazy,
            reused=bool(later) or (replayed and store.life < Life.LONG),
            handed=any(use.scope is not write.scope for use in later),
            # What is inside an object may be read by code that is not the project's.
            read=bool(later or others or store.ref or store.way or (lazy and readers))
            or (personal and any(use.line == write.line for use in own))
            or (write.root.kind == "parameter" and "awaits" in write.scope.marks),
            working=working or self._analysis.lifetimes.is_a_callback(write.scope),
            staged=bool(others) and _is_staged(write.scope, others),
            merged=write.aliased and bool(store.ref),
            buffered=write.op == "count" and bool(later) and working,
            stacked=write.method == "append" and any(use.method == "pop" for use in state.drops),
            lazy=lazy,
            pooled=pooled,
            # Members that come and go, such as listeners, are meant to be seen by all.
            communal=(pooled and any(use.method in ("remove", "discard") for use in state.drops))
            or (broadcast and not store.way and not aliases.is_fixed(symbol)),
        )
        if store.of_class or (is_single(symbol) and not (store.way and "instance" in symbol.marks)):
            severity = signs.of_a_global()
        elif readers or signs.read:
            severity = signs.of_an_attribute()
        else:  # A subclass or a template may read it.
            sure = (way and way.is_ambient) or any(map(is_request, write.scope.parameters))
            sure = (sure and store.life == Life.LONG) or (
                signs.working and store.life > Life.UNKNOWN and distance <= NEAR and not lazy
            )
            severity = "medium" if sure and symbol.short[0] != "_" else ""
        if write.op == "count" and not (write.method or later):
            return None  # It is a total, which is meant to be everyone's.
        if severity == "low" and not any(to in write.scope.parameters for to, _ in write.same):
            return None
        others.sort(key=lambda use: use.scope in through)
        readers = list(dict.fromkeys([*later, *others, *readers]))
        return (
            Leak(store, severity, signs.weight - bool(store.way), way, readers)
            if severity
            else None
        )


def is_personal(store: Store, way: Way | None) -> bool:
    """Whether the name of the value, or of where it is kept, says that it identifies someone."""
    names = (each.strip("_") for each in (store.symbol.short, *store.ref[-1:]))
    return bool(way and way.personal) or any(map(IDENTITY.fullmatch, names))


def _never_varies(source: Source) -> bool:
    if isinstance(source, Use):
        return bool(source.symbol and is_constant(source.symbol))
    return source.kind == "variable" and not (source.inputs or source.given)


def _is_staged(writer: Symbol, readers: list[Use]) -> bool:
    """Whether one method readies the object for a piece of work, which another then does."""
    if writer.short in CONSTRUCTORS or "property" in writer.marks or writer.short[0] == "_":
        return False
    return bool(_READIES.search(writer.short)) or any(
        use.scope.short == "__call__" and use.scope.parent is writer.parent for use in readers
    )


def _is_a_setting(way: Way, awaited: bool) -> bool:
    """What is built once mostly comes from an option or a connection, or is everyone's secret."""
    source = way.nodes[0]
    option = isinstance(source, Value) and source.optional and not way.personal
    fetched = awaited and isinstance(source, Value) and bool(_A_CONNECTION.fullmatch(source.name))
    return way.distance > NEAR or isinstance(source, Call) or option or fetched


def _configures(way: Way, pooled: bool) -> bool:
    source = way.nodes[0]
    if not isinstance(source, Value) or way.personal:
        return False
    names = "callback|listener|handler" if pooled else "config|cfg"
    option = source.optional or source.hint in (("*",), ("bool",))
    return (option and not pooled) or bool(re.search(names, source.name))


def passers(way: Way | None) -> list[Symbol]:
    """The functions that hand the value on."""
    nodes = way.nodes if way and way.distance <= NEAR else ()
    return [each.scope for each in nodes if isinstance(each, Value | Use)]
