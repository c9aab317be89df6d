"""Judges one store: whether a request's value goes where another request would get it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from ringfence.audit.facts import CONSTRUCTORS, EACH, KEY, Call, Symbol, Use, Value
from ringfence.audit.flow.analysis import Analysis
from ringfence.audit.flow.lifetimes import Life
from ringfence.audit.flow.names import is_single
from ringfence.audit.flow.origins import NEAR, Way, parameters_in
from ringfence.audit.flow.phases import IDENTITY, Caller, is_request
from ringfence.audit.rules.shapes import POOLING, State
from ringfence.audit.rules.signs import Signs
from ringfence.audit.rules.stores import Store

# The keys of these name settings, so every request writes the same ones.
_SETTINGS = re.compile(r"(?i)(headers|cookies|params|environ|kwargs|options|defaults|__dict__)$")
_CHANGES_IN_PLACE = ("", "append", "extend", "setdefault", "concat")


@dataclass(slots=True, eq=False)
class Leak:
    store: Store
    severity: str
    weight: int
    way: Way | None
    readers: list[Use]  # The one that shows the leak best comes first.
    rule: str = ""  # Set where the kind of variable does not decide it.


class Judge:
    def __init__(self, analysis: Analysis, state_of: Callable[[Symbol], State]) -> None:
        self._analysis, self._state_of = analysis, state_of

    def leak(self, store: Store) -> Leak | None:
        write, symbol = store.write, store.symbol
        way = self._analysis.origins.of(write.inputs)
        caller = way.caller if way else Caller.NONE
        if way and "instance" in symbol.marks and way.origin.scope.short in CONSTRUCTORS:
            caller = caller if caller == Caller.REQUEST else Caller.NONE  # It is a setting.
        if store.way:  # The object and the value must come from the same side of start-up.
            passers = [node.call.scope for node in store.way.nodes() if node.call]
            serving = self._analysis.phases.serving
            caller = min([caller, *(serving.get(each, Caller.NONE) for each in passers)])
        elif not way and write.awaited and write.given and is_single(symbol):
            quiet = "clock" in write.scope.marks or self._state_of(symbol).is_lazy(write)
            caller = Caller.NONE if quiet else min(self._serving(write), Caller.UNSEEN)
        if "foreign" in symbol.marks and caller < Caller.LIKELY:
            return None  # Libraries are mostly set up and patched once.
        if not caller or store.life == Life.SHORT:
            return None if store.way or store.life < Life.LIKELY else self._unproved(store)
        state = self._state_of(symbol)
        if state.is_safe:
            return self._thread_local(store, way)
        names = [symbol.short, *(each for each in store.ref if each[0] != "[")]
        settings = bool(_SETTINGS.search(names[-1]))
        if (
            write.method not in _CHANGES_IN_PLACE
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
            return self._keyed(store, state, way, caller)
        return self._unkeyed(store, state, way, caller, pooled and not settings)

    def _serving(self, use: Use) -> Caller:
        return self._analysis.phases.serving.get(use.scope, Caller.NONE)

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
        if (
            state.is_locked(write)
            and (pooled or "instance" in symbol.marks)
            and (pooled or all(map(state.is_locked, others)))
        ):
            return None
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
            lazy=lazy,
            pooled=pooled,
            # Members that come and go, such as listeners, are meant to be seen by all.
            communal=(pooled and any(use.method in ("remove", "discard") for use in state.drops))
            or (EACH in store.ref and not store.way and not aliases.is_fixed(symbol)),
        )
        if store.of_class or (is_single(symbol) and not (store.way and "instance" in symbol.marks)):
            severity = signs.of_a_global()
        elif readers or signs.read:
            severity = signs.of_an_attribute()
        else:  # A subclass or a template may read it.
            sure = (way and way.is_ambient) or any(map(is_request, write.scope.parameters))
            severity = (
                "medium" if sure and store.life == Life.LONG and symbol.short[0] != "_" else ""
            )
        if severity == "low" and not any(to in write.scope.parameters for to, _ in write.same):
            return None
        others.sort(key=lambda use: use.scope in passers)
        readers = list(dict.fromkeys([*later, *others, *readers]))
        return (
            Leak(store, severity, signs.weight - bool(store.way), way, readers)
            if severity
            else None
        )

    def _keyed(self, store: Store, state: State, way: Way | None, caller: Caller) -> Leak | None:
        write, symbol = store.write, store.symbol
        if store.way or store.ref != (KEY,) or not write.keys:
            return None
        readers = self._analysis.readers.of(symbol, ())
        in_key = parameters_in(write.keys)
        missing = parameters_in(write.inputs) - in_key
        # The value is made from the current request, and the key from arguments alone.
        ambient = bool(way and way.is_ambient) and in_key.issuperset(write.keys)
        if (
            store.life > Life.UNKNOWN
            and state.is_lazy(write)
            and not any(map(_says_who, in_key))
            and (ambient or any(map(_says_who, missing)))
            and any(use.scope is write.scope for use in readers)
        ):
            resolve = self._analysis.program.resolve
            if any(resolve(*each) == (symbol, (KEY,)) for each in write.scope.returns):
                return Leak(store, "high", 2 * caller + 1, way, readers, "incomplete-key")
        owner = symbol.parent
        if owner and owner.kind == "class" and "instance" not in symbol.marks:
            # Each request makes its own instance, and takes the class's table for its own.
            on_self = all(isinstance(use.root, Value) for use in symbol.uses if use.ref)
            if on_self and self._analysis.lifetimes.of(owner) == Life.SHORT and not state.expires:
                return Leak(
                    store, "high" if caller > Caller.UNSEEN else "medium", 2 * caller, way, readers
                )
        return None

    def _unproved(self, store: Store) -> Leak | None:
        """No request's value is seen to go there, but a request decides what does."""
        write, symbol = store.write, store.symbol
        if (
            "instance" not in symbol.marks
            or KEY in store.ref[:-1]
            or write.scope.short in CONSTRUCTORS
        ):
            return None
        state = self._state_of(symbol)
        if self._serving(write) < Caller.LIKELY or state.is_locked(write) or state.is_safe:
            return None
        readers = self._analysis.readers.of(symbol, store.ref)
        if state.is_lazy(write):  # The first request's argument is kept for all the others.
            resolve = self._analysis.program.resolve
            handed_back = any(resolve(*each) == (symbol, ()) for each in write.scope.returns)
            found = handed_back and not store.ref and bool(parameters_in(write.inputs))
        elif store.life < Life.LONG or (store.ref and write.method not in POOLING):
            found = False
        elif any(map(is_request, parameters_in(write.conditions))):  # It differs by who asks.
            found = symbol.short[0] != "_" or any(u.scope is not write.scope for u in readers)
        else:  # One step of a request leaves a note for a later one, such as when it began.
            noted = write.inputs and not store.ref and any(map(is_request, write.scope.parameters))
            found = bool(noted) and any(use.scope is not write.scope for use in readers)
        return Leak(store, "medium", 2 * Caller.REQUEST, None, readers) if found else None

    def _thread_local(self, store: Store, way: Way | None) -> Leak | None:
        symbol, scope, analysis = store.symbol, store.write.scope, self._analysis
        holder = symbol.parent if "instance" in symbol.marks and not store.ref else symbol
        if holder and "local" in analysis.program.type_names(holder) and store.life > Life.UNKNOWN:
            callers = [call.scope for call in analysis.graph.callers.get(scope, ())]
            in_task = any("async" in each.marks for each in (scope, *callers))
            if way and way.caller > Caller.UNSEEN and not store.way:
                readers = analysis.readers.of(symbol, store.ref)
                if in_task:
                    return Leak(store, "high", 2 * way.caller, way, readers, "thread-local-in-task")
                if way.distance <= NEAR and KEY not in store.ref and not self._is_cleared(store):
                    # A request that skips the write gets the value of the thread's last one.
                    skipped = store.write.conditions or self._state_of(symbol).is_lazy(store.write)
                    severity, rule = "high" if skipped else "medium", "thread-local-not-cleared"
                    return Leak(store, severity, 2 * way.caller, way, readers, rule)
        return None

    def _is_cleared(self, store: Store) -> bool:
        """Whether the value is wiped or put back, directly or by a second call of its setter."""
        for use in self._state_of(store.symbol).writes:
            same = use.ref[:1] in (store.ref[:1], ("__dict__",)) or not (use.ref and store.ref)
            again = use.scope is store.write.scope and use.line != store.write.line
            if same and (again or use.restores or use.op == "shrink" or not use.inputs):
                return True
        calls = self._analysis.graph.callers.get(store.write.scope, [])
        blank = any(not any(each.inputs for each in call.arguments) for call in calls)
        takes = any(each.kind == "parameter" for each in store.write.scope.parameters)
        return (blank and takes) or len({call.scope for call in calls}) < len(calls)


def _says_who(parameter: Value) -> bool:
    return bool(IDENTITY.fullmatch(parameter.name)) or is_request(parameter)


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
    return (source.optional and not pooled) or bool(re.search(names, source.name))


def _passers(way: Way | None) -> list[Symbol]:
    """The functions that hand the value on."""
    nodes = way.nodes if way and way.distance <= NEAR else ()
    return [each.scope for each in nodes if isinstance(each, Value | Use)]
