"""Judges one store: whether a request's value goes where another request would get it."""

import re
from collections.abc import Callable

from ringfence.audit.facts import CONSTRUCTORS, EACH, KEY, Call, Symbol, Use, Value, parameters_in
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.origins import NEAR, Way
from ringfence.audit.flow.phases import IDENTITY, Caller, is_request
from ringfence.audit.flow.single import is_single
from ringfence.audit.rules import caches, notes, threads
from ringfence.audit.rules.shapes import POOLING, State
from ringfence.audit.rules.signs import Signs
from ringfence.audit.rules.stores import Leak, Store

# The keys of these name settings, so every request writes the same ones.
_SETTINGS = re.compile(
    r"(?i)(headers|cookies|params|environ|^globals|kwargs|options|defaults|__dict__)$"
)
_CHANGES_IN_PLACE = ("", "append", "extend", "setdefault", "concat", "guess")


class Judge:
    def __init__(self, analysis: Analysis, state_of: Callable[[Symbol], State]) -> None:
        self._analysis, self._state_of = analysis, state_of

    def leak(self, store: Store) -> Leak | None:
        write, symbol = store.write, store.symbol
        way = self._analysis.origins.of(write.inputs)
        given = store.way and isinstance(write.root, Value) and not is_request(write.root)
        if given and parameters_in(write.inputs) == {write.root}:
            return None  # What is made from the object itself is no caller's.
        caller = way.caller if way and write.op != "shrink" else Caller.NONE
        if way and "instance" in symbol.marks and way.origin.scope.short in CONSTRUCTORS:
            caller = caller if caller == Caller.REQUEST else Caller.NONE  # It is a setting.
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
            return notes.leak(self._analysis, store, state)
        if write.method == "put":
            return self._queued(store, way, caller)
        tags = (way and way.personal) or store.ref[-1:] in (("addFilter",), ("addHandler",))
        if state.is_safe and not (state.is_a_logger and tags):
            return threads.leak(self._analysis, store, state, way) if way else None
        names = [symbol.short, *(each for each in store.ref if each[0] != "[")]
        settings = bool(_SETTINGS.search(names[-1]))
        if (
            write.method not in _CHANGES_IN_PLACE
            and not write.keys
            and not settings
            and symbol.kind != "container"
            and not (symbol.kind == "value" and not names[1:])
        ):
            return None  # The `add` or `update` of an object could be a database's.
        pooled = write.method in POOLING
        keys = store.ref[:-1] if pooled or settings else store.ref
        if keys[:1] == (KEY,) and store.ref[1:] and self._analysis.aliases.is_fixed(symbol):
            keys = keys[1:]
        if KEY in keys:
            return caches.leak(self._analysis, store, state, way, caller)
        return self._unkeyed(store, state, way, caller, pooled and not settings)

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
        passers = _passers(way)
        later, waits = self._analysis.readers.after(write, readers, passers)
        others = [use for use in readers if use.scope is not write.scope]
        lazy = not store.ref and state.is_lazy(write)
        distance = way.distance if way else 0
        if lazy and way and caller < Caller.REQUEST and _is_a_setting(way):
            return None
        # A lock that is let go between the write and the read keeps nobody's identity safe.
        parted = way and way.personal and others and not later
        guarded = "instance" in symbol.marks and not parted
        if state.is_locked(write) and (pooled or (guarded and all(map(state.is_locked, others)))):
            return None
        working = notes.is_working(write.scope)
        broadcast = EACH in store.ref and not (write.op == "rebind" and working)
        signs = Signs(
            life=store.life,
            for_users=self._analysis.lifetimes.is_for_users(symbol),
            caller=caller,
            distance=distance,
            personal=bool((way and way.personal) or IDENTITY.fullmatch(symbol.short.strip("_"))),
            setting=bool(way and (pooled or not store.ref) and _configures(way, pooled)),
            waits=waits and not lazy,
            reused=bool(later),
            handed=any(use.scope is not write.scope for use in later),
            # What is inside an object may be read by code that is not the project's.
            read=bool(later or others or store.ref or store.way or (lazy and readers)),
            working=working or self._analysis.lifetimes.is_a_callback(write.scope),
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
        if severity == "high" and (write.method or write.op) in ("guess", "count"):
            severity = "medium"
        if severity == "low" and not any(to in write.scope.parameters for to, _ in write.same):
            return None
        others.sort(key=lambda use: use.scope in passers)
        readers = list(dict.fromkeys([*later, *others, *readers]))
        return (
            Leak(store, severity, signs.weight - bool(store.way), way, readers)
            if severity
            else None
        )


def _is_a_setting(way: Way) -> bool:
    """What is built once is mostly built from an option, or is a secret for everyone."""
    source = way.nodes[0]
    option = isinstance(source, Value) and source.optional and not way.personal
    return way.distance > NEAR or isinstance(source, Call) or option


def _configures(way: Way, pooled: bool) -> bool:
    source = way.nodes[0]
    if not isinstance(source, Value) or way.personal:
        return False
    names = "callback|listener|handler" if pooled else "config|cfg"
    return ((source.optional or source.hint == ("*",)) and not pooled) or bool(
        re.search(names, source.name)
    )


def _passers(way: Way | None) -> list[Symbol]:
    """The functions that hand the value on."""
    nodes = way.nodes if way and way.distance <= NEAR else ()
    return [each.scope for each in nodes if isinstance(each, Value | Use)]
