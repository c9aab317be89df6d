"""Which functions each call may run, and so who calls each function, and with what."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from ringfence.audit.facts import (
    CONSTRUCTORS,
    ITEMS,
    SUPER,
    Argument,
    Call,
    Facts,
    Handle,
    Symbol,
    Value,
    Write,
)
from ringfence.audit.flow.names import Program

# On an object of unknown class, these are more likely a library's methods than the project's.
_COMMON = frozenset(
    {*dir(dict), *dir(list), *dir(set), *dir(str)}
    | {"call", "close", "connect", "create", "debug", "delete", "emit", "error", "execute"}
    | {"filter", "info", "invoke", "load", "log", "match", "open", "parse", "post", "put", "read"}
    | {"request", "run", "save", "search", "send", "set", "start", "stop", "warning", "write"}
)
_GUESSES = 8  # More methods of one name than this, and the name alone says too little.
_OVERRIDES = 24


class CallGraph:
    def __init__(self, program: Program, facts: Facts) -> None:
        self.program = program
        self.callers: dict[Symbol, list[Call]] = defaultdict(list)
        self.made_in: dict[Symbol, list[Call]] = defaultdict(list)  # Each function's own calls.
        self.sites: dict[Symbol, list[Call]] = defaultdict(list)  # Where each class is called.
        self.guessed: set[Call] = set()
        self.subclasses: dict[Symbol, list[Symbol]] = defaultdict(list)
        self._methods: dict[str, list[Symbol]] = defaultdict(list)
        self._found: dict[tuple[Symbol, str], list[Symbol]] = {}
        self._stored: dict[Symbol, Write] = {}
        for cls in facts.classes:
            if "test" not in cls.module.marks:
                for base in program.lineage(cls)[1:]:
                    self.subclasses[base].append(cls)
                for name, member in cls.members.items():
                    if member.kind == "function" and name not in _COMMON:
                        self._methods[name].append(member)
        self._unsure = [call for call in facts.calls if not self._by_name(call)]
        self._mark_classes(facts)

    def _by_name(self, call: Call) -> bool:
        """Settle a call of a function or class that is named outright."""
        for root, ref in call.same:
            if type(root) is Symbol:
                symbol, rest = self.program.resolve(root, ref)
                if symbol and symbol.kind == "class" and not rest:
                    call.made, lineage = symbol, self.program.lineage(symbol)
                    found = (_first(lineage, name) for name in sorted(CONSTRUCTORS))
                    self._join(call, [each for each in found if each])
                    return True
                if symbol and symbol.kind == "function" and not rest:
                    self._join(call, [symbol])
                    return True
                if symbol and symbol.kind == "external":
                    return True
        return False

    def _mark_classes(self, facts: Facts) -> None:
        writes = (use for use in facts.uses if isinstance(use, Write) and use.op == "rebind")
        kept = {
            root
            for use in writes
            if type(use.root) is Symbol and not use.aliased and not ITEMS.intersection(use.ref)
            if use.root.kind == "class" or len(use.ref) == 1
            for root, ref in use.same
            if not ref
        }
        for call in facts.calls:
            if call.made and "test" not in call.scope.module.marks:
                self.sites[call.made].append(call)
            if call.made and call.scope.short != "<main>":
                late = "singleton" if call in kept else "called-late"
                mark = "called-early" if call.scope.kind == "module" else late
                # That a test or an example keeps one says nothing of how the project does.
                shown = (call.scope.module.marks - call.made.module.marks) & {"test", "example"}
                if mark == "called-late" or not shown:
                    call.made.marks.add(mark)

    def link_methods(self, facts: Facts) -> None:
        """Settle the other calls, once each variable's writes are known."""
        for use in facts.uses:
            if use.symbol and use.op == "rebind" and not use.ref and isinstance(use, Write):
                self._stored.setdefault(use.symbol, use)
        for call in self._unsure:
            if "test" in call.scope.module.marks:
                continue
            targets, known = [], False
            for root, ref in call.same:
                if ref[-2:-1] == (SUPER,) and (own := self.class_of((root, ()))):
                    method = _first(self.program.lineage(own)[1:], ref[-1])
                    targets, known = [method] if method else [], True
                elif ref and (owner := self.class_of((root, ref[:-1]))):
                    targets += self._dispatch(owner, ref[-1])
                    known = True
                if not targets and (called := self.class_of((root, ref))):
                    targets += self._dispatch(called, "__call__")
            if not known and not targets and self._is_method(call):
                targets = self._methods.get(call.name, [])
                if len(targets) > _GUESSES:
                    continue
                # Commands and examples call the rest of a project, and are not called by it.
                targets = [each for each in targets if not _roles(each) - _roles(call.scope)]
                self.guessed.add(call)
            self._join(call, targets)

    def _is_method(self, call: Call) -> bool:
        for root, ref in call.same:
            if isinstance(root, Value):
                return bool(ref)
            symbol = self.program.resolve(root, ref)[0]
            return bool(symbol and symbol.kind in ("value", "object", "container"))
        return True

    def _join(self, call: Call, targets: Sequence[Symbol]) -> None:
        # What is called is a property's value, and never its getter or setter.
        targets = [each for each in targets if "property" not in each.marks]
        if targets and "test" not in call.scope.module.marks:
            call.targets = targets
            self.made_in[call.scope].append(call)
            for target in targets:
                self.callers[target].append(call)

    def _dispatch(self, cls: Symbol, name: str) -> list[Symbol]:
        if (cls, name) not in self._found:
            below = (each.members.get(name) for each in self.subclasses.get(cls, [])[:200])
            found = [_first(self.program.lineage(cls), name), *below]
            methods = [each for each in found if each and each.kind == "function"]
            self._found[cls, name] = methods[:_OVERRIDES]
        return self._found[cls, name]

    def class_of(self, handle: Handle, depth: int = 4) -> Symbol | None:
        """An object's class, by what made it or by an annotation."""
        root, ref = handle
        if not depth:
            return None
        if isinstance(root, Value) and root.kind != "self":
            found = self._class_of_value(root, depth)
        elif isinstance(root, Value) and not ref:
            return root.scope.parent
        else:
            symbol, ref = self.program.resolve(root, ref)
            found = symbol and self.class_in(symbol, depth)
        for name in ref:
            if not found or name in ITEMS:
                return None
            lineage = self.program.lineage(found)
            member = next((c.inner[name] for c in lineage if name in c.inner), None)
            member = member or _first(lineage, name)
            found = member and self.class_in(member, depth - 1)
        return found

    def _class_of_value(self, value: Value, depth: int) -> Symbol | None:
        if not isinstance(value, Call):
            alias = self.injector(value)
            if not value.hint and value.kind == "parameter" and value.scope.short == "__init__":
                given = (same for _, each in islice(self.passed(value), 3) for same in each.same)
                found = {self.class_of(each, depth - 1) for each in given}
                return found.pop() if len(found) == 1 else None
            return self._result(alias, depth) if alias else self._hinted(value.scope, value.hint)
        return value.made or (self._result(value.targets[0], depth) if value.targets else None)

    def injector(self, value: Value) -> Symbol | None:
        """The named `Annotated[..., Depends(...)]` that fills a parameter."""
        hint = value.hint
        found = self.program.find(value.scope, hint) if hint and hint[0] else None
        return found if found and found.kind == "function" else None

    def _result(self, function: Symbol, depth: int) -> Symbol | None:
        found = (self.class_of(each, depth - 1) for each in function.returns[:2])
        return self._hinted(function, function.hint) or next(filter(None, found), None)

    def class_in(self, symbol: Symbol, depth: int = 4) -> Symbol | None:
        """The class of what a variable holds."""
        if symbol.kind == "function":
            return self._result(symbol, depth) if "property" in symbol.marks else None
        if symbol.kind not in ("object", "value"):
            return None
        made = self.program.find(symbol, symbol.refs[0]) if symbol.refs else None
        if made and made.kind in ("class", "function"):
            return made if made.kind == "class" else self._result(made, depth)
        stored = self._stored[symbol].same if symbol in self._stored else ()
        found = (self.class_of(each, depth - 1) for each in stored[:2] if depth > 0)
        return self._hinted(symbol, symbol.hint) or next(filter(None, found), None)

    def _hinted(self, scope: Symbol, hint: tuple[str, ...]) -> Symbol | None:
        found = self.program.find(scope, hint) if hint and hint[0] else None
        return found if found and found.kind == "class" else None

    def is_sure(self, call: Call) -> bool:
        """False for a guess by a name that several methods have."""
        return call not in self.guessed or len(call.targets) == 1

    def names(self, call: Call, function: Symbol) -> bool:
        """Whether a call names this function, and does not only reach it through some object."""
        return any(self.program.resolve(*each) == (function, ()) for each in call.same)

    def given_as_field(self, field: Symbol) -> Iterator[tuple[Call, Argument]]:
        """Each argument that fills a field of a class with no `__init__`, such as a dataclass."""
        cls = field.parent or field
        if "annotated" in field.marks and "__init__" not in cls.members:
            fields = [name for name, each in cls.members.items() if "annotated" in each.marks]
            keys = field.short, None if cls.refs else fields.index(field.short)
            for call in self.sites.get(cls, ()):
                yield from ((call, each) for each in call.arguments if each.key in keys)

    def passed(self, parameter: Value) -> Iterator[tuple[Call, Argument]]:
        """Each argument that may fill a parameter."""
        for call in self.callers.get(parameter.scope, ()):
            for argument in filling(call, parameter):
                yield call, argument


def filling(call: Call, parameter: Value) -> list[Argument]:
    parameters = parameter.scope.parameters
    position = parameters.index(parameter) - (parameters[0].kind in ("self", "import"))
    if parameter.hint == ("*",):
        named = {each.name for each in parameters}
        return [
            each
            for each in call.arguments
            if (each.key >= position if isinstance(each.key, int) else each.key not in named)
        ]
    exact = [each for each in call.arguments if each.key in (position, parameter.name)]
    return exact or [each for each in call.arguments if each.key == "*"]


def _roles(function: Symbol) -> set[str]:
    return function.module.marks & {"command", "example"}


def _first(classes: list[Symbol], name: str) -> Symbol | None:
    return next((each.members[name] for each in classes if name in each.members), None)
