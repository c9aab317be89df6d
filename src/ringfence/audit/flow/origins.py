"""Which values come from a request, and by what way."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ringfence.audit.facts import (
    CONSTRUCTORS,
    Call,
    Facts,
    Source,
    Symbol,
    Use,
    Value,
    Write,
    parameters_in,
)
from ringfence.audit.finding import Step, place
from ringfence.audit.flow.ambient import ambient, asks
from ringfence.audit.flow.calls import CallGraph, filling
from ringfence.audit.flow.conventions import PER_REQUEST
from ringfence.audit.flow.lifetimes import Life, Lifetimes
from ringfence.audit.flow.phases import IDENTITY, Caller, Phases, is_data, is_installed, says_who
from ringfence.audit.flow.spread import Trail, spread

_OF_A_REQUEST = re.compile(r"(?i)user|tenant|request|session|token|auth|header")
# What a view, a handler or a serializer inherits from its framework.
_OF_A_HANDLER = frozenset(
    {"context", "get_argument", "headers", "kwargs", "path", "rfile", "scope", "validated_data"}
)
_UNIQUE = frozenset({"uuid1", "uuid4", "token_hex", "token_urlsafe", "randbelow"})
_LOCAL_TYPES = frozenset({"ContextVar", "RequestVar", "local", "Local"})
# What these give is too little of a value to be worth keeping from others.
_SUMMARIES = frozenset({"len", "bool", "isinstance", "hasattr", "callable", "type", "any", "all"})


NEAR = 3


class Origin(NamedTuple):
    caller: Caller
    text: str
    scope: Symbol
    line: int
    personal: bool = False  # Its name says that it identifies someone.


_Node = Source | Symbol


class Way(NamedTuple):
    """A value's path from a request."""

    origin: Origin
    nodes: list[_Node]  # From the source on.
    distance: int
    caller: Caller  # That of the origin, less the doubt that a long way brings.
    personal: bool

    @property
    def is_ambient(self) -> bool:
        """Whether it is read from the current request, and is no function's argument."""
        kinds = (getattr(node, "kind", "") for node in self.nodes)
        return self.caller == Caller.REQUEST and {"parameter", "self"}.isdisjoint(kinds)

    @property
    def passers(self) -> list[Symbol]:
        """The functions that hand the value on."""
        nodes = self.nodes if self.distance <= NEAR else ()
        return [each.scope for each in nodes if isinstance(each, Value | Use)]

    def steps(self) -> Iterator[Step]:
        yield Step("source", f"comes from {self.origin.text}", place(self.origin))
        for node in self.nodes[1:]:
            if isinstance(node, Value) and node.kind == "parameter":
                yield Step("through", f"is passed to {node.scope.name} as {node.name}", place(node))


def _way(trail: Trail[_Node, Origin]) -> Way:
    nodes, origin = list(islice(trail.nodes(), 200))[::-1], trail.mark
    # A call's result may keep nothing of its arguments, and an attribute has many owners.
    steps = [each.kind for each in nodes[1:] if not isinstance(each, Use)]
    distance = (steps.count("parameter") + 1) // 2 + steps.count("call")
    distance += 3 * sum(isinstance(each, Symbol) for each in nodes)
    doubt = (distance > NEAR + 3) + (distance > NEAR + 6)
    if getattr(nodes[0], "kind", "") == "self" and distance > 1:
        doubt = Caller.REQUEST  # Any method hands on `self`, whatever it takes from it.
    caller = Caller(max(origin.caller - doubt, 0))
    return Way(origin, nodes, distance, caller, origin.personal and distance <= NEAR + 1)


class Origins:
    def __init__(
        self, graph: CallGraph, phases: Phases, lifetimes: Lifetimes, facts: Facts
    ) -> None:
        self._graph, self._phases, self._lifetimes = graph, phases, lifetimes
        self._found: dict[_Node, list[Trail[_Node, Origin]]] = {}
        self._ways: dict[_Node, Way] = {}
        self.sets: dict[Symbol | None, list[Call]] = defaultdict(list)
        self._used: dict[Symbol, set[Value]] = {}
        for call in facts.calls:
            if call.name == "set" and "test" not in call.scope.module.marks:
                for each in call.same:
                    self.sets[graph.program.resolve(*each)[0]].append(call)

    def trace(self, sources: Iterable[Source]) -> None:
        """Work out, all at once, the values that `of` will be asked about."""
        self._found = spread(sources, self._expand, lambda o: 2 * o.caller + o.personal)

    def of(self, sources: Sequence[Source]) -> Way | None:
        for each in sources:
            if each in self._found and each not in self._ways:
                self._ways[each] = _way(self._found[each][0])
        ways = (way for each in sources if (way := self._ways.get(each)) and way.caller)
        return max(ways, key=lambda way: (way.caller, way.personal, -way.distance), default=None)

    def _expand(self, node: _Node) -> tuple[Origin | None, Iterable[_Node]]:
        if isinstance(node, Symbol):  # A context variable, or one instance's attribute.
            writes = (use for use in node.uses if isinstance(use, Write) and not use.ref)
            stored = [use.inputs for use in writes]
            stored += [each.inputs for call in self.sets.get(node, ()) for each in call.arguments]
            return None, [source for inputs in stored for source in inputs]
        if isinstance(node, Use):
            return self._read(node)
        if isinstance(node, Call):
            return self._result(node)
        if node.kind == "self":
            return self._instance(node), ()
        if node.kind != "parameter":
            return None, node.inputs
        origin, function = None, node.scope
        passed = [given.inputs for _, given in self._graph.passed(node)]
        if "property" in function.marks and function.parent:  # An assignment calls its setter.
            assigned = function.parent.inner.get(function.short)
            passed += [
                u.inputs for u in (assigned.uses if assigned else ()) if isinstance(u, Write)
            ]
        caller = self._phases.entering(node)
        # An option of a public function, that none of the project's calls gives, is for its users.
        public = function.short[0] != "_" and "start-up" not in function.marks
        if not caller and public and self._graph.callers.get(function):
            block = "one-context" in function.marks and not any(passed)
            if function in self._phases.serving and (block or not passed):
                caller = Caller.UNSEEN
            elif is_data(node) and is_exported(function) and not is_installed(node):
                early = function in self._phases.starting and function not in self._phases.serving
                caller = Caller(says_who(node) or not early)
        if caller:
            text = f"{node.name}, an argument of {function.name}"
            origin = Origin(caller, text, function, node.line, bool(IDENTITY.fullmatch(node.name)))
        if origin and caller == Caller.REQUEST:
            return origin, ()
        return origin, [source for inputs in passed for source in inputs]

    def _instance(self, own: Value) -> Origin | None:
        cls, caller = own.scope.parent, self._phases.serving.get(own.scope)
        entered = own.scope.short in ("__enter__", "__aenter__")  # Each caller enters its own.
        if not (cls and caller) or (self._lifetimes.of(cls) == Life.LONG and not entered):
            return None
        if self._lifetimes.of(cls) > Life.SHORT or own.scope.short in CONSTRUCTORS:
            caller = Caller.UNSEEN
        return Origin(caller, f"an instance of {cls.name}", own.scope, own.line)

    def _read(self, use: Use) -> tuple[Origin | None, Iterable[_Node]]:
        symbol, root, text = use.symbol, use.root, ambient(use)
        if symbol and symbol.kind == "object":
            if _LOCAL_TYPES.intersection(self._graph.program.type_names(symbol)):
                if symbol in self.sets and not _OF_A_REQUEST.search(symbol.short):
                    return None, [symbol]
                text = symbol.name
        elif symbol and symbol.short == "request" and "instance" in symbol.marks:
            text = "self.request"
        elif not symbol and isinstance(root, Value) and _OF_A_HANDLER.intersection(use.ref[:1]):
            bases = self._graph.program.type_names(root.scope.parent or root.scope)
            text = f"self.{use.ref[0]}" if any(map(PER_REQUEST.search, bases)) else text
        if text and use.scope.kind != "class":
            return Origin(Caller.REQUEST, f"{text}, in {use.scope.name}", use.scope, use.line), ()
        if symbol and "instance" in symbol.marks:
            # A client that is built with a token is built for each of its holders.
            most = Life.LIKELY if IDENTITY.fullmatch(symbol.short.strip("_")) else Life.UNKNOWN
            if self._lifetimes.of_variable(symbol) <= most:
                return None, [symbol]
        if symbol and symbol.parent in self._phases.scripts and symbol.kind != "function":
            return None, symbol.results
        return None, ()

    def _result(self, call: Call) -> tuple[Origin | None, Iterable[_Node]]:
        if call.name in _SUMMARIES:
            return None, ()
        caller = self._phases.serving.get(call.scope)
        origin, text = None, f"{call.name}(), in {call.scope.name}"
        if call.name in _UNIQUE and caller:
            origin = Origin(min(caller, Caller.UNSEEN), text, call.scope, call.line)
        elif asks(call):
            origin = Origin(Caller.REQUEST, text, call.scope, call.line)
        if call.made or len(call.targets) != 1 or call in self._graph.guessed:
            return origin, call.inputs
        # The callee has other callers too, so its result is traced to this call's own arguments.
        [target] = call.targets
        if not call.arguments:
            return origin, [*call.inputs, *target.results]
        if target not in self._used:
            self._used[target] = parameters_in(target.results)
        used = [each for each in self._used[target] if each.scope is target]
        if not target.results:
            return origin, call.inputs  # It is a generator, or only declared here.
        passed = {source for each in call.arguments for source in each.inputs}
        passed -= {
            source for each in used for given in filling(call, each) for source in given.inputs
        }
        return origin, [each for each in call.inputs if each not in passed]


def is_exported(function: Symbol) -> bool:
    """Whether a package above a function imports it or its class, for the package's users."""
    if function.parent and function.parent.kind == "class":
        function = function.parent
    package = function.parent
    while package and package.kind == "module":
        if "package" in package.marks and function.short in package.members:
            return True
        package = package.parent
    return False
